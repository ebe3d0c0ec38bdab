import keras
import numpy as np
import pytest
from scipy import stats
from support import certify, linear, mlp, set_posterior_mean
from support_numpy import blobs, noisy_signs

import keras_pacbayes as kpb
from keras_pacbayes.diagnostics import adversarial_examples

WEIGHTS = np.array([3.0, -4.0, 1.0])


@pytest.mark.backend
@pytest.mark.parametrize(
    ("norm", "direction"), [("inf", np.sign(WEIGHTS)), ("l2", WEIGHTS / np.sqrt(26))]
)
def test_the_worst_case_of_a_linear_model_is_found(norm, direction):
    x = np.random.default_rng(0).normal(size=(50, 3)).astype("float32")
    y, attack = x[:, 0] > 0, kpb.PGD(0.3, 30, 0.1, norm)
    moved = adversarial_examples(linear(WEIGHTS, 1e-6), x, y, attack=attack, draws=1, batch_size=32)
    np.testing.assert_allclose(moved - x, -0.3 * np.outer(2 * y - 1, direction), atol=0.01)


@pytest.mark.backend
def test_gradients_are_averaged_over_draws():
    """A single draw has the mean's sign only 60% of the time."""
    model, x = linear(np.full(300, 0.25), 1.0), np.zeros((1, 300), "float32")
    attack = kpb.PGD(0.1, steps=1, random_start=False)
    one, many = (adversarial_examples(model, x, [1], attack=attack, draws=k) for k in (1, 100))
    assert np.mean(one < 0) < 0.7 < 0.97 < np.mean(many < 0)


def test_probabilities_and_clipping():
    (x, y), network = blobs(), mlp(keras.layers.Dense(8, "tanh"), activation="softmax")
    x = np.clip(x, -1, 1)
    moved = adversarial_examples(network, x, y, attack=kpb.PGD(0.2, clip=(-1, 1)))
    assert np.abs(moved).max() <= 1
    assert np.abs(moved - x).max() <= 0.2 + 1e-6
    before, after = (np.asarray(network(rows))[np.arange(200), y] for rows in (x, moved))
    assert (after < before).all()


def test_coverage_of_the_error_under_attack():
    """The attack flips every input within epsilon of 0, whichever sign the draw has."""
    model, attack = linear([1.0], 1.0), kpb.PGD(0.25, steps=2)
    set_posterior_mean(model.distributions[0], [2.0])
    wrong_sign, near = stats.norm.cdf(-2), 2 * stats.norm.cdf(0.25) - 1
    true = wrong_sign + (1 - wrong_sign) * near
    for seed in range(3):
        x, y = noisy_signs(1500, seed, noise=0)
        c = certify(model, x, y, attack=attack, passes=4)
        measured = wrong_sign + (1 - wrong_sign) * np.mean(np.abs(x) < 0.25)
        assert c.empirical_risk == pytest.approx(measured, abs=0.008)
        assert certify(model, x, y).bound < true < c.bound
    assert "error rate under attack" in str(c).splitlines()[0]
    assert "2 steps" in c.attack
    with pytest.raises(kpb.CertificationError, match="no attack"):
        kpb.SelectiveClassifier.from_certificate(model, c, 0.5)


def test_fixed_networks_under_attack():
    (x, y), model, attack = noisy_signs(300, noise=0), linear([9.0], 1.0), kpb.PGD(0.25, steps=2)
    for c in (
        certify(model, x, y, attack=attack, predictor="draw"),
        kpb.holdout_bound(model, x, y, attack=attack),
    ):
        assert c.empirical_risk == pytest.approx(np.mean(np.abs(x) < 0.25))
        assert kpb.verify(c, model, x, y)


@pytest.mark.parametrize(
    "options", [{"epsilon": 0}, {"steps": 0}, {"step_size": -1}, {"norm": 1}, {"clip": (1, 0)}]
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        kpb.PGD(**{"epsilon": 0.1, **options})


def test_token_ids_cannot_be_attacked():
    with pytest.raises(ValueError, match="one array of floats"):
        adversarial_examples(mlp(), np.ones((4, 4), int), [0] * 4, attack=kpb.PGD(0.1))


@pytest.mark.backend
def test_a_confident_network_does_not_stall_the_attack():
    x, y = noisy_signs(200, noise=0)
    c = kpb.holdout_bound(linear([1e4], 1.0), x, y, attack=kpb.PGD(1.0, random_start=False))
    assert c.empirical_risk == pytest.approx(np.mean(np.abs(x) < 1))
