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

# Each package imports only those before it. What needs a later one imports it inside a function.
WITHOUT_KERAS = ["bounds", "data", "losses", "certificates", "guarantees", "cli"]
PACKAGES = [*WITHOUT_KERAS, "backend", "models", "training", "callbacks"]
# These only export, and may import from any package. Other modules at the top import from none.
EXPORTS = {"__init__", "__main__", "chernoff", "diagnostics", "layers", "theory"}
# The command loads this only for the files that need it.
ON_DEMAND = {"keras_pacbayes.cli.keras_files"}
FRAMEWORKS = {"jax", "keras", "keras_hub", "tensorflow", "tensorflow_probability"}

PATHS = [*(ROOT / "keras_pacbayes").rglob("*.py"), *(ROOT / "callbacks").glob("*.py")]


def module_name(path):
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
    return ".".join(parts if parts[0] == "keras_pacbayes" else ["keras_pacbayes", *parts])


SOURCES = {path: module_name(path) for path in PATHS}
MODULES = {name: ast.parse(path.read_text()) for path, name in SOURCES.items()}


def imports(statements):
    """The names that these import, where those of this library are cut down to their module."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # Only the callbacks import by relative names.
            home = f"keras_pacbayes.callbacks.{node.module}" if node.level else node.module
            for name in (f"{home}.{alias.name}" for alias in node.names):
                yield home if home in MODULES and name not in MODULES else name


def rank(module):
    name = [*module.split("."), "__init__"][1]
    if module in ON_DEMAND or name in EXPORTS:
        return len(PACKAGES)
    return PACKAGES.index(name) if name in PACKAGES else -1


def loaded_by(module):
    # The top module exports lazily, so importing it loads nothing.
    return set(imports(MODULES[module].body)) - {"keras_pacbayes"}


def test_there_are_no_other_packages():
    found = {name for path, name in SOURCES.items() if path.name == "__init__.py"}
    names = {name.partition(".")[2] for name in found}
    assert names == {"", *PACKAGES, "certificates.metrics"}


def test_packages_import_only_those_before_them():
    pairs = [(module, name) for module in MODULES for name in loaded_by(module) & MODULES.keys()]
    assert [(module, name) for module, name in pairs if rank(name) > rank(module)] == []


def test_the_first_six_packages_load_no_keras():
    core = [module for module in MODULES if rank(module) < len(WITHOUT_KERAS)]
    pairs = [(module, name) for module in core for name in loaded_by(module)]
    assert [pair for pair in pairs if pair[1].split(".")[0] in FRAMEWORKS] == []


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: loaded_by(module) for module in MODULES}).prepare()


@pytest.mark.parametrize(("prefix", "home"), [("jax.", "jax"), ("keras.src.", "keras_private")])
def test_jax_and_the_private_api_of_keras_are_each_used_in_one_file(prefix, home):
    users = {
        module
        for module, tree in MODULES.items()
        if any(f"{name}.".startswith(prefix) for name in imports(ast.walk(tree)))
    }
    assert users == {f"keras_pacbayes.backend.{home}"}


def test_no_class_name_is_used_twice():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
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
    mistakes = ["model.kll()", "model.distributions[0].exact_kll()", "loss.lamda"]
    program = [
        "from keras_pacbayes import PacBayesLoss",
        "from keras_pacbayes.models.stochastic_model import StochasticModel",
        "def f(model: StochasticModel, loss: PacBayesLoss) -> None:",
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
    module = importlib.import_module(SOURCES[path])
    failed, tried = doctest.testmod(module, extraglobs={"np": np, "keras": keras, "kpb": kpb})
    assert tried
    assert not failed
