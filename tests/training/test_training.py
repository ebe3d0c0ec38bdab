import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits
from support import certify, compiled, linear, mlp, move_posterior, tensorflow_only, untrained
from support_numpy import blobs, inverse_kl, run_python

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor


def squared_error(y, logits):
    return ops.square(ops.sigmoid(logits[:, 0]) - ops.cast(y, "float32"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "activation", "labels", "options"),
    [
        (3, None, "numbers", {}),
        (3, "softmax", "one-hot", {"objective": "kl"}),
        (3, None, "column", {"objective": "quadratic"}),
        (1, "sigmoid", "numbers", {"objective": "mcallester"}),
        (1, None, "column", {"objective": "catoni"}),
        (1, None, "numbers", {"objective": "algorithm1", "loss": squared_error}),
    ],
)
def test_learns_from_a_random_prior(classes, activation, labels, options):
    x, y = blobs(1000, classes=max(classes, 2))
    y = {"numbers": y, "column": y[:, None], "one-hot": np.eye(3)[y]}[labels]
    model = compiled(
        untrained(mlp(layers.Dense(8, "relu"), classes=classes, activation=activation)),
        1000,
        **options,
    )
    prior = [each.prior.mean().numpy() for each in model.distributions]
    before = [variable.numpy() for variable in model.trainable_variables]
    model.fit(x, y, batch_size=50, epochs=8, verbose=0)
    certificate = certify(model, x, y)
    assert certificate.empirical_risk < 0.15
    assert certificate.bound < 0.35 or options.get("objective") == "algorithm1"
    for variable, old in zip(model.trainable_variables, before, strict=True):
        assert np.all(variable.numpy() != old), variable.path
    assert all(map(np.array_equal, prior, (each.prior.mean() for each in model.distributions)))


@pytest.mark.backend
@pytest.mark.slow
def test_keras_features(tmp_path):
    (x, y), validation = blobs(300), blobs(100, seed=1)
    model = compiled(untrained(prior_scale=0.1), 3000, rate=0.02, metrics=["accuracy"])
    assert isinstance(model.loss, keras.losses.Loss)
    path = tmp_path / "best.keras"
    stop = keras.callbacks.EarlyStopping(
        "certificate_estimate", mode="min", patience=1, restore_best_weights=True
    )
    checkpoint = keras.callbacks.ModelCheckpoint(
        path, "certificate_estimate", mode="min", save_best_only=True
    )
    callbacks = [stop, checkpoint, BoundMonitor(None)]
    history = model.fit(x, y, 50, 200, 0, callbacks, validation_data=validation).history
    assert len(history["loss"]) < 200
    assert history["val_accuracy"][-1] > 0.8
    assert history["val_loss"][-1] < history["val_loss"][0]
    assert model.kl() == pytest.approx(history["kl"][stop.best_epoch])
    assert keras.saving.load_model(path).digest() == model.digest()

    first, second = (model.evaluate(*validation, batch_size=50, verbose=0) for _ in range(2))
    assert first[0] != second[0]
    np.testing.assert_array_equal(*(model.predict(x, 300, verbose=0) for _ in range(2)))


# The Phi form is concave in the risk, so the mean over very small batches lies a little lower.
@pytest.mark.parametrize(("objective", "smallest"), [("localized", 2), ("localized-phi", 16)])
def test_the_objective_means_the_same_at_any_batch_size(objective, smallest):
    x, y = blobs(101)
    model = move_posterior(untrained(prior_scale=1e-5), size=1.0)
    compiled(model, 101, objective=objective, loss="zero_one")
    values = [model.evaluate(x, y, batch_size=size, verbose=0) for size in (101, 33, smallest)]
    assert values == pytest.approx([values[0]] * 3, rel=0.01)


@pytest.mark.backend
@pytest.mark.slow
def test_sample_weights_reweight_the_risk_and_not_the_kl():
    x, y = blobs(40)
    model = compiled(move_posterior(untrained(prior_scale=1e-6)), 40, objective="mcallester")

    def value(rows, weights=None):
        return model.evaluate(x[rows], y[rows], 40, 0, sample_weight=weights)

    everything, first_half = slice(None), np.arange(40) < 20
    assert value(everything, np.full(40, 7.0)) == pytest.approx(value(everything), rel=1e-4)
    assert value(everything, first_half * 1.0) == pytest.approx(value(first_half), rel=1e-4)
    assert value(everything) != pytest.approx(value(first_half), rel=1e-3)


@pytest.mark.backend
@pytest.mark.slow
def test_draws_differ_under_jit_compile_with_the_right_variance():
    class Outputs(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.square(y_pred))

    model = compiled(
        linear([0.0], 0.5), 100, rate=0.0, metrics=[Outputs(name="square")], jit_compile=True
    )
    history = model.fit(np.ones((800, 1)), np.zeros(800), batch_size=4, epochs=3, verbose=0).history
    assert len(set(history["square"])) == 3
    assert np.mean(history["square"]) == pytest.approx(0.25, rel=0.1)


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    x, y = blobs(400)
    model = compiled(untrained(mlp(layers.Dense(8, "relu"))), 400)
    model.fit(x, y, batch_size=40, epochs=12, verbose=0)
    assert certify(model, x, y).empirical_risk < 0.2


@pytest.mark.backend
def test_tiny_scales_and_huge_logits_stay_finite():
    x, y = blobs(40)
    model = compiled(untrained(prior_scale=1e-12), 40)
    assert np.isfinite(
        model.fit(x * 1e6, y, batch_size=40, epochs=3, verbose=0).history["loss"]
    ).all()
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    certificate = certify(model, x * 1e6, y)
    # So little noise changes no prediction.
    error = np.mean(model.predict(x * 1e6, verbose=0).argmax(axis=1) != y)
    assert certificate.empirical_risk == pytest.approx(error)
    budget = (model.kl() + np.log(2 * np.sqrt(40) / 0.04)) / 40
    assert certificate.bound == pytest.approx(inverse_kl(certificate.terms["risk_bound"], budget))


@pytest.mark.backend
def test_dropout_has_new_masks_in_training_and_is_off_in_predictions():
    model = untrained(
        mlp(layers.Dropout(0.5), layers.BatchNormalization(), features=30), prior_scale=1e-6
    )
    x = np.ones((8, 30), "float32")
    trained_on = np.concatenate([model(x, training=True) for _ in range(2)])
    assert len(np.unique(trained_on.round(3), axis=0)) == 16
    np.testing.assert_allclose(kpb.sample_predictions(model, x, 2)[0], model.network(x), atol=1e-3)


@pytest.mark.backend
def test_datasets_of_unknown_batch_size():
    x, y = blobs(100)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(100).batch(33)
    model = compiled(untrained(), 100)
    history = model.fit(dataset, epochs=10, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]


_REPLICAS = """
import json, numpy as np, tensorflow as tf
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, keras_pacbayes as kpb
from support import move_posterior, untrained
from support_numpy import blobs

def step(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = move_posterior(untrained(prior_scale=1e-4), size=1.0)
        model.compile(keras.optimizers.SGD(1e-3), kpb.PacBayesLoss(model, 64))
    before = model.distributions[0].trainable_variables[0].numpy()
    model.fit(*blobs(64), batch_size=64, shuffle=False, verbose=0)
    keys = strategy.experimental_local_results(strategy.run(lambda: model.noise.next_keys(1)))
    after = model.distributions[0].trainable_variables[0].numpy()
    return (after - before).ravel().tolist(), len({str(key.numpy()) for key in keys})

single = step(tf.distribute.get_strategy())
print(json.dumps([single, step(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))]))
"""


@pytest.mark.backend
@pytest.mark.slow
@tensorflow_only
def test_two_replicas_take_the_same_step_as_one_with_their_own_noise():
    (one, _), (two, distinct_keys) = json.loads(run_python(_REPLICAS).stdout)
    np.testing.assert_allclose(two, one, rtol=0.01)
    assert np.abs(one).min() > 0
    assert distinct_keys == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 3}, "`n` must be"),
        ({"n": 100.5}, "`n` must be"),
        ({"objective": "evidence"}, "`objective` must be one of"),
        ({"shards": 0}, "`shards` must be"),
        ({"delta": 1}, "`delta` must be"),
        ({"loss": "mse"}, "Keras's own losses are unbounded"),
        ({"model": None}, "no stochastic layer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        kpb.PacBayesLoss(**{"model": untrained(), "n": 100, **options})


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda x, y: (x, y + 1), {}, "label 3"),
        (lambda x, y: (x, y[:-1]), {}, "numbers of rows differ"),
        (lambda x, y: (x[:0], y[:0]), {}, "`x` is empty"),
        (lambda x, y: (x, None), {}, "`y` is missing"),
        (lambda x, y: (np.where(x > 4.5, np.nan, x), y), {}, "`x` holds NaN"),
        (lambda x, y: (x, y), {"loss": lambda y, out: out[:, 0] * 100}, r"must lie in \[0, 1\]"),
    ],
)
def test_bad_data_is_refused_before_training(spoil, options, message):
    model = compiled(untrained(), 200, **options)
    with pytest.raises(ValueError, match=message):
        model.fit(*spoil(*blobs()), verbose=0)
    assert model.kl() == 0


def test_a_loss_belongs_to_one_model():
    with pytest.raises(ValueError, match="made for another model"):
        untrained().compile("adam", kpb.PacBayesLoss(untrained(), 100))


@pytest.mark.slow
def test_a_lone_new_head_learns_from_few_rows_with_the_defaults():
    x, y = load_digits(return_X_y=True)
    model = compiled(untrained(mlp(classes=10, features=64)), len(y), rate=0.02)
    model.fit(x / 16, y, batch_size=200, epochs=40, verbose=0)
    assert certify(model, x / 16, y, passes=200).bound < 0.6


def test_mistakes_in_fit_name_their_remedy():
    (x, y), model = blobs(), compiled(untrained(), 200)
    with pytest.raises(ValueError, match=r"Add `\.batch"):
        model.fit(tf.data.Dataset.from_tensor_slices((x, y)))
    with pytest.raises(ValueError, match="For regression"):
        model.fit(x, x[:, 0])
    with pytest.raises(ValueError, match="`loss_weights` has no effect"):
        model.compile("adam", model.loss, loss_weights=[2.0])
    with pytest.raises(ValueError, match="batches already"):
        certify(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(32).batch(8))
