"""Priors and posteriors from TensorFlow Probability."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from support import (
    certify,
    compiled,
    linear,
    move_posterior,
    set_posterior_mean,
    tensorflow_only,
    untrained,
)
from support_numpy import blobs
from tensorflow_probability import distributions as tfd

import keras_pacbayes as kpb
from keras_pacbayes.backend import backend
from keras_pacbayes.models.predictors import exact_draw

X, Y = blobs(200)
STUDENT = tfd.StudentT(4.0, 0.0, 1.0)
MIXTURE = tfd.MixtureSameFamily(tfd.Categorical(probs=[0.7, 0.3]), tfd.Normal(0.0, [0.3, 2.0]))
LOW_RANK = tfd.MultivariateNormalDiagPlusLowRankCovariance
EXACT = {
    "normal": {"prior": tfd.Normal(0.1, 2.0)},
    "laplace": {"prior": tfd.Laplace(0.0, 1.0), "posterior": tfd.Laplace},
    "logistic posterior": {"posterior": tfd.Logistic},
    "low rank": {"posterior": LOW_RANK},
    "full": {"posterior": tfd.MultivariateNormalTriL},
}
SAMPLED = {
    "student": {"prior": STUDENT},
    "logistic": {"prior": tfd.Logistic(0.0, 1.0), "posterior": tfd.Logistic},
    "mixture": {"prior": MIXTURE},
    "student and full": {"prior": STUDENT, "posterior": tfd.MultivariateNormalTriL},
}
FAMILIES = {**EXACT, **SAMPLED}


def flat(values):
    return np.concatenate([np.reshape(value, (len(value), -1)) for value in values], axis=1)


@tensorflow_only
@pytest.mark.parametrize("name", FAMILIES)
def test_draws_log_ratios_and_the_kl_are_those_of_the_two_distributions(name):
    model = move_posterior(untrained(prior_scale=0.2, **FAMILIES[name]), size=0.2)
    (each,) = model.distributions
    posterior, prior = each.posterior, each.prior
    values, log_ratios = each.sample(backend.new_key(np.random.default_rng(0)), 20_000)
    draws = flat(values).astype(np.float64)
    expected = (posterior.log_prob(draws) - prior.log_prob(draws)).numpy()
    np.testing.assert_allclose(-log_ratios, expected, atol=2e-3)
    variances = np.concatenate([np.ravel(variance) for _, variance in each.moments()])
    np.testing.assert_allclose(variances, draws.var(axis=0), rtol=0.1)
    if name in EXACT:
        assert model.kl() == pytest.approx(expected.mean(), abs=4 * stats.sem(expected))

    exact = [exact_draw(model, seed) for seed in range(80)]
    chosen = np.array([np.concatenate([v.ravel() for v in draw.values]) for draw in exact], "f8")
    expected = posterior.log_prob(chosen) - prior.log_prob(chosen)
    np.testing.assert_allclose([draw.log_ratio for draw in exact], expected, atol=1e-4)
    assert stats.ks_2samp(posterior.log_prob(chosen), posterior.log_prob(draws)).pvalue > 1e-3


@tensorflow_only
@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_coverage_when_the_posterior_memorises(name):
    """Every predictor's risk is 1/2."""
    generator, features, rows = np.random.default_rng(0), 40, 60
    model = linear(np.zeros(features), 1.0, **FAMILIES[name])
    found = []
    for trial in range(12):
        x = generator.normal(size=(rows, features)).astype("float32")
        y = generator.integers(2, size=rows)
        set_posterior_mean(model.distributions[0], (2 * y - 1) @ x / 3)
        options = {"passes": 20} if name in EXACT and trial % 2 else {"predictor": "draw"}
        c = certify(model, x, y, **options)
        found.append([c.bound, c.empirical_risk + np.sqrt(np.log(20) / (2 * rows))])
    failures, without_divergence = (np.array(found) < 0.5).sum(axis=0)
    assert failures <= stats.binom.ppf(0.99, 12, 0.05) < without_divergence


@tensorflow_only
@pytest.mark.slow
@pytest.mark.parametrize("name", ["low rank", "mixture", "student and full"])
@pytest.mark.parametrize("is_converted", [True, False])
def test_it_learns_saves_and_verifies(name, is_converted, tmp_path):
    by_hand = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3, **FAMILIES[name])])
    model = compiled(untrained(**FAMILIES[name]) if is_converted else by_hand, len(Y), rate=0.003)
    model.fit(X, Y, epochs=15, validation_data=(X, Y), verbose=0)
    certificate = certify(model, X, Y, predictor="draw")
    assert certificate.bound < 0.45
    model.save(tmp_path / "model.keras")
    assert kpb.verify(certificate, keras.saving.load_model(tmp_path / "model.keras"), X, Y)


@tensorflow_only
@pytest.mark.parametrize(
    "options", [{}, {"predictor": "vote"}, {"method": "chernoff"}, {"method": "localized"}]
)
def test_a_sampled_kl_gives_no_certificate(options):
    with pytest.raises(kpb.CertificationError, match=r'no closed form.*predictor="draw"'):
        certify(untrained(prior=STUDENT), X, Y, **options)


@tensorflow_only
def test_the_prior_is_part_of_the_models_identity_and_cannot_change():
    scale = tf.Variable(1.0)
    model = linear([1.0], 0.1, prior=tfd.Normal(0.0, scale))
    scale.assign(5.0)
    assert model.kl() == 0
    assert model.digest() != linear([1.0], 0.1, prior=tfd.Normal(0.5, 1.0)).digest()


class Cheating(tfd.Normal):
    pass


@tensorflow_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": tfd.Exponential(1.0)}, "whole real line"),
        ({"prior": tfd.Uniform(-1.0, 1.0)}, "whole real line"),
        ({"prior": tfd.Poisson(30.0)}, "whole real line"),
        ({"prior": tfd.Normal([0.0, 0.0], 1.0)}, "must be scalar"),
        ({"prior": tfd.Normal}, "must be an instance"),
        ({"prior": Cheating(0.0, 1.0)}, "Probability's own"),
        ({"posterior": tfd.Normal(0.0, 1.0)}, "not an instance"),
        ({"posterior": tfd.Gamma}, "one of the classes"),
        ({"prior": STUDENT, "subspace": 4}, "take no"),
        ({"prior": STUDENT, "distribution": "laplace"}, "take the place"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        untrained(**options)


@tensorflow_only
@pytest.mark.parametrize("options", [{}, {"distribution": "laplace"}, EXACT["full"]])
def test_prior_and_posterior_are_live(options):
    model = untrained(**options)
    (each,) = model.distributions
    posterior, prior = each.posterior, each.prior
    move_posterior(model, size=0.01)
    shift = each.trainable_variables[0]

    @tf.function
    def kl_and_slope():
        with tf.GradientTape() as tape:
            kl = tfd.kl_divergence(posterior, prior)
        return kl, tape.gradient(kl, shift.value)

    kl, slope = kl_and_slope()
    with tf.GradientTape() as tape:
        ours = each.kl()
    assert float(kl) == pytest.approx(model.kl(), rel=1e-5)
    np.testing.assert_allclose(slope, tape.gradient(ours, shift.value), rtol=1e-3, atol=1e-4)


@pytest.mark.backend
@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="there they work")
def test_jax_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        untrained(prior=STUDENT)
