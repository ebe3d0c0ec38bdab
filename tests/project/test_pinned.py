"""A change that moves a seeded figure or a public argument must do so on purpose."""

import keras
import pinned
import pytest

SURFACE = {k: v for k, v in pinned.read("surface").items() if k not in pinned.NEVER_MADE}


def assert_unchanged(found, expected, where):
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_unchanged(found[name], value, f"{where}, {name}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for pair in zip(found, expected, strict=True):
            assert_unchanged(*pair, where)
    elif isinstance(expected, float):  # Processors round float32 differently.
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6), where
    else:
        assert found == expected, where


def without_figures(text):
    """The words of a printed result. Its figures are compared as fields, with a tolerance."""
    return [word for word in text.split() if not word[0].isdigit()]


@pytest.mark.backend
@pytest.mark.parametrize("case", pinned.CASES)
def test_seeded_results_are_unchanged(case):
    found, expected = pinned.result(case), pinned.read(keras.backend.backend())[case]
    assert without_figures(found.pop("text", "")) == without_figures(expected.pop("text", ""))
    assert_unchanged(found, expected, case)
    for name in ("terms", "delta_spent"):
        assert found.get(name, {}).keys() == expected.get(name, {}).keys()


def test_programs_written_for_the_pinned_surface_still_run():
    surface = pinned.public_surface()
    for name, expected in SURFACE.items():
        found = surface[name]
        assert [each for each in expected if each not in found] == [], name
        positional = by_position(expected)
        assert by_position(found)[: len(positional)] == positional, name
        required = [each for each in found if each[2] is None and "VAR" not in each[1]]
        assert [each for each in required if each not in expected] == [], name


def by_position(arguments):
    return [each for each in arguments if each[1].startswith("POSITIONAL")]


def test_a_new_public_name_is_pinned():
    assert pinned.public_surface().keys() == SURFACE.keys()
