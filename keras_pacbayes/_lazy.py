"""Exports that are imported on first use, so that each program loads only what it needs."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FULL_INSTALL = ("keras", "tensorflow", "tensorflow_probability", "tensorboard")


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
