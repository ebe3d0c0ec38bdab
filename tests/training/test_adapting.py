"""`fit_and_certify` adapts scalers and vocabularies, on its training part alone."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from support import mlp, tensorflow_only
from support_numpy import blobs

import keras_pacbayes as kpb

pytestmark = pytest.mark.slow

Y = np.arange(120) % 2
TEXTS = np.array([f"{('bad', 'good')[label]} w{row}" for row, label in enumerate(Y)])


def fitted(network, x, y, source="untrained", **options):
    options = {
        "epochs": 100,
        "verbose": False,
        "prior_fraction": 0.5,
        "predictor": "mean",
        **options,
    }
    return kpb.fit_and_certify(network, x, y, source, **options)


@pytest.mark.backend
@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_scaler_is_adapted_to_what_reaches_it_from_the_training_part(as_dataset):
    (x, y), head = blobs(200), layers.Dense(3)
    network = keras.Sequential(
        [keras.Input((4,)), layers.Rescaling(1000.0, 5.0), layers.Normalization(), head]
    )
    rows = (tf.data.Dataset.from_tensor_slices((x, y)).batch(30), None) if as_dataset else (x, y)
    model, certificate = fitted(network, *rows, layers=head, epochs=2)
    training = 1000 * kpb.split(x, y)[0][0] + 5
    mean, variance = model.network.layers[1].get_weights()[:2]
    assert (mean, variance) == (
        pytest.approx(training.mean(0), 1e-4),
        pytest.approx(training.var(0), 1e-3),
    )
    assert not network.layers[1].get_weights()[0].any()
    assert certificate.n == 100


def test_a_scaler_that_trained_layers_rely_on_is_left_idle():
    network = mlp(layers.Normalization())
    network.layers[1].bias.assign(np.ones(3))
    with pytest.warns(UserWarning, match="leaves the inputs unscaled"):
        model, _ = fitted(network, *blobs(), "pretrained", epochs=1)
    assert not model.network.layers[0].get_weights()[0].any()


@tensorflow_only
@pytest.mark.parametrize(
    "make",
    [
        lambda: [
            keras.Input((), dtype="string"),
            layers.TextVectorization(99, output_sequence_length=2),
            layers.Embedding(99, 4),
            layers.Flatten(),
        ],
        lambda: [layers.TextVectorization(output_mode="count")],
        lambda: [layers.TextVectorization(output_mode="tf_idf"), layers.Normalization(None)],
    ],
)
def test_a_vocabulary_holds_no_word_of_the_certified_rows(make, tmp_path):
    network = keras.Sequential([*make(), layers.Dense(2)])
    model, certificate = fitted(network, TEXTS, Y, duplicates="natural")  # As tokens they repeat.
    words = {word for text in kpb.split(TEXTS, Y)[0][0] for word in text.split()}
    assert set(model.network.layers[0].get_vocabulary(False)) == words
    assert not network.layers[0].get_vocabulary(False)
    assert certificate.bound < 0.2
    kpb.export(model, certificate).save(tmp_path / "m.keras")
    assert kpb.verify(certificate, keras.saving.load_model(tmp_path / "m.keras"), TEXTS, Y)


def table():
    size = np.random.default_rng(0).normal(500, 100, 120)
    return pd.DataFrame({"colour": np.array(["red", "blue"])[Y], "size": size, "row": range(120)})


@tensorflow_only
def test_lookups_and_bins_beside_a_vocabulary_that_was_given():
    inputs = {"colour": keras.Input((1,), dtype="string"), "size": keras.Input((1,))}
    given = layers.StringLookup(vocabulary=["red"], output_mode="one_hot")(inputs["colour"])
    ids = layers.StringLookup(name="colours")(inputs["colour"])
    bins = layers.Discretization(num_bins=4)(inputs["size"])
    features = [layers.Flatten()(layers.Embedding(5, 2)(each)) for each in (ids, bins)]
    network = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()([given, *features])))
    model, certificate = fitted(network, table(), Y)
    assert set(model.network.get_layer("colours").get_vocabulary(False)) == {"red", "blue"}
    assert certificate.bound < 0.1


@tensorflow_only
def test_a_feature_space():
    space = keras.utils.FeatureSpace({"colour": "string_categorical", "size": "float_normalized"})
    network = keras.Sequential([space, layers.Dense(2, "softmax")])
    network.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    model, certificate = fitted(network, table(), Y)
    scaler = model.network.layers[0].preprocessors["size"]
    training = kpb.split(table(), Y)[0][0]
    assert np.ravel(scaler.mean) == pytest.approx(training["size"].mean(), 1e-5)
    assert certificate.bound < 0.1
    assert kpb.verify(certificate, kpb.export(model, certificate), table(), Y)


def test_blanks_that_reach_a_scaler_are_named():
    x, y = blobs()
    x[::2, 0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity reaches 'scaler'"):
        fitted(mlp(layers.Normalization(name="scaler")), x, y)
