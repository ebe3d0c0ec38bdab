"""The files that list dependencies agree with one another."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
WHOLE, GATE = (
    tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "gate")
)


def versions(requirements, operator):
    return {
        canonicalize_name(each.name): limit.version.removesuffix(".0").removesuffix(".0")
        for each in map(Requirement, requirements)
        for limit in each.specifier
        if limit.operator == operator
    }


def pins(name):
    lines = (ROOT / name).read_text().splitlines()
    return versions([line for line in lines if not line.startswith("#")], "==")


def floors(project):
    return versions(project["project"]["dependencies"], ">=")


def test_the_gate_is_the_same_library_with_fewer_dependencies():
    assert floors(GATE).items() < floors(WHOLE).items()
    for key in ("name", "license", "requires-python", "scripts"):
        assert GATE["project"][key] == WHOLE["project"][key]
    whole = WHOLE["tool"]["setuptools"]
    folders = {package: f"../{folder}" for package, folder in whole["package-dir"].items()}
    assert GATE["tool"]["setuptools"] == {**whole, "package-dir": folders}


def test_every_dependency_is_pinned_and_is_tried_at_its_floor():
    needed = floors(WHOLE)
    del needed["setuptools"]  # It comes with the environment.
    assert needed.keys() <= pins("constraints.txt").keys()
    assert needed.items() <= pins(".ci/oldest.txt").items()
