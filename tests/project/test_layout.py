import ast
import doctest
import importlib
import tomllib

import keras
import numpy as np
import pytest
from support import ROOT

import keras_pacbayes as kpb

# Each package may import from those on its own line or above.
LEVELS = [
    {"bounds"},
    {"data", "distributions", "layers", "losses"},
    {"models"},
    {"training"},
    {"certification"},
    {"automatic", "prediction", "theory", "chernoff"},
    {"callbacks"},
    {"diagnostics", "reporting"},
    {"cli"},
]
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


def level(name):
    return next((i for i, names in enumerate(LEVELS) if name in names), None)


def test_imports_run_one_way():
    for path, relative in SOURCES.items():
        own = level(relative.parts[0].removesuffix(".py"))
        for name in imports(path):
            top, _, rest = name.partition(".")
            if top == "keras_pacbayes" and own is not None:
                assert (level(rest.partition(".")[0]) or 0) <= own, (relative, name)
            assert own != 0 or top not in ("keras", "tensorflow", "jax"), (relative, name)
            assert not name.startswith("keras.src") or path.name == "keras_private.py", relative


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(["keras_pacbayes", *relative.parts[:-1]]) for relative in SOURCES.values()}
    assert set(listed) == found


@pytest.mark.parametrize(
    "path", sorted(p for p in SOURCES if ">>>" in p.read_text()), ids=lambda p: p.stem
)
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(
        ".".join(["keras_pacbayes", *SOURCES[path].with_suffix("").parts])
    )
    failed, tried = doctest.testmod(module, extraglobs={"np": np, "keras": keras, "kpb": kpb})
    assert tried
    assert not failed
