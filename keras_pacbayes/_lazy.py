"""Importing public names on first use, and letting Keras find our classes before that."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_FULL_INSTALL = ("keras", "tensorflow", "tensorflow_probability", "tensorboard")

# Losses and cumulants need no stand-in, since they are stored only inside these.
NAMES = (
    *("Stochastic", "Dense", "Conv1D", "Conv2D", "Conv3D", "Embedding"),
    *("StochasticModel", "Companion", "Adapted", "FinishedTask", "PacBayesLoss"),
)


def exports(module_name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`, for what it imports under `if TYPE_CHECKING:`.

    Those lines are read from its source, so that editors and Python share one list.
    """
    module = sys.modules[module_name]
    statements = ast.parse(Path(str(module.__file__)).read_text("utf-8")).body
    homes = {
        alias.name: str(line.module)
        for block in statements
        if isinstance(block, ast.If)
        for line in block.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        try:
            if homes[name] == module_name:
                return importlib.import_module(f"{module_name}.{name}")
            found = getattr(importlib.import_module(homes[name]), name)
        except ModuleNotFoundError as error:
            raise with_remedy(error, f"`{module_name}.{name}`") from error
        setattr(module, name, found)
        return found

    return get, lambda: sorted({*vars(module), *homes})


def with_remedy(error: ModuleNotFoundError, what: str) -> ModuleNotFoundError:
    """Says what to install, if `what` failed because only the gate is installed."""
    missing = str(error.name).partition(".")[0]
    if missing not in _FULL_INSTALL:
        return ModuleNotFoundError(f"{what} cannot be imported: {error}", name=error.name)
    return ModuleNotFoundError(
        f"{what} needs {missing}, which is not installed. Install the whole library, with "
        "`pip install .` in a clone of keras-pacbayes.",
        name=error.name,
    )


def add_stand_ins(keras: ModuleType) -> None:
    """Lets `load_model` find our classes, although `import keras_pacbayes` imports none of them.

    Keras looks a stored class up by its registered name, and will not import it. So each name gets
    a stand-in, which the class replaces when it is imported. Importing the classes now instead
    would go in a circle if one of them, or TensorFlow, was what imported Keras.
    """
    registered = keras.saving.get_custom_objects()
    for name in (f"keras_pacbayes>{each}" for each in NAMES):
        registered.setdefault(name, _StandIn(name, registered))


class _StandIn:
    def __init__(self, name: str, registered: dict[str, Any]) -> None:
        self._name, self._registered = name, registered

    def from_config(self, config: dict[str, Any]) -> Any:
        # Between them, these import every module that registers a class.
        from keras_pacbayes import PacBayesLoss, layers, make_stochastic  # noqa: F401

        return self._registered[self._name].from_config(config)
