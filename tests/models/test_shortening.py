"""Leaving out the passes that would hardly lower a Gibbs certificate."""

import numpy as np
import pytest
from scipy import stats
from support import as_if_fitted, linear

import keras_pacbayes as kpb
from keras_pacbayes.models import meters

X = np.random.default_rng(0).normal(size=(2000, 4)).astype("float32")
Y = (X[:, 0] > 0).astype(int)


@pytest.fixture
def model():
    return as_if_fitted(linear([3.0, 0.0, 0.0, 0.0], 0.2))


def certify(model, **options):
    return kpb.certify(model, X, Y, verbose=False, **options)


def test_costly_passes_are_left_out_for_less_than_a_tenth_of_a_point(model, monkeypatch):
    whole = certify(model)
    monkeypatch.setattr(meters, "_FLOPS_WORTH_SAVING", 0)
    short = certify(model)
    assert short.terms["passes"] < whole.terms["passes"] / 2
    gain = short.breakdown()["monte_carlo"] - whole.breakdown()["monte_carlo"]
    assert 0 < gain < 0.001
    assert kpb.verify(short, model, X, Y)
    assert certify(model, passes=150).terms["passes"] == 150


@pytest.mark.slow
def test_the_risk_bound_keeps_its_coverage(model, monkeypatch):
    """Against the exact empirical risk, at a delta that is large enough for misses to show."""
    monkeypatch.setattr(meters, "_FLOPS_WORTH_SAVING", 0)
    monkeypatch.setattr(meters, "_NEGLIGIBLE_GAIN", 0.01)
    monkeypatch.setattr(meters, "_NEGLIGIBLE_SHARE", 0.2)
    (each,) = model.distributions
    mean, scale = np.asarray(each.posterior.mean()), np.asarray(each.posterior.stddev())
    risk = stats.norm.cdf(-(2 * Y - 1) * (X @ mean) / np.linalg.norm(X * scale, axis=1)).mean()
    found = [certify(model, delta=0.45, seed=seed) for seed in range(30)]
    assert max(each.terms["passes"] for each in found) < 10
    misses = sum(each.terms["risk_bound"] < risk for each in found)
    assert misses <= stats.binom.ppf(0.99, 30, found[0].delta_spent["monte_carlo"])
    assert np.mean([each.empirical_risk for each in found]) == pytest.approx(risk, rel=0.05)


def test_where_rows_share_draws_it_is_the_draws_that_count(monkeypatch):
    model = as_if_fitted(linear([3.0, 0.0, 0.0, 0.0], 0.2, distribution="laplace"))
    monkeypatch.setattr(meters, "_MOST_GROUPS", 1000)
    whole = certify(model)
    monkeypatch.setattr(meters, "_FLOPS_WORTH_SAVING", 0)
    short = certify(model)
    assert short.terms["draws"] < whole.terms["draws"] < 1100
    assert short.breakdown()["monte_carlo"] < whole.breakdown()["monte_carlo"] + 0.001
