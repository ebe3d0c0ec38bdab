"""Models and callbacks as Keras's users write them."""

import errno

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import sparse
from support import certify, compiled, mlp, move_posterior, tensorflow_only, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor
from keras_pacbayes.training import prior

X, Y = blobs(200)
SHIFT = np.arange(4, dtype="float32")


def one_call(network, source="untrained", **options):
    options = {"predictor": "draw", "epochs": 2, "verbose": False, **options}
    return kpb.fit_and_certify(network, X, options.pop("y", Y), source, **options)


def exported_error(model, certificate, x=X, y=Y):
    return np.mean(kpb.export(model, certificate).predict(x, verbose=0).argmax(1) != y)


def closing_over(scale):
    def scaled(x):
        return x * scale

    return layers.Lambda(scaled)


@pytest.mark.slow
@pytest.mark.backend
@pytest.mark.filterwarnings("error:Keras cannot rebuild")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: layers.Lambda(lambda x: tf.square(x)), marks=tensorflow_only),
        lambda: layers.Lambda(lambda x: ops.tanh(x) - SHIFT),
        lambda: closing_over(np.full(4, 2, "float32")),
        lambda: layers.Dense(4, lambda x: ops.relu(x) + SHIFT),
        lambda: keras.Sequential([closing_over(2.0), closing_over(-3.0)]),
    ],
)
def test_lambdas_keep_their_globals(make):
    model = move_posterior(untrained(mlp(make())))
    certificate = certify(model, X, Y, predictor="draw")
    assert exported_error(model, certificate) == pytest.approx(certificate.empirical_risk)


def test_a_global_that_changes_after_conversion_is_noticed(monkeypatch):
    model = untrained(mlp(layers.Lambda(lambda x: x - SHIFT)))
    monkeypatch.setitem(globals(), "SHIFT", X.mean(axis=0))
    with pytest.raises(kpb.CertificationError, match="a global or an attribute"):
        certify(model, X, Y)
    with pytest.raises(kpb.CertificationError, match="changed after"):
        kpb.next_stage(model)


def test_a_layer_that_is_hidden_in_a_lambda_is_noticed():
    hidden = layers.Dense(4, name="hidden")
    hidden.build((None, 4))
    with pytest.raises(kpb.CertificationError, match=r"'hidden/kernel'.*none of its own weights"):
        certify(untrained(mlp(layers.Lambda(lambda x: hidden(x)))), X, Y)


def share_of_noise(network):
    (each,) = kpb.make_stochastic(network, prior_source="pretrained").distributions
    values = np.concatenate([np.ravel(weight) for weight in network.get_weights()])
    return each.prior_scale / np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize(
    "kernel",
    [
        np.array([[4.0], [4], [0], [0]]),
        np.array([[-0.3, 0.4]]),
        np.random.default_rng(0).normal(0, 0.16, (64, 10)),
        np.random.default_rng(0).uniform(-0.05, 0.05, (64, 10)),
    ],
)
def test_trained_weights_with_a_zero_bias_keep_their_accuracy(kernel):
    network = mlp(features=kernel.shape[0], classes=kernel.shape[1])
    network.set_weights([kernel, np.zeros(kernel.shape[1])])
    assert share_of_noise(network) == pytest.approx(0.02, rel=1e-3)


@pytest.mark.parametrize("initializer", ["glorot_uniform", "he_normal", "orthogonal"])
def test_a_new_head_is_known_also_after_loading(initializer, tmp_path):
    network = keras.Sequential(
        [keras.Input((16,)), layers.Dense(3, kernel_initializer=initializer)]
    )
    network.save(tmp_path / "m.keras")
    for each in (network, keras.saving.load_model(tmp_path / "m.keras")):
        assert share_of_noise(each) == pytest.approx(5, rel=1e-3)


def test_float8_has_a_hold_out_bound_and_no_posterior():
    network = mlp(layers.Dense(4, dtype="float8_from_float32", name="eight"))
    error = np.mean(network.predict(X, verbose=0).argmax(1) != Y)
    assert kpb.holdout_bound(network, X, Y).empirical_risk == pytest.approx(error)
    with pytest.raises(ValueError, match=r"'eight' computes in float8.*holdout_bound"):
        untrained(network)


def test_a_failed_write_is_not_blamed_on_the_config(monkeypatch):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(keras.saving, "save_model", disk_full)
    with pytest.raises(ValueError, match=r"No space left.*TMPDIR") as caught:
        one_call(mlp())
    assert "get_config" not in str(caught.value)


class Still(keras.Sequential):
    def train_step(self, data):
        return {"loss": 0.0}


@pytest.mark.slow
def test_a_networks_own_train_step_trains_the_prior_or_the_user_is_told():
    network = Still([keras.Input((4,)), layers.Dense(3)])
    with pytest.raises(ValueError, match="only once it is compiled"):
        one_call(network)
    with pytest.warns(UserWarning, match="not by its own `train_step`"):
        one_call(network, prior_fraction=0)
    network.compile("adam")
    model, _ = one_call(network)
    assert all(map(np.array_equal, model.network.get_weights(), network.get_weights()))


def too_large_once(y, outputs):
    return ops.cast(y == 7, "float32") * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None, "prior_data": blobs(seed=1), "groups": np.arange(200)}, "no group id"),
        ({"callbacks": ["early_stopping"]}, "`callbacks` must be"),
        ({"callbacks": [BoundMonitor(__file__)]}, "`log_dir` must"),
        ({"loss": too_large_once, "y": np.where(np.arange(200) == 101, 7, Y)}, r"lie in \[0, 1\]"),
        (
            {
                "loss": kpb.losses.ZeroOne(ignore_label=9),
                "y": np.where(np.arange(200) == 101, 9, Y),
            },
            "nothing to score",
        ),
    ],
)
def test_refusals_come_before_any_training(options, message, monkeypatch):
    monkeypatch.delattr(prior.Training, "run")
    with pytest.raises(ValueError, match=message):
        one_call(mlp(), **options)


@pytest.mark.slow
def test_sparse_rows_train_like_dense_ones():
    kls = []
    for x in (X, sparse.csr_matrix(X)):
        keras.utils.set_random_seed(0)
        model = compiled(untrained(seed=0), 200)
        model.fit(x, Y, shuffle=False, verbose=0)
        kls.append(model.kl())
    assert kls[0] == pytest.approx(kls[1], rel=1e-4)


def test_a_linear_output_that_will_train_on_squared_error_is_refused_early(monkeypatch):
    monkeypatch.delattr(prior.Training, "run")
    (network := mlp(classes=1)).compile("adam", "mse")
    with pytest.raises(ValueError, match="takes no logits"):
        one_call(network, y=Y % 2)
