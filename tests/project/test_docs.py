"""The README and the manual: their code prints what they show, and their links lead somewhere."""

import contextlib
import io
import re
import shlex

import keras
import pytest
from support_numpy import ROOT

import keras_pacbayes as kpb
from keras_pacbayes.cli.commands import main

README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
NUMBER = r"-?\d[\d,]*(?:\.\d+)?(?:e-\d+)?"
BACK_ENDS = {"tensorflow": "# TensorFlow", "jax": "# JAX", "torch": "# PyTorch"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


def shown_and_printed(page):
    """For each `text` block, with the output of the code since the one before."""
    stands_alone = page == README or page.stem.startswith(("tutorial", "index"))
    others = [mark for name, mark in BACK_ENDS.items() if name != keras.backend.backend()]
    names, output = {}, io.StringIO()
    for language, code in ([] if stands_alone else blocks(ROOT / "docs/index.md")) + blocks(page):
        if language == "text":
            yield code, output.getvalue()
            output = io.StringIO()
        with contextlib.redirect_stdout(output):
            if language == "python" and not code.startswith((*others,)):
                exec(code, names)
            elif language == "sh":
                with contextlib.redirect_stderr(output):
                    main(shlex.split(code)[1:])


def words(text):
    return " ".join(re.sub(NUMBER, "#", text).split())


def figures(line):
    return [float(each.replace(",", "")) for each in re.findall(NUMBER, line)]


def case(page):
    is_for_each = page.stem in ("scale", "training")
    marks = [pytest.mark.slow] * (page != README) + [pytest.mark.backend] * is_for_each
    return pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize(
    "page", [case(each) for each in (README, *PAGES) if "text" in dict(blocks(each))]
)
def test_a_page_prints_what_it_shows(page):
    if (page.stem, keras.backend.backend()) == ("scale", "torch"):
        pytest.skip("PyTorch runs on one device")
    for shown, printed in shown_and_printed(page):
        for line in shown.splitlines():
            assert words(line) in words(printed), printed
        # Training takes another path on another processor, so only the bounds are compared.
        found, expected = (
            re.findall(r"at\s+(?:most|least)\s+[\d.]+%", each) for each in (printed, shown)
        )
        if keras.backend.backend() == "tensorflow":
            near = pytest.approx(figures(" ".join(expected)), rel=0.2, abs=3)
            assert figures(" ".join(found[: len(expected)])) == near


def test_links():
    links = [
        (page.parent / to).resolve()
        for page in (*ROOT.glob("*.md"), ROOT / "examples/README.md", *PAGES)
        for to in re.findall(r"]\(([^)#]+)", page.read_text())
    ]
    assert [link for link in links if not link.exists()] == []
    assert {page.resolve() for page in PAGES} <= set(links)


def test_the_reference_has_every_public_name():
    reference, table = ((ROOT / "docs" / name).read_text() for name in ("reference.md", "api.md"))
    public = {*kpb.__all__} - {"__version__"}
    assert {*re.findall(r"^::: keras_pacbayes\.(\w+)$", reference, re.M)} == public
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.M))
    assert {*re.findall(r"`(\w+)`", first_cells)} == public | {"callbacks"}
