"""A vocabulary or scaler that was adapted on unknown rows needs a declaration."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import certify, mlp, tensorflow_only
from support_numpy import blobs

import keras_pacbayes as kpb

X, Y = blobs(120)
OTHERS = blobs(40, seed=1)
DECLARED = "'scaler' was adapted on none of these rows (declared, not checked)"


def adapted(layer, rows):
    layer.adapt(rows)
    return layer


def on_text(lookup):
    return keras.Sequential([keras.Input((), dtype="string"), lookup, layers.Dense(2, name="head")])


def scaled():
    return mlp(adapted(layers.Normalization(name="scaler"), OTHERS[0]))


def with_feature_space():
    space = keras.utils.FeatureSpace({"size": "float_normalized"})
    space.adapt(tf.data.Dataset.from_tensor_slices({"size": X[:, 0]}))
    network = keras.Sequential([space, layers.Dense(2, name="head")])
    network({"size": tf.constant(X[:, 0])})
    return network


@tensorflow_only
@pytest.mark.parametrize(
    "make",
    [
        scaled,
        lambda: mlp(adapted(layers.Discretization(num_bins=3), X)),
        lambda: mlp(adapted(layers.IntegerLookup(output_mode="count"), [1, 2])),
        lambda: on_text(adapted(layers.StringLookup(output_mode="one_hot"), ["a", "b"])),
        lambda: on_text(adapted(layers.TextVectorization(output_mode="count"), ["a b", "b c"])),
        with_feature_space,
    ],
)
def test_every_door_refuses_it_also_after_loading(make, tmp_path):
    (network := make()).save(tmp_path / "m.keras")
    for each in (network, keras.saving.load_model(tmp_path / "m.keras")):
        for source in ("pretrained", "untrained"):
            for door, options in (
                (kpb.make_stochastic, {}),
                (kpb.add_lora, {"layers": "head"}),
                (kpb.fit_and_certify, {"x": X, "y": Y}),
            ):
                pays = door is kpb.make_stochastic and source == "untrained"
                if pays and make in (scaled, with_feature_space):
                    assert door(each, prior_source=source).record.facts.scaler_price > 0
                    continue
                with pytest.raises(kpb.CertificationError, match=r"prior_data=.*held_out=True"):
                    door(each, prior_source=source, **options)


@tensorflow_only
def test_what_a_constructor_was_given_is_ordinary(tmp_path):
    for network in (
        on_text(layers.TextVectorization(output_mode="count", vocabulary=["a"])),
        mlp(layers.Normalization(mean=3.0, variance=2.0), layers.Discretization([0.0])),
        mlp(layers.Normalization()),
    ):
        network.save(tmp_path / "m.keras")
        loaded = keras.saving.load_model(tmp_path / "m.keras")
        model = kpb.make_stochastic(loaded, prior_source="pretrained")
        assert not model.record.facts.adapted_elsewhere


def test_the_declaration_follows_the_model_into_its_statements(tmp_path):
    options = {"prior_source": "pretrained", "held_out": True}
    kpb.make_stochastic(scaled(), **options).save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    with_lora = kpb.add_lora(scaled(), layers="head", **options)
    for model in (loaded, kpb.next_stage(loaded), kpb.add_lora(with_lora, prior_data=OTHERS)):
        assert DECLARED in certify(model, X, Y, predictor="draw").provisos
    with_rows = kpb.make_stochastic(scaled(), prior_data=OTHERS)
    assert DECLARED not in certify(with_rows, X, Y, predictor="draw").provisos


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"prior_fraction": 0}, {"unlabelled": blobs(100, seed=2)[0]}]
)
def test_one_call_states_it_on_every_route(options):
    _, certificate = kpb.fit_and_certify(
        scaled(), X, Y, "untrained", held_out=True, epochs=1, verbose=False, **options
    )
    assert DECLARED in certificate.provisos


@pytest.mark.slow
def test_a_scaler_that_the_call_adapts_needs_no_declaration():
    network = mlp(layers.Normalization(name="scaler"))
    model, certificate = kpb.fit_and_certify(network, X, Y, "pretrained", epochs=1, verbose=False)
    assert np.any(model.network.get_layer("scaler").get_weights()[0])
    assert DECLARED not in certificate.provisos


def shared_by_two_columns(lookup):
    inputs = {name: keras.Input((), dtype="string") for name in ("first", "second")}
    counts = layers.Add()([lookup(column) for column in inputs.values()])
    return keras.Model(inputs, layers.Dense(2)(counts))


@tensorflow_only
@pytest.mark.parametrize("mode", ["count", "tf_idf"])
def test_prior_data_must_account_for_a_vocabulary(mode):
    texts, y = np.array([f"Common w{row}" for row in range(2000)]), np.arange(2000) % 2
    words = adapted(layers.TextVectorization(3000, output_mode=mode), texts)
    network = on_text(words)
    with pytest.raises(kpb.CertificationError, match="has 'w1999', which no row of `prior_data`"):
        kpb.make_stochastic(network, prior_data=(texts[:-1], y[:-1]))
    kpb.make_stochastic(network, prior_data=(texts[:9], y[:9]), held_out=True)
    kpb.make_stochastic(network, prior_data=[(texts[:1500], y[:1500]), (texts[1500:], y[1500:])])
    columns = {"first": texts[:1000], "second": texts[1000:]}
    kpb.make_stochastic(shared_by_two_columns(words), prior_data=(columns, y[:1000]))


@tensorflow_only
def test_that_holds_for_lookups_and_for_words_beyond_the_sequence_length():
    ids = adapted(layers.IntegerLookup(output_mode="count"), [1, 2, 7])
    with pytest.raises(kpb.CertificationError, match="has '7'"):
        kpb.make_stochastic(mlp(ids), prior_data=(np.array([[1, 2, 2, 1], [2, 2, 2, 2]]), [0, 1]))
    texts = np.array(["a b c", "d e f"])
    words = adapted(layers.TextVectorization(output_sequence_length=1), texts)
    network = on_text(keras.Sequential([words, layers.Embedding(9, 2), layers.Flatten()]))
    kpb.make_stochastic(network, prior_data=(texts, [0, 1]))
    with pytest.raises(kpb.CertificationError, match="no row of `prior_data`"):
        kpb.make_stochastic(network, prior_data=(texts[:1], [0]))
