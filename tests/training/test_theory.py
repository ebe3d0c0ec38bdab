import math

import keras
import numpy as np
import pytest
from keras import layers
from support import linear, mlp, untrained
from support_numpy import blobs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_pacbayes as kpb
from keras_pacbayes import theory
from keras_pacbayes.callbacks import SGDDensityMonitor

X = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
Y = X @ np.linspace(-1, 1, 6, dtype="float32")
GRAM = X.T.astype(float) @ X / 40


@pytest.mark.backend
@pytest.mark.slow
def test_the_integral_form_against_a_linear_gaussian_model():
    def log_partition(tilt):
        precision, pull = np.eye(6) / 0.25 + 2 * tilt * GRAM, 2 * tilt * X.T @ Y / 40
        quadratic = pull @ np.linalg.solve(precision, pull) / 2 - tilt * np.mean(
            Y.astype(float) ** 2
        )
        return quadratic - np.linalg.slogdet(0.25 * precision)[1] / 2

    loss = kpb.losses.Unbounded("squared_error")
    found = theory.log_partition_estimate(
        linear(np.zeros(6), 0.5), X, Y, lam=100, xi=0.01, loss=loss
    )
    exact, error = log_partition(1) - log_partition(100), found.terms["standard_error"]
    assert abs(found.value - exact) < 4 * error < 0.1 * exact
    assert found.terms["largest_r_hat"] < 1.2
    assert found.terms["log_sum_exp_estimate"] > 3 * exact
    with pytest.raises(ValueError, match="needs a loss with a gradient"):
        theory.log_partition_estimate(untrained(), *blobs(), lam=1, xi=0.5, loss="zero_one")


def regressor(optimizer, **options):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1, use_bias=False, **options)])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.backend
def test_the_density_along_sgd_on_a_quadratic(tmp_path):
    penalty = keras.regularizers.L2(0.1)
    model = regressor(keras.optimizers.SGD(0.02, weight_decay=0.3), kernel_regularizer=penalty)
    centre, starts = model.get_weights()[0], []
    monitor = SGDDensityMonitor(X, Y, 0.5, tmp_path, loss=kpb.losses.SquaredError(-9, 9))
    noting = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: starts.append(model.get_weights())
    )
    logs = model.fit(np.tile(X, (30, 1)), np.tile(Y, 30), 40, 2, 0, [monitor, noting]).history
    # Each step is a linear map, which divides the density by its determinant.
    exact = -60 * np.linalg.slogdet(np.eye(6) - 0.02 * (2 * GRAM + 0.5 * np.eye(6)))[1]
    assert logs["log_density_gain"][-1] == pytest.approx(exact, rel=0.05)
    first, last = (np.sum((w - centre) ** 2) / 0.5 for w in (starts[0][0], model.get_weights()[0]))
    assert first > 0
    assert logs["log_ratio_estimate"][-1] == pytest.approx(
        logs["log_density_gain"][-1] + last - first, 1e-4
    )
    assert np.mean((np.ravel(model(X)) - Y) ** 2) < logs["sgd_bound_estimate"][-1] < 18**2
    assert len(EventAccumulator(str(tmp_path / "sgd")).Reload().Tensors("sgd_bound_estimate")) == 2
    with pytest.raises(ValueError, match="did not see"):
        model.fit(X, Y, callbacks=[SGDDensityMonitor(X, Y, 0.5, None)])


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (lambda: "adam", {}, "wrong with Adam"),
        (lambda: keras.optimizers.SGD(momentum=0.9), {}, "momentum"),
        (lambda: keras.optimizers.SGD(clipnorm=1.0), {}, "clipnorm"),
        (lambda: "sgd", {"kernel_constraint": "non_neg"}, "constraints"),
    ],
)
def test_optimizers_with_another_recurrence_are_refused_untouched(optimizer, options, message):
    model = regressor(optimizer(), **options)
    before = model.get_weights()[0]
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y > 0, callbacks=[SGDDensityMonitor(X, Y > 0, 0.5, None)])
    np.testing.assert_array_equal(model.get_weights()[0], before)


def test_theorem_3_2():
    settings = {"linearised_risk": 0.1, "n": 1000, "width": 50, "kl_constant": 200, "xi": 0.2}
    found = theory.wide_network_estimate(lam=300, **settings)
    kappa, beta = (math.exp(0.3) - 1.3) / 0.09, 0.2 * 300
    numerator = (300 + kappa * 90 - beta) * 0.1 + 4 + math.log(40)
    assert found.value == pytest.approx(numerator / (300 - beta - kappa * 90))
    assert "not a certificate" in str(found)
    with pytest.raises(ValueError, match="Lower `lam`"):
        theory.wide_network_estimate(lam=1500, **settings)


@pytest.mark.backend
def test_the_kernel_of_a_two_layer_linear_network():
    model = keras.Sequential(
        [keras.Input((6,)), *(layers.Dense(k, use_bias=False) for k in (3, 1))]
    )
    initial, x = model.get_weights(), X[:5]
    final = [weight + 0.1 for weight in initial]
    model.set_weights(final)
    before, after = (np.sum(v**2) * x @ x.T + x @ u @ u.T @ x.T for u, v in (initial, final))
    found = theory.ntk_diagnostics(model, initial, x)
    eigenvalues = np.linalg.eigvalsh(before)[[0, -1]]
    np.testing.assert_allclose(
        [found.smallest_eigenvalue, found.largest_eigenvalue], eigenvalues, 1e-3
    )
    assert found.drift == pytest.approx(
        np.linalg.norm(after - before) / np.linalg.norm(before), 1e-3
    )
    assert found.linearisation_gap == pytest.approx(np.abs(x.sum(axis=1)).max() * 0.03, 1e-3)
    with pytest.raises(ValueError, match="`initial_weights`"):
        theory.ntk_diagnostics(mlp(), initial, blobs(4)[0])


def test_the_density_follows_the_compiled_loss_and_its_weight():
    gains = []
    for weight in (1.0, 10.0):
        keras.utils.set_random_seed(0)
        model = regressor("sgd", activation="sigmoid")
        model.compile(keras.optimizers.SGD(1e-5), "binary_crossentropy", loss_weights=[weight])
        monitor = SGDDensityMonitor(X, Y > 0, 0.01, None)
        gains += model.fit(X, Y > 0, callbacks=[monitor], verbose=0).history["log_density_gain"]
    assert 0 < gains[1] == pytest.approx(10 * gains[0], rel=0.01)
