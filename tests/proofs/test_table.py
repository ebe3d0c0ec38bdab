"""What the pipeline promises to any proof."""

import dataclasses
import inspect
from collections.abc import Mapping

import pytest
from support import blobs, certify, untrained

import keras_pacbayes as kpb
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs import table
from keras_pacbayes.proofs.base import Bound, Measurement, Proof
from keras_pacbayes.proofs.options import Options

X, Y = blobs(50)


class Blindfolded(Gibbs):
    name = "blindfolded"
    subject = "the blindfolded model's"
    description = "It never looks."


class CoinProof(Proof):
    method = name = "coin"
    title = "A constant"
    predictor = Blindfolded
    term_labels: Mapping[str, str] = {"sides": "Sides of the coin"}
    share_labels: Mapping[str, str] = {"toss": "The toss"}

    def split_delta(self, delta, meter, options):
        return {"toss": delta}

    def measure(self, meter, shares, options):
        return Measurement(0.25, None, meter.rows.n, {"sides": 2}, shares)

    def bound(self, found):
        return Bound(1 / found.count("sides"))


@pytest.fixture
def with_coin(monkeypatch):
    monkeypatch.setattr(table, "PROOFS", [*table.PROOFS, CoinProof()])
    monkeypatch.setattr(table, "METHOD_NAMES", ["coin"])
    monkeypatch.setattr(table, "PREDICTOR_NAMES", ["blindfolded"])
    monkeypatch.setitem(table.PREDICTORS, "blindfolded", Blindfolded)


@pytest.mark.usefixtures("with_coin")
def test_an_entry_in_the_table_is_certified_worded_and_verified():
    model = untrained()
    certificate = certify(model, X, Y, method="coin", predictor="blindfolded")
    for words in ("blindfolded model's error", "at most 50.0%", "never looks", "Sides", "toss"):
        assert words in str(certificate)
    assert kpb.verify(certificate, model, X, Y)
    assert not kpb.verify(dataclasses.replace(certificate, bound=0.4))


@pytest.mark.usefixtures("with_coin")
@pytest.mark.parametrize("shares", [{"a": 0.05, "b": 0.01}, {"a": 0.04}, {"a": 0.06, "b": -0.01}])
def test_shares_that_do_not_add_up_give_no_certificate(shares, monkeypatch):
    monkeypatch.setattr(CoinProof, "split_delta", lambda *_: shares)
    with pytest.raises(RuntimeError, match=r"CoinProof spends .* of a delta of 0\.05"):
        certify(untrained(), X, Y, method="coin", predictor="blindfolded")


def test_no_two_proofs_answer_to_one_request_or_one_record():
    requests = {(p.method, p.predictor.name, p.takes_previous) for p in table.PROOFS}
    records = {(p.name, p.predictor.name) for p in table.PROOFS}
    assert len(requests) == len(records) == len(table.PROOFS)


def test_the_options_are_those_of_certify():
    parameters = inspect.signature(kpb.certify).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert vars(Options()) == keywords


def test_a_certificate_of_an_unknown_method_prints_and_does_not_verify():
    later = dataclasses.replace(certify(untrained(), X, Y), method="newer", predictor="other")
    assert "newer" in str(later)
    assert "not one that this version" in kpb.verify(later).problems[0]
