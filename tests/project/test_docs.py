"""The README and the manual: their code runs, and their links lead somewhere."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import linear, mlp
from support_numpy import ROOT, blobs

import keras_pacbayes as kpb

PAGES = sorted((ROOT / "docs").glob("*.md"))
BOUND = r"at most ([\d.]+)%"
# Another processor may round its way to one more error, which moves a bound of 4.94% by 0.21.
TOLERANCE = 0.05


def samples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def separable(rows, seed):
    x, y = blobs(rows, seed)
    return x + 9 * np.eye(3, 4, dtype="float32")[y], y


def names_for(page):
    """What a page's samples take as given."""
    (x, y), (x_new, y_new) = blobs(120), blobs(60, seed=1)
    names = {"net": mlp(layers.Dense(4)), "x": x, "y": y, "x_new": x_new, "y_new": y_new}
    if page == "deployment":
        trained = mlp()
        trained.set_weights([np.eye(4, 3), np.zeros(3)])
        names["model"] = kpb.make_stochastic(trained, prior_source="pretrained")
        names["x"], names["y"] = separable(120, seed=0)
        names["x_held"], names["y_held"] = separable(2500, seed=2)
        names["x_unlabelled"] = separable(1000, seed=3)[0]
    elif page == "fine-tuning":
        names["net"] = mlp(layers.Dense(4, name="query"))
    elif page == "regression":
        names |= {"model": linear([0.0] * 4, 0.1), "x": x / 5, "y": np.abs(x[:, 0] / 5)}
    return {"keras": keras, "kpb": kpb, "tf": tf, **names}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.stem, marks=[pytest.mark.backend] * (page.stem in ("scale", "training"))
        )
        for page in PAGES
        if samples(page) and page.stem != "tutorial"
    ],
)
def test_code_samples(page, tmp_path, monkeypatch):
    if (page.stem, keras.backend.backend()) == ("scale", "torch"):
        pytest.skip("PyTorch runs on one device")
    monkeypatch.chdir(tmp_path)
    names = names_for(page.stem)
    marks = {"tensorflow": "# TensorFlow", "jax": "# JAX", "torch": "# PyTorch"}
    del marks[keras.backend.backend()]
    runnable = [sample for sample in samples(page) if not sample.startswith((*marks.values(),))]
    assert runnable
    for sample in runnable:
        exec(sample, names)


def test_the_readmes_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme, names = ROOT / "README.md", {}
    examples = list(zip(samples(readme), samples(readme, "text"), strict=True))
    assert examples
    for code, shown in examples:
        exec(code, names)
        printed = capsys.readouterr().out.splitlines()[0]
        assert re.sub(BOUND, "", printed) == re.sub(BOUND, "", shown.strip())
        found, documented = (float(re.search(BOUND, text)[1]) for text in (printed, shown))
        assert found == pytest.approx(documented, rel=TOLERANCE)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tutorial = ROOT / "docs/tutorial.md"
    exec("\n".join(samples(tutorial)), {})
    printed = capsys.readouterr().out
    for line in filter(None, "".join(samples(tutorial, "text")).splitlines()):
        parts = re.split(r"([\d.]+)%", " ".join(line.split()))
        found = re.search(r"([\d.]+)%".join(map(re.escape, parts[::2])), " ".join(printed.split()))
        assert found, line
        shown = list(map(float, parts[1::2]))
        # One more error among its 204 rows moves a bound by 0.7.
        expected = pytest.approx(shown, rel=TOLERANCE, abs=0.75)
        assert list(map(float, found.groups())) == expected, line
    assert "sensitivity[malignant]&gt;=0.8" in (tmp_path / "report.html").read_text()


def test_links():
    links = [
        page.parent / to
        for page in (ROOT / "README.md", *PAGES)
        for to in re.findall(r"]\(([^)#]+)", page.read_text())
    ]
    assert [link for link in links if not link.exists()] == []
    assert set(PAGES) <= set(links)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: keras_pacbayes\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted([*listed, "__version__"]) == sorted(kpb.__all__)
