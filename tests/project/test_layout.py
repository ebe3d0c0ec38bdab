import ast
import doctest
import graphlib
import importlib
import inspect
import re
from collections import Counter

import keras
import mypy.api
import numpy as np
import pinned
import pytest
from support_numpy import ROOT

import keras_pacbayes as kpb

# Each package may import from those on the lines above its own.
LEVELS = [
    {"_lazy", "_registry", "_support", "_version", "errors"},
    {"_backend", "bounds"},
    {"data", "losses"},
    {"network"},
    {"weights"},
    {"forward"},
    {"layers"},
    {"models"},
    {"predictors"},
    {"conversion", "measuring"},
    {"training"},
    {"auditing"},
    {"proofs"},
    {"certificates"},
    {"certification"},
    {"automatic", "prediction", "theory"},
    {"callbacks", "chernoff"},
    {"diagnostics"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names}
SOURCES = {
    **{
        path: path.relative_to(ROOT / "keras_pacbayes")
        for path in (ROOT / "keras_pacbayes").rglob("*.py")
    },
    **{path: path.relative_to(ROOT) for path in (ROOT / "callbacks").glob("*.py")},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    parts = SOURCES[path].with_suffix("").parts
    return ".".join(["keras_pacbayes", *parts]).removesuffix(".__init__")


def test_packages_import_only_from_lower_levels():
    for path, relative in SOURCES.items():
        own = relative.parts[0].removesuffix(".py")
        for name in imports(path):
            top, package, *_ = [*name.split("."), None]
            if (
                top == "keras_pacbayes"
                and package
                and own not in ("__init__", "_registry", package)
            ):
                assert LEVEL[package] < LEVEL[own], (relative, name)
            if top in ("keras", "tensorflow", "jax"):
                assert own != "bounds", relative
            assert top != "jax" or relative.match("_backend/jax*.py"), relative
            assert not name.startswith("keras.src") or path.name == "keras_private.py", relative


def test_no_modules_import_each_other_in_a_circle():
    modules = {module_name(path): path for path in SOURCES}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= modules.keys()


def test_no_class_name_is_used_twice():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_public_functions_document_their_arguments():
    missing = []
    for name, thing in pinned.public_callables().items():
        owners = thing.__mro__ if inspect.isclass(thing) else [thing]
        text = "".join(each.__doc__ or "" for each in owners if "pacbayes" in each.__module__)
        arguments = set(inspect.signature(thing).parameters) - {"self", "args", "kwargs"}
        missing += [(name, each) for each in arguments if not re.search(rf"[ *]{each}: ", text)]
    assert missing == []


@pytest.mark.slow
def test_mypy_catches_a_misspelt_attribute(tmp_path, monkeypatch):
    mistakes = ["model.kll()", "model.distributions[0].exact_kll()", "loss.lamda", "options.pases"]
    program = [
        "from keras_pacbayes import PacBayesLoss",
        "from keras_pacbayes.models.stochastic_model import StochasticModel",
        "from keras_pacbayes.models.options import Options",
        "def f(model: StochasticModel, loss: PacBayesLoss, options: Options) -> None:",
        *(f"    {line}" for line in ["model.kl()", *mistakes]),
    ]
    (tmp_path / "program.py").write_text("\n".join(program))
    monkeypatch.chdir(ROOT)
    report, _, _ = mypy.api.run([str(tmp_path / "program.py"), f"--cache-dir={tmp_path}"])
    assert report.count("has no attribute") == len(mistakes), report


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(p for p in SOURCES if ">>>" in p.read_text()), ids=lambda p: p.stem
)
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name(path))
    failed, tried = doctest.testmod(module, extraglobs={"np": np, "keras": keras, "kpb": kpb})
    assert tried
    assert not failed
