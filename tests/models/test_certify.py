import math

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import stats
from support import certify, compiled, linear, mlp, move_posterior, set_posterior_mean, untrained
from support_numpy import GIBBS_PROOFS, blobs, inverse_kl, noisy_signs, row_risks

import keras_pacbayes as kpb


@pytest.mark.backend
def test_the_default_certificate_from_first_principles():
    x, y = noisy_signs(500)
    model = linear([0.5], 0.5, prior_candidates=4)
    set_posterior_mean(model.distributions[0], [1.0])
    c = kpb.certify(model, x, y, verbose=False)
    assert (c.n, c.delta, c.method, c.loss, c.predictor) == (500, 0.05, "kl", "zero_one", "gibbs")
    assert c.kl == pytest.approx(0.5, rel=1e-5)
    assert c.empirical_risk == pytest.approx(row_risks(x, y, stats.norm.cdf(-2)).mean(), abs=0.002)
    assert c.terms["draws"] == 500 * c.terms["passes"]
    upper = inverse_kl(c.empirical_risk, math.log(1 / 0.01) / c.terms["draws"])
    assert upper - c.empirical_risk < 0.004
    expected = inverse_kl(upper, (c.kl + math.log(4 * 2 * math.sqrt(500) / 0.04)) / 500)
    assert 0 <= c.bound - expected < 1e-9


@pytest.mark.parametrize("method", GIBBS_PROOFS)
def test_methods_on_shared_draws(method):
    x, y = noisy_signs(2000)
    model = linear([0.0], 1.0, distribution="laplace")
    set_posterior_mean(model.distributions[0], [3.0])
    c = certify(model, x, y, method=method, passes=30)
    risk = row_risks(x, y, stats.laplace.cdf(-3)).mean()
    assert c.terms["rows_per_draw"] == 3
    assert c.empirical_risk == pytest.approx(risk, abs=0.004)
    assert risk < c.terms["risk_bound"] < c.bound < 0.19
    assert sum(c.delta_spent.values()) == pytest.approx(0.05)


@pytest.mark.backend
def test_the_bound_on_log_z_is_above_the_exact_value():
    """Nearly all of the prior's draws have the wrong sign, so localization pays."""
    x, y = noisy_signs(3000, noise=0.01)
    model = linear([-2.5], 1.0)
    set_posterior_mean(model.distributions[0], [3.0])
    c = certify(model, x, y, method="localized", passes=40)
    risk, right, tilt = np.mean((x[:, 0] > 0) != y), stats.norm.cdf(-2.5), c.terms["tilt"]
    exact = math.log(right * math.exp(-tilt * risk) + (1 - right) * math.exp(-tilt * (1 - risk)))
    assert tilt > 0
    assert exact < c.terms["log_partition"] < exact + 0.7
    assert c.bound < certify(model, x, y, passes=40).bound


@pytest.mark.backend
def test_coverage_of_the_whole_procedure():
    """The posterior is fitted to few rows in many dimensions, and its true risk is known."""
    generator, features, rows = np.random.default_rng(0), 40, 80
    model = linear(np.zeros(features), 1.0)
    failures, wrong_failures, methods = 0, 0, list(GIBBS_PROOFS)
    for trial in range(20):
        x = generator.normal(size=(rows, features)).astype("float32")
        y = generator.integers(2, size=rows)  # Every predictor's risk is 1/2.
        set_posterior_mean(model.distributions[0], (2 * y - 1) @ x / 6)
        c = certify(model, x, y, passes=100, delta=0.2, method=methods[trial % len(methods)])
        failures += c.bound < 0.5
        wrong_failures += inverse_kl(c.terms["risk_bound"], math.log(1 / 0.2) / rows) < 0.5
    assert failures <= stats.binom.ppf(0.99, 20, 0.2) < wrong_failures


@pytest.mark.slow
def test_random_labels_fool_algorithm1_and_not_the_certificate():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(400, 400)).astype("float32"), generator.integers(2, size=400)
    model = compiled(
        untrained(mlp(classes=2, features=400), prior_scale=0.05), 400, objective="algorithm1"
    )
    model.fit(x, y, batch_size=100, epochs=60, verbose=0)
    estimate = kpb.estimate(model, x, y, method="algorithm1")
    assert estimate.value < 0.4
    assert estimate.terms["effective_sample_size"] < 1.2
    assert "not a certificate" in str(estimate)
    assert not isinstance(estimate, kpb.Certificate)
    assert certify(model, x, y).bound > 0.5


@pytest.mark.slow
def test_noisy_labels_get_a_valid_certificate_that_is_not_vacuous():
    def rows(count, seed):
        x, y = blobs(count, seed, classes=2, features=30)
        return x, y ^ (np.random.default_rng(seed + 9).random(count) < 0.2)

    (x, y), (x_new, y_new) = rows(3000, 0), rows(20_000, 1)
    model = compiled(untrained(mlp(classes=2, features=30)), 3000)
    model.fit(x, y, batch_size=100, epochs=5, verbose=0)
    error = np.mean(
        kpb.sample_predictions(model, x_new, 20, seed=0, batch_size=20_000).argmax(-1) != y_new
    )
    assert 0.2 < error < certify(model, x, y, passes=10).bound < 0.4


def test_equation3_estimate_at_the_prior():
    """With the posterior at a noiseless prior, only the risk and the printed penalties remain."""
    x, y = noisy_signs(512)
    estimate = kpb.estimate(linear([1.0], 1e-6), x, y, batch_size=512)
    r, lam, xi = np.mean((x[:, 0] > 0) != y), estimate.terms["lambda"], estimate.terms["xi"]
    grid = (math.log(1024) / math.log(1 / 0.95) + 1) * (math.log(512) / math.log(1 / 0.9) + 1)
    a, t = (0.9 + xi) / (0.9 - xi), lam / (0.95 * 512)
    fit = r + 2 * math.sqrt(math.log(3 / 0.05) / 8) / ((1 - xi) * lam)
    expected = (fit + a / lam * math.log(6 * grid / 0.05)) / (1 - a * (math.expm1(t) - t) / t)
    assert estimate.value == pytest.approx(expected, rel=1e-3)
    assert estimate.terms["effective_sample_size"] == pytest.approx(4, rel=0.01)


@pytest.mark.backend
def test_running_again_is_not_another_chance():
    x, y = blobs()
    model = move_posterior(untrained())
    first = certify(model, x, y)
    assert certify(model, x[::-1], y[::-1]) == first
    assert certify(model, x, y, seed=1).empirical_risk != first.empirical_risk
    several = certify(model, x, y, attempts=5)
    assert several.delta == 0.05
    assert several.delta_spent["other_attempts"] == pytest.approx(0.04)
    assert several.bound == pytest.approx(certify(model, x, y, delta=0.01).bound)


@pytest.mark.parametrize("distribution", ["normal", "laplace"])
def test_groups_count_equally_whatever_their_size(distribution):
    x, _ = noisy_signs(390)
    groups = np.concatenate([np.arange(90), np.full(300, 90)])
    y = (x[:, 0] > 0) != (groups == 90)
    c = certify(
        linear([1.0], 1e-6, distribution=distribution),
        x,
        y,
        groups=groups,
        passes=150,
        batch_size=1000,
    )
    assert (c.n, c.rows) == (91, 390)
    assert c.empirical_risk == pytest.approx(1 / 91)
    assert "averaged over new groups" in str(c)


def test_copies_count_once_and_hide_no_errors():
    x, y = noisy_signs(100)
    model, wrong = linear([1.0], 1e-6), (x[:, 0] > 0) != y
    once = certify(model, x, y, passes=100)
    copied = certify(model, np.repeat(x, 5, axis=0), np.repeat(y, 5), passes=20)
    assert (copied.n, copied.rows) == (100, 500)
    assert copied.bound == pytest.approx(once.bound, abs=1e-3)
    assert "100 distinct inputs in 500 rows" in str(copied)
    for repeats in (np.where(wrong, 1, 9), np.where(wrong, 9, 1)):
        c = certify(model, np.repeat(x, repeats, axis=0), np.repeat(y, repeats))
        assert c.empirical_risk == pytest.approx(
            max(wrong.mean(), np.repeat(wrong, repeats).mean())
        )


def test_a_few_copies_do_not_double_the_evaluations():
    x, y = noisy_signs(200)
    x, y = np.concatenate([x, x[:3]]), np.concatenate([y, y[:3]])
    assert certify(linear([1.0], 0.5), x, y, passes=1).terms["draws"] == 203


@pytest.mark.backend
def test_bounded_and_custom_losses():
    x, y = noisy_signs(100)
    model, probability = linear([1.0], 1e-6), 1 / (1 + np.exp(-x[:, 0]))
    c = certify(
        model, x, y, loss=lambda y, out: ops.abs(ops.sigmoid(out[:, 0]) - ops.cast(y, "float32"))
    )
    assert c.empirical_risk == pytest.approx(np.abs(probability - y).mean(), rel=1e-4)
    expected = np.log(0.1 + 0.9 * np.where(y, probability, 1 - probability)) / np.log(0.1)
    c = certify(model, x, y, loss="bounded_cross_entropy")
    assert c.empirical_risk == pytest.approx(expected.mean(), rel=1e-4)
    assert "not the error rate" in " ".join(str(c).split())


@pytest.mark.backend
def test_sample_predictions_are_whole_networks():
    x = np.arange(1, 6, dtype="float32")[:, None]
    model = linear([2.0], 0.5)
    weights = kpb.sample_predictions(model, x, draws=300, seed=0, batch_size=3)[..., 0] / x.T
    np.testing.assert_allclose(weights, weights[:, :1] * np.ones(5), rtol=1e-5)
    assert stats.kstest(weights[:, 0], stats.norm(2, 0.5).cdf).pvalue > 1e-3
    assert not np.array_equal(*(kpb.sample_predictions(model, x) for _ in range(2)))


def test_progress_goes_to_stderr(capsys):
    kpb.certify(untrained(), *blobs(20), passes=1)
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"delta": bad}, "`delta` must be") for bad in (0, 1, 5, -0.1, math.nan, "0.05")),
        ({"method": "algorithm1"}, "`method` must be one of"),
        ({"predictor": "best"}, "`predictor` must be one of"),
        ({"attempts": 0}, "`attempts`"),
        ({"passes": 0.5}, "`passes`"),
        ({"x": np.zeros((0, 4)), "y": []}, "`x` is empty"),
        ({"y": np.zeros(7)}, "`x` has 200 and `y` has 7"),
        ({"y": None}, "`y` is missing"),
        ({"y": np.arange(200) % 4}, "label 3"),
        ({"y": np.where(np.arange(200) == 150, np.nan, 0)}, "`y` holds NaN"),
        ({"x": np.where(np.arange(800).reshape(200, 4) == 601, np.inf, 0)}, "first in row 150"),
        ({"x": np.zeros((200, 5))}, "cannot run on `x`"),
        ({"groups": [1, 2]}, "2 ids for 200 rows"),
        ({"loss": lambda y, out: out[:, 0] * 9}, r"must lie in \[0, 1\]"),
        ({"loss": lambda y, out: ops.mean(ops.sigmoid(out))}, "one value per example"),
        ({"loss": lambda y, out: ops.softmax(out[:, 0])}, "rest of its batch"),
        ({"loss": keras.losses.MeanSquaredError()}, "unbounded"),
        ({"from_logits": False}, "from_logits=True"),
        ({"model": keras.Sequential([layers.Dense(1)])}, "has no stochastic layer"),
    ],
)
def test_bad_input(options, message, shared_model):
    x, y = blobs()
    with pytest.raises(ValueError, match=message):
        kpb.certify(**{"model": shared_model, "x": x, "y": y, **options})


@pytest.fixture(scope="module")
def shared_model():
    keras.utils.set_random_seed(0)
    return untrained()
