"""What the flow promises to any theorem, and to any kind of model."""

import dataclasses
import inspect

import numpy as np
import pytest
from support import certify, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.bounds.pac_bayes import THEOREMS, THEOREMS_AFTER_PREVIOUS
from keras_pacbayes.bounds.theorem import Bound, Theorem, Wording
from keras_pacbayes.certificates.evidence import Kind
from keras_pacbayes.guarantees.outside import Outside
from keras_pacbayes.models import certifying

X, Y = blobs(50)


class Coin(Theorem):
    name = "coin"
    wording = Wording("A constant", {"sides": "Sides of the coin"}, {"toss": "The toss"})

    def shares(self, delta):
        return {"toss": delta / 2, "monte_carlo": delta / 2}

    def bound(self, found):
        return Bound(0.99, {"sides": 2})


@pytest.fixture
def with_coin(monkeypatch):
    monkeypatch.setitem(THEOREMS["gibbs"], "coin", Coin())
    monkeypatch.setattr(certifying, "METHOD_NAMES", ["coin"])


@pytest.mark.usefixtures("with_coin")
def test_an_entry_in_the_table_is_certified_worded_and_verified():
    model = untrained()
    certificate = certify(model, X, Y, method="coin")
    for words in ("at most 99.0%", "A constant", "Sides", "toss"):
        assert words in str(certificate)
    assert kpb.verify(certificate, model, X, Y)
    assert not kpb.verify(dataclasses.replace(certificate, bound=0.98))


@pytest.mark.usefixtures("with_coin")
@pytest.mark.parametrize("shares", [{"a": 0.05, "b": 0.01}, {"a": 0.04}, {"a": 0.06, "b": -0.01}])
def test_shares_that_do_not_add_up_give_no_certificate(shares, monkeypatch):
    monkeypatch.setattr(Coin, "shares", lambda *_: shares)
    with pytest.raises(RuntimeError, match=r"do not add up to a delta of 0\.05"):
        certify(untrained(), X, Y, method="coin")


def test_a_budget_records_every_part():
    budget = Budget.of(0.1).after(0.04).among(attempts=3, classes=1, candidates=2)
    spent = budget.spent_on({"own": 0.01})
    expected = {"previous": 0.04, "own": 0.01, "other_candidates": 0.01, "other_attempts": 0.04}
    assert (spent, list(spent)) == (pytest.approx(expected), list(expected))


class Weights(Outside):
    kind = Kind("weights", "The matrix that was given.", "the matrix's")
    not_checked = "Its training rows."

    def __init__(self, matrix):
        super().__init__()
        self._matrix = matrix

    @classmethod
    def open(cls, model, x):
        return cls(model["matrix"]) if isinstance(model, dict) and "matrix" in model else None

    def run(self, x):
        return x @ self._matrix

    def assumptions(self):
        return []


def test_a_subclass_is_a_kind_of_model_for_every_entry_point():
    model, error = {"matrix": np.eye(4, 3)}, np.mean(X[:, :3].argmax(1) != Y)
    found = kpb.holdout_bound(model, X, Y, delta=0.02)
    assert (found.empirical_risk, "the matrix's error" in str(found)) == (
        pytest.approx(error),
        True,
    )
    assert kpb.verify(found, model, X, Y)
    assert kpb.certify_metrics(model, X, Y, held_out=True)["error"].measured == pytest.approx(error)
    assert kpb.verify(kpb.transfer(found, model, dict(model), blobs(seed=1)[0], held_out=True))


def test_no_two_theorems_answer_to_one_record():
    names = [
        each.name
        for each in (*THEOREMS["gibbs"].values(), *THEOREMS_AFTER_PREVIOUS["gibbs"].values())
    ]
    assert len(names) == len(set(names))


def test_the_options_are_those_of_certify():
    parameters = inspect.signature(kpb.certify).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert vars(certifying.Options()) == keywords


@pytest.mark.parametrize(
    "given",
    [{"votes": 5}, {"predictor": "draw", "passes": 3}, {"unlabelled_groups": Y}],
    ids=["votes", "passes", "unlabelled_groups"],
)
def test_an_option_that_does_not_apply_is_refused(given):
    with pytest.raises(ValueError, match=f"`{[*given][-1]}`"):
        certify(untrained(), X, Y, **given)


def test_a_certificate_of_an_unknown_method_prints_and_does_not_verify():
    later = dataclasses.replace(certify(untrained(), X, Y), method="newer", predictor="other")
    assert "newer" in str(later)
    assert "not one that this version" in kpb.verify(later).problems[0]
