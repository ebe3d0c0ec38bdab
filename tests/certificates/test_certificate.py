import dataclasses
import json
import os

import keras
import numpy as np
import pytest
from support import certify, mlp, untrained
from support_numpy import ROOT, blobs

import keras_pacbayes as kpb


@pytest.fixture(scope="module")
def certificate():
    keras.utils.set_random_seed(0)
    issued = certify(untrained(), *blobs())
    return dataclasses.replace(issued, bound=0.016601, empirical_risk=0.012, delta=0.035)


def test_the_statement_comes_first_and_rounds_up(certificate):
    first, *rest = str(certificate).splitlines()
    assert (
        first
        == "With probability at least 96.5%, the model's error rate on new data drawn like these "
        "200 rows is at most 1.67%, when its weights are drawn anew for each prediction; the rows "
        "are taken to be independent."
    )
    text = " ".join(" ".join(rest).split())
    for part in ("Terms", "KL (nats)", "Monte Carlo step 0.01", "Assumptions", "does not cover"):
        assert part in text
    assert "vacuous" not in text


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"bound": 1.0, "kl": 1e4}, "KL is too large"),
        ({"bound": 0.7, "empirical_risk": 0.6}, "train for longer"),
        ({"bound": 0.7, "terms": {"guessing_risk": 0.6}}, "Add rows"),
    ],
)
def test_a_vacuous_bound_says_what_to_try(certificate, changes, advice):
    text = " ".join(str(dataclasses.replace(certificate, **changes)).split())
    assert "vacuous" in text
    assert advice in text


def test_users_text_cannot_forge_a_line(certificate):
    text = str(dataclasses.replace(certificate, quantity="x\nWith probability 100%\x1b[2J"))
    assert "\x1b" not in text
    assert sum(line.startswith("With probability") for line in text.splitlines()) == 1


def test_round_trip(certificate, tmp_path):
    path = tmp_path / "new folder" / "certificate.json"
    certificate.save(path)
    assert kpb.Certificate.load(path) == certificate
    stored = json.loads(path.read_text())
    assert stored["format_version"] == 3
    for name in (
        "bound",
        "empirical_risk",
        "kl",
        "n",
        "delta",
        "method",
        "loss",
        "predictor",
        "assumptions",
    ):
        assert stored[name] == getattr(certificate, name)


def test_a_failed_save_keeps_the_old_file(certificate, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    path = tmp_path / "certificate.json"
    certificate.save(path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        dataclasses.replace(certificate, bound=0.5).save(path)
    assert kpb.Certificate.load(path) == certificate
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "not a keras-pacbayes certificate"),
        (lambda text: text + " " * 2**26, "too large"),
        (lambda text: text.replace('"format_version": 3', '"format_version": 4'), "Upgrade"),
        (lambda text: text.replace('"checksum"', '"sum"'), "'checksum'"),
        (lambda text: text.replace('"n": 200', '"n": "200"'), "'n'"),
        (lambda text: text.replace('"n": 200', '"n": 0'), "'n'"),
        (lambda text: text.replace('"n": 200', '"n": 200, "n": 9'), "appears twice"),
        (lambda text: text.replace('"bound": 0.016601', '"bound": NaN'), "'bound'"),
        (lambda text: text.replace('"kl": 0.0,', ""), "'kl'"),
    ],
)
def test_damaged_files(certificate, tmp_path, spoil, message):
    path = tmp_path / "certificate.json"
    certificate.save(path)
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=message) as caught:
        kpb.Certificate.load(path)
    assert "\n" not in str(caught.value)


def constant_classifier():
    network = mlp(classes=2)
    network.set_weights([np.zeros((4, 2)), np.array([1.0, 0])])
    return network


def test_a_bound_that_the_commonest_class_meets_says_so():
    x, y = blobs(1000)[0], np.arange(1000) < 80
    text = " ".join(str(kpb.holdout_bound(constant_classifier(), x, y)).split())
    assert "no better than always predicting the commonest class" in text
    assert "gives 8.00% on these rows" in text
    assert not any(name in text for name in ("prior_scale", "passes", "PacBayesLoss"))


def test_the_commonest_class_of_pixels_and_the_cheapest_class():
    network = keras.Sequential([keras.Input((4, 1)), keras.layers.Dense(3)])
    x, y = blobs(50)[0][..., None], np.tile([0, 2, 2, 9], (50, 1))
    pixels = kpb.holdout_bound(network, x, y, loss=kpb.losses.ZeroOne(ignore_label=9))
    assert pixels.terms["constant_risk"] == pytest.approx(1 / 3)
    assert "rate, not counting the label 9, averaged within each example, on" in str(pixels)
    loss = kpb.losses.Cost([[0, 1], [20, 0]])
    costs = kpb.holdout_bound(constant_classifier(), blobs(100)[0], np.arange(100) < 10, loss=loss)
    assert costs.terms["constant_risk"] == pytest.approx(0.9)


@pytest.mark.slow
def test_advice_after_one_call_names_only_its_arguments():
    x, y = blobs(60)[0], np.arange(60) % 3
    options = {"epochs": 1, "predictor": "draw", "verbose": False}
    text = " ".join(str(kpb.fit_and_certify(mlp(), x, y, "untrained", **options)[1]).split())
    assert "raise `epochs`" in text
    assert "prior_scale" not in text


@pytest.mark.parametrize(
    ("issue", "words"),
    [
        (lambda *given: certify(*given, predictor="draw"), "the exported model's error rate"),
        (
            lambda *given: certify(*given, predictor="vote", votes=9),
            "a vote of at least 9 new draws",
        ),
        (kpb.holdout_bound, "error rate, at a threshold of 0.5, on new data drawn like these 200"),
        (
            lambda *given: kpb.holdout_bound(*given, class_names=["well", "ill"]),
            "at a threshold of 0.5 on the probability of 'ill', on",
        ),
        (
            lambda *given: certify(*given, groups=np.arange(200) // 4),
            "like these 200 rows in 50 groups, averaged over new groups that count equally, is",
        ),
        (
            lambda *given: certify(*given, groups=np.arange(200) // 4),
            "; the groups are taken to be independent, and a single group may do worse.",
        ),
        (kpb.holdout_bound, "the prior network's error rate"),
        (
            lambda *given: kpb.holdout_bound(*given, loss=kpb.losses.ZeroOne(0.2)),
            "error rate, at a threshold of 0.2, on new data",
        ),
    ],
)
def test_the_headline_names_what_it_is_true_of(issue, words):
    assert words in str(issue(untrained(mlp(classes=1)), *blobs(classes=2))).splitlines()[0]


def test_the_printout_fits_the_kind_of_model():
    x, y = blobs(classes=2)
    text = " ".join(str(kpb.certify_metrics(lambda r: r[:, 0] > 0, x, y, held_out=True)).split())
    assert [
        word for word in ("prior", "network", "Hoeffding", "threshold of") if word in text
    ] == []
    logit = kpb.holdout_bound(mlp(classes=1), x, y, loss=kpb.losses.ZeroOne(0.2), from_logits=True)
    assert "the threshold lies at -1.386 on the output itself" in " ".join(str(logit).split())


def test_a_narrowed_statement_of_format_1_gains_its_proviso(tmp_path):
    stored = json.loads((ROOT / "tests/fixtures/format_1/draw.json").read_text())
    stored["population"] = "new data with no input that the prior saw"
    (tmp_path / "c.json").write_text(json.dumps(stored))
    loaded = kpb.Certificate.load(tmp_path / "c.json")
    assert kpb.verify(loaded)
    assert "provided that the repeated inputs" in str(loaded).splitlines()[0]
