"""What importing the library loads, each time in a fresh process."""

import importlib
import pkgutil

import keras
import pytest
from support_numpy import ROOT, run_python

import keras_pacbayes as kpb
from keras_pacbayes import _lazy as lazy


def test_importing_the_library_loads_nothing_heavy_and_lists_every_name():
    code = """
import sys, keras_pacbayes as kpb
assert {*kpb.__all__, "callbacks"} <= {*dir(kpb)}
assert not hasattr(kpb, "certfy")
assert not {"keras", "tensorflow", "numpy"} & {*sys.modules}
"""
    run_python(code)


@pytest.mark.parametrize("name", ["PacBayesLoss", "layers", "callbacks"])
def test_a_name_that_needs_keras_says_how_to_install_it(name):
    code = f"import sys, keras_pacbayes as kpb; sys.modules['keras'] = None; kpb.{name}"
    error = run_python(code, check=False).stderr.splitlines()[-1]
    assert f"`keras_pacbayes.{name}` needs keras" in error
    assert "pip install ." in error


_LOAD = """
import sys, keras
from keras_pacbayes import _lazy
model = keras.saving.load_model(sys.argv[1])
assert type(model).__name__ == "StochasticModel" and type(model.loss).__name__ == "PacBayesLoss"
for name in _lazy.NAMES:
    assert isinstance(keras.saving.get_registered_object("keras_pacbayes>" + name), type), name
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import keras, keras_pacbayes",
        "import keras_pacbayes, keras",
        "import keras_pacbayes, tensorflow",
        "from keras_pacbayes.layers import Dense",
    ],
)
def test_a_stored_model_opens_whatever_imports_keras(imports):
    run_python(imports + _LOAD, ROOT / "tests" / "fixtures" / "format_3" / "model.keras")


@pytest.mark.slow
def test_every_registered_class_but_the_losses_has_a_stand_in():
    for module in pkgutil.walk_packages(kpb.__path__, "keras_pacbayes."):
        if not module.name.endswith(("__main__", ".torch")):  # PyTorch may be missing.
            importlib.import_module(module.name)
    registered = keras.saving.get_custom_objects()
    names = {
        name.removeprefix("keras_pacbayes>")
        for name, kind in registered.items()
        if name.startswith("keras_pacbayes>") and ".losses." not in kind.__module__
    }
    assert names == {*lazy.NAMES}
