import keras
import numpy as np
import pytest
from scipy import stats
from support import mlp, move_posterior, untrained
from tensorflow_probability import distributions as tfd

from keras_pacbayes.backend import backend

pytestmark = pytest.mark.parametrize("family", ["normal", "laplace"])


def key(seed=0):
    return backend.new_key(np.random.default_rng(seed))


def flat(draws):
    return np.concatenate([np.asarray(d, np.float64).reshape(len(d), -1) for d in draws], axis=1)


@pytest.mark.parametrize("grid", [None, [0.05, 0.1, 0.15, 0.4]])
def test_kl_and_log_ratios_match_tfp(family, grid):
    model = untrained(distribution=family, prior_scale=0.1, prior_scale_grid=grid)
    (each,) = move_posterior(model, size=1.0).distributions
    assert each.prior_scale != pytest.approx(0.1) or not grid
    assert isinstance(each.posterior.distribution, getattr(tfd, family.title()))
    expected = float(tfd.kl_divergence(each.posterior, each.prior))
    assert each.exact_kl() == pytest.approx(expected, rel=1e-7)
    assert float(each.kl()) == pytest.approx(expected, rel=1e-4)
    draws, log_ratios = each.sample(key(), 6)
    by_tfp = each.prior.log_prob(flat(draws)) - each.posterior.log_prob(flat(draws))
    np.testing.assert_allclose(log_ratios, by_tfp, rtol=1e-3, atol=1e-3)


@pytest.mark.backend
def test_draws_follow_their_distributions(family):
    (each,) = move_posterior(untrained(distribution=family)).distributions
    for draws, law in (
        (each.sample(key(), 2000)[0], each.posterior),
        (each.sample_prior(key(1), 2000), each.prior),
    ):
        uniform = np.asarray(law.distribution.cdf(flat(draws)))
        assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
        assert np.abs(np.corrcoef(uniform.T) - np.eye(each.size)).max() < 0.1


@pytest.mark.backend
def test_kl_is_accurate_next_to_the_prior(family):
    (each,) = untrained(mlp(features=300), distribution=family, prior_scale=0.1).distributions
    for log_scale in each._log_scales:
        log_scale.assign(np.full(log_scale.shape, 1e-3))
    expected = each.size * 1e-6 * (1 if family == "normal" else 0.5)
    assert each.exact_kl() == pytest.approx(expected, rel=1e-2)
    assert float(each.kl()) == pytest.approx(expected, rel=1e-2)


def test_a_scale_grid_picks_the_least_kl_and_is_paid_for(family):
    grid = [0.02, 0.1, 0.2, 1.0]
    network = mlp(keras.layers.Dense(5))
    model = untrained(network, distribution=family, prior_scale_grid=grid, prior_candidates=3)
    assert model.kl() == 0
    assert model.log_priors() == pytest.approx(np.log(3 * 4 * 4))
    for each in move_posterior(model, size=1.5).distributions:
        centre, make = each.prior.mean(), getattr(tfd, family.title())
        kls = [tfd.kl_divergence(each.posterior, tfd.Independent(make(centre, s), 1)) for s in grid]
        assert each.exact_kl() == pytest.approx(float(min(kls)), rel=1e-5)
