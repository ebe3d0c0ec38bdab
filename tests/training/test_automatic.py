"""`fit_and_certify`, and what a certificate says about its own looseness."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from support import certify, linear, mlp, set_posterior_mean
from support_numpy import blobs, inverse_kl, noisy_signs

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor
from keras_pacbayes.data import census
from keras_pacbayes.training import prior


def fitted(network, *data, source="untrained", **options):
    options = {"prior_source": source, "epochs": 25, "verbose": False, **options}
    return kpb.fit_and_certify(network, *data, **options)


def gibbs_error(model, x, y):
    return np.mean(kpb.sample_predictions(model, x, 30, seed=0, batch_size=5000).argmax(-1) != y)


@pytest.mark.slow
@pytest.mark.backend
def test_the_default_learns_a_prior_and_comes_near_the_hold_out_bound(tmp_path):
    network, (x, y) = mlp(layers.Dense(16, "relu"), layers.BatchNormalization()), blobs(1000)
    before = network.get_weights()
    model, certificate = fitted(network, x, y, callbacks=[BoundMonitor(tmp_path)])
    assert all(map(np.array_equal, before, network.get_weights()))
    assert (certificate.n, certificate.prior) == (335, "learnt on 665 rows")
    assert certificate.terms["log_priors"] == 0
    assert any(tmp_path.rglob("events*"))
    rows = kpb.split(x, y, certificate.terms["prior_fraction"], seed=0)[1]
    assert gibbs_error(model, *blobs(5000, seed=1)) < certificate.bound < 0.1
    assert certificate.bound < kpb.holdout_bound(model, *rows).bound + 0.004
    assert kpb.verify(certificate, model, *rows)
    assert kpb.verify(certificate, model, x, y)
    assert not kpb.verify(certificate, model, x[1:], y[1:])
    with pytest.raises(kpb.CertificationError, match="the network trained on"):
        certify(model, x, y)


@pytest.mark.slow
def test_the_bounds_rows_do_not_shape_the_prior():
    x, y = blobs(200)
    in_bound = np.isin(x[:, 0], kpb.split(x, y, 0.6, seed=0)[1][0][:, 0])
    digests = []
    for rows in [(x, y), (np.where(in_bound[:, None], 1.5 * x, x), np.where(in_bound, 0, y))]:
        keras.utils.set_random_seed(0)
        digests.append(fitted(mlp(), *rows, epochs=2)[0].record.facts.digests)
    assert digests[0] == digests[1]


@pytest.mark.slow
def test_random_labels_are_not_certified():
    x = np.random.default_rng(0).normal(size=(300, 40))
    y = np.random.default_rng(1).integers(2, size=300)
    assert fitted(mlp(layers.Dense(64, "relu"), classes=2, features=40), x, y)[1].bound > 0.5


@pytest.mark.slow
@pytest.mark.backend
def test_without_a_split_the_scales_are_learnt_and_paid_for():
    model, certificate = fitted(mlp(layers.Dense(4)), *blobs(600), prior_fraction=0)
    assert (certificate.n, certificate.prior) == (600, "untrained")
    assert certificate.terms["log_priors"] == pytest.approx(2 * np.log(128))
    assert gibbs_error(model, *blobs(5000, seed=1)) < certificate.bound < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "n"), [(1.0, 400), (-0.3, 160)])
def test_a_trained_network_is_split_for_only_if_that_helps(weight, n):
    network = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False)])
    network.set_weights([np.full((1, 1), weight)])
    network.compile(keras.optimizers.SGD(0.5), keras.losses.BinaryCrossentropy(from_logits=True))
    x, _ = noisy_signs(400)  # With its noisy labels, a lucky part could beat the whole.
    _, certificate = fitted(network, x, x[:, 0] > 0, source="pretrained", epochs=3)
    assert certificate.n == n
    assert certificate.bound == pytest.approx(stats.beta.isf(0.05 / 2, 1, n))


@pytest.mark.slow
def test_groups_in_a_table_and_a_draw_to_export():
    (x, y), groups = blobs(400), np.arange(400) // 4
    options = {
        "groups": groups,
        "predictor": "draw",
        "attempts": 2,
        "prior_data": (*blobs(50, seed=2), 1000 + np.arange(50)),
    }
    (network := mlp()).layers[0].bias.assign([0.1, 0.0, 0.0])  # As if trained on `prior_data`.
    model, certificate = fitted(network, pd.DataFrame(x), pd.Series(y), source=None, **options)
    assert (certificate.unit, certificate.delta_spent["holdout"]) == ("group", 0.05 / 2 / 2)
    assert (certificate.n, certificate.prior) == (40, "learnt on 290 rows")
    assert kpb.verify(certificate, kpb.export(model, certificate))


@pytest.mark.parametrize(
    ("make", "dtype", "x"),
    [
        (lambda: layers.TextVectorization(9, output_sequence_length=1), "string", ["a", "b"]),
        (lambda: layers.StringLookup(num_oov_indices=2), "string", ["a", "b"]),
        (layers.IntegerLookup, "int64", [3, 4]),
        (lambda: layers.Discretization(num_bins=3), "float32", [0.5, 1.5]),
    ],
)
def test_a_layer_that_was_never_adapted_is_named_as_such(make, dtype, x):
    head = [layers.Embedding(9, 2), layers.Flatten(), layers.Dense(2)]
    network = keras.Sequential([keras.Input((1,), dtype=dtype), make(), *head])
    x, y = np.array(x * 5)[:, None], np.array([0, 1] * 5)
    for call in (
        lambda: fitted(network, x, y, prior_fraction=0, duplicates="natural"),
        lambda: kpb.make_stochastic(network, prior_source="pretrained"),
        lambda: kpb.holdout_bound(network, x, y),
    ):
        with pytest.raises(kpb.CertificationError, match="is not adapted"):
            call()


def test_without_a_split_an_idle_normalization_is_warned_of(recwarn):
    def warns(scaler, **declared):
        recwarn.clear()
        with pytest.raises(ValueError, match="matches no layer"):  # Stops it before it trains.
            fitted(mlp(scaler), x[20:], y[20:], prior_fraction=0, layers="none", **declared)
        return any("leaves the inputs unscaled" in str(each.message) for each in recwarn)

    x, y = blobs(60)
    (adapted := layers.Normalization()).adapt(x[:20])
    assert warns(layers.Normalization())
    assert not warns(adapted, source=None, prior_data=(x[:20], y[:20]))
    assert not warns(layers.Normalization(mean=0.0, variance=1.0))


@pytest.mark.slow
def test_text_with_a_vocabulary_from_other_rows():
    y = np.arange(240) % 2
    x = np.array([f"{('bad', 'good')[label]} w{row}" for row, label in enumerate(y)])
    (words := layers.TextVectorization(output_mode="count")).adapt(x[:20])
    network = keras.Sequential([keras.Input((), dtype="string"), words, layers.Dense(2)])
    options = {"source": None, "prior_data": (x[:20], y[:20]), "epochs": 60, "prior_fraction": 0.5}
    # Unknown words leave only two distinct rows of tokens.
    assert fitted(network, x[20:], y[20:], duplicates="natural", **options)[1].bound < 0.2


@pytest.mark.slow
def test_a_frozen_network_trains_the_layers_that_are_named():
    network = mlp(layers.Dense(8))
    network.trainable = False
    assert fitted(network, *blobs(400), layers="head", epochs=40)[1].bound < 0.3


@pytest.mark.slow
def test_several_outputs_with_the_networks_own_loss_weights():
    rows, (x, y) = keras.Input((4,)), blobs()
    network = keras.Model(
        rows, {name: layers.Dense(3, "softmax", name=name)(rows) for name in "pq"}
    )
    network.compile("sgd", dict.fromkeys("pq", "categorical_crossentropy"))
    with pytest.raises(ValueError, match="its loss cannot score"):
        fitted(network, x, {"p": y, "q": y})
    losses = dict.fromkeys("pq", "sparse_categorical_crossentropy")
    network.compile("sgd", losses, loss_weights={"p": 1.0, "q": 0.0})
    model, _ = fitted(network, x, {"p": y, "q": y}, epochs=1)
    assert sorted(each.layer_path for each in model.distributions) == ["p", "q"]
    kernels = [[n.get_layer(name).kernel for n in (network, model.network)] for name in "pq"]
    assert [np.array_equal(*pair) for pair in kernels] == [False, True]


@pytest.mark.slow
def test_a_dataset_and_a_regression_loss():
    x = np.random.default_rng(0).uniform(-1, 1, (600, 4)).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(50)
    _, certificate = fitted(mlp(classes=1), dataset, loss=kpb.losses.SquaredError(-1, 1), epochs=60)
    assert certificate.n == 213
    assert certificate.bound < np.var(x[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None}, "Say what the network has seen"),
        ({"source": None, "prior_data": blobs()}, "the prior saw"),
        ({"loss": kpb.losses.Unbounded("squared_error")}, "Unbounded|unbounded"),
        ({"loss": "mse"}, "`loss` must be"),
        ({"predictor": "prior"}, "`predictor` must be"),
        ({"predictor": "mean", "prior_fraction": 0}, "need a split"),
        ({"predictor": "vote", "loss": "brier"}, "vote"),
        ({"prior_fraction": 0.99}, "leaves fewer than 8"),
        ({"layers": "missing"}, "matches no layer"),
        ({"delta": 5}, "`delta` must be"),
        ({"epochs": 0}, "`epochs` must be"),
    ],
)
def test_bad_input_is_refused_before_any_training(options, message, monkeypatch):
    monkeypatch.delattr(prior.Training, "run")
    with pytest.raises(ValueError, match=message):
        fitted(mlp(), *blobs(), **options)


@pytest.mark.parametrize(
    ("rows", "shift", "options", "blamed"),
    [
        (50, 0, {"passes": 200}, "The number of rows"),
        (2000, 30, {}, "The KL"),
        (2000, 0, {"predictor": "vote"}, "The choice of predictor"),
    ],
)
def test_a_loose_certificate_names_the_term_to_blame(rows, shift, options, blamed):
    model = linear([5.0], 1.0)
    set_posterior_mean(model.distributions[0], 5.0 + shift)
    certificate = certify(model, *noisy_signs(rows), **options)
    parts = certificate.breakdown()
    assert sum(parts.values()) == pytest.approx(certificate.bound)
    assert parts["measured"] == certificate.empirical_risk
    assert blamed in str(certificate).partition("To tighten it")[2].splitlines()[0]
    if shift:
        sampled = certificate.terms["risk_bound"]
        at_zero = inverse_kl(sampled, np.log(2 * np.sqrt(rows) / 0.04) / rows)
        assert parts["kl"] == pytest.approx(certificate.bound - at_zero, rel=0.01)


def test_few_draws_are_blamed_on_the_monte_carlo_step():
    model = linear([5.0], 1.0, distribution="laplace")  # Its draws are shared by groups of rows.
    x = np.linspace(-1, 1, 200_000)[:, None]
    certificate = certify(model, x, x[:, 0] > 0, passes=1)
    assert "Monte Carlo" in str(certificate).partition("To tighten it")[2].splitlines()[0]


def test_a_tight_certificate_blames_nothing_and_the_planner_foresees_it():
    n = kpb.rows_needed(0.33, expected_loss=0.3, method="mixture")
    x = stats.norm.ppf((np.arange(n) + 0.5) / n)[:, None]
    y = (x[:, 0] > 0) != (np.arange(n) % 10 < 3)
    certificate = certify(linear([9.0], 1.0), x, y, method="mixture", passes=100)
    assert 0.32 < certificate.bound < 0.33
    assert "To tighten it" not in str(certificate)


def test_the_rows_are_fingerprinted_once(monkeypatch):
    scanned, scan = [], census._scan

    def counting(*arguments):
        found = scan(*arguments)
        scanned.append(found.rows)
        return found

    monkeypatch.setattr(census, "_scan", counting)
    x, y = blobs(100)
    kpb.fit_and_certify(mlp(), x, y, "untrained", epochs=1, verbose=False)
    assert scanned == [100]
