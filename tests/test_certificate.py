import dataclasses
import json
import os

import keras
import pytest
from support import blobs, certify, untrained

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
        == "With probability at least 96.5%, the model's error rate on new data is at most 1.67%."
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
        ({"bound": 0.7}, "add data"),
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
    assert stored["format_version"] == 1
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
        (lambda text: text + " " * 2**22, "too large"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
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
