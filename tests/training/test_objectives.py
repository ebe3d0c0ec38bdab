"""The training objectives against NumPy computations written out from the formulas."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import logsumexp, rel_entr, softmax
from support import compiled, move_posterior, tensorflow_only, untrained
from support_numpy import blobs

from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.bounds.localized import (
    Grid,
    Shards,
    algorithm1,
    effective_sample_size,
    equation3,
)
from keras_pacbayes.training import objectives

N, DELTA, ALPHA, ZETA = 5000, 0.05, 0.9, 0.95


def penalised(fit, lam, xi, events=2):
    grid = (math.log(2 * N) / math.log(1 / ZETA) + 1) * (math.log(N) / math.log(1 / ALPHA) + 1)
    a, x = (ALPHA + xi) / (ALPHA - xi), lam / (ZETA * N)
    return (fit + a / lam * math.log(events * grid / DELTA)) / (1 - a * (math.exp(x) - 1 - x) / x)


def numpy_algorithm1(risks, log_ratios, lam, xi):
    fit = logsumexp(log_ratios - xi * lam * risks) - logsumexp(log_ratios - lam * risks)
    return penalised(fit / ((1 - xi) * lam), lam, xi)


def largest_plausible_risk(allowed, lam, xi):
    def phi(a, p):
        return -math.log(1 - p * (1 - math.exp(-a))) / a

    allowed += (1 + xi) * math.log(28 * 5 / DELTA)
    return optimize.brentq(
        lambda p: lam * phi(lam / N, p) - xi * lam * phi(-lam / N, p) - allowed, 0, 1.1
    )


def inverse_kl(q, budget):
    return optimize.brentq(lambda p: rel_entr(q, p) + rel_entr(1 - q, 1 - p) - budget, q, 1 - 1e-12)


@pytest.mark.parametrize("objective", objectives.OBJECTIVES)
@pytest.mark.parametrize("rows", [3, 30])
def test_loss_value(objective, rows):
    x, y = blobs(rows)
    model = compiled(move_posterior(untrained(prior_scale=0.5)), N, objective=objective)
    logits = np.asarray(model(x, training=True), np.float64)
    log_ratios = np.asarray(model.handoff.draws.log_ratios, np.float64)[:rows]
    value = float(model.loss(y, keras.ops.array(logits, "float32")))

    losses = np.log(0.1 + 0.9 * softmax(logits, axis=1)[np.arange(rows), y]) / np.log(0.1)
    risks = np.array([losses[k::4].mean() for k in range(min(rows, 4))])
    r, kl, lam, xi = losses.mean(), model.kl(), model.loss.lam, model.loss.xi
    budget = (kl + math.log(2 * math.sqrt(N) / DELTA)) / N
    totals = model.bound_state.prior_risk_totals.numpy()
    log_z = logsumexp(log_ratios - xi * lam * risks) - math.log(len(risks))
    log_z = np.clip(log_z, -xi * lam * totals[0] / totals[1], 0)
    expected = {
        "localized-phi": largest_plausible_risk(lam * r + kl + log_z, lam, xi),
        "localized": penalised((lam * r + kl + log_z) / ((1 - xi) * lam), lam, xi),
        "algorithm1": numpy_algorithm1(risks, log_ratios, lam, xi),
        "kl": inverse_kl(r, budget),
        "quadratic": (math.sqrt(r + budget / 2) + math.sqrt(budget / 2)) ** 2,
        "mcallester": r + math.sqrt(budget / 2),
        "catoni": (1 - math.exp(-(lam * r + kl + math.log(28 / DELTA)) / N))
        / (1 - math.exp(-lam / N)),
    }
    assert value == pytest.approx(expected[objective], rel=1e-4)


def test_algorithm1_ignores_the_level_of_the_kl():
    risks, log_ratios = np.array([0.1, 0.3, 0.2, 0.05]), np.array([-3.0, 1.0, 0.5, -40.0])
    for level in (0, -1e6):
        shards = Shards(risks, log_ratios + level, np.ones(4, bool))
        value = algorithm1(Terms(0.2, -level, N, DELTA), shards, 200, 0.1, Grid(N)).value
        assert value == pytest.approx(numpy_algorithm1(risks, log_ratios, 200, 0.1))


def test_effective_sample_size_runs_from_one_to_the_number_of_shards():
    def size(log_ratios):
        return effective_sample_size(Shards(np.zeros(4), log_ratios, np.ones(4, bool)), 3)

    assert size(np.full(4, -1e5)) == pytest.approx(4)
    assert size(np.array([0, -50, -60, -70.0])) == pytest.approx(1)


@given(st.integers(8, 10**9), st.floats(0, 1), st.floats(0, 1))
def test_lambda_and_xi_keep_the_denominator_positive(n, first, second):
    grid = Grid(n)
    xi = grid.xi_at(first)
    lam = grid.lambda_at(second, xi)
    assert 1 / n <= xi < grid.alpha
    assert lam >= 1
    assert equation3(Terms(0, 0, n, DELTA), 0, lam, xi, grid).denominator > 0


def step(risk, kl, log_ratios, prior_risk=0.9):
    shards = Shards(risk * keras.ops.ones(4), log_ratios, keras.ops.ones(4, "bool"))
    lam, xi = keras.ops.array(1000.0), keras.ops.array(0.02)
    terms = Terms(risk, kl, N, DELTA)
    return objectives.Step(terms, shards, lam, xi, lam, Grid(N), prior_risk, 7.0)


@pytest.mark.parametrize(
    ("log_ratio", "prior_risk", "expected"),
    [(-900, 0.9, -7), (-900, 0.1, -2), (50, 0.9, 0), (1, 0.9, -1)],
)
def test_log_partition_is_clamped(log_ratio, prior_risk, expected):
    at = step(0.1, 5.0, keras.ops.ones(4) * log_ratio, prior_risk)
    clamped = objectives.safeguarded_log_partition(at, at.lam)
    assert float(clamped) == pytest.approx(expected, abs=1e-5)


@pytest.mark.backend
@tensorflow_only
def test_gradients():
    risk, kl, log_ratios = tf.Variable(0.1), tf.Variable(300.0), tf.Variable([1.0] * 4)
    with tf.GradientTape(persistent=True) as tape:
        at = step(risk + 0, kl + 0, log_ratios + 0)
        through_inverse, localized = (objectives.evaluate(name, at) for name in ("kl", "localized"))

    def bound(r, k):
        return inverse_kl(r, (k + math.log(2 * math.sqrt(N) / DELTA)) / N)

    slopes = [
        (bound(0.1001, 300) - bound(0.0999, 300)) / 2e-4,
        (bound(0.1, 301) - bound(0.1, 299)) / 2,
    ]
    assert list(map(float, tape.gradient(through_inverse, [risk, kl]))) == pytest.approx(
        slopes, rel=0.01
    )
    assert tape.gradient(localized, log_ratios) is None
