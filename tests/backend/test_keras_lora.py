"""Keras's own `enable_lora`, with an alpha that is not the rank."""

import keras
import numpy as np
import pytest
from keras import layers
from support import certify, mlp, move_posterior
from support_numpy import blobs

import keras_pacbayes as kpb

X, Y = blobs(200)
TOKENS = (np.arange(200)[:, None] // [1, 4, 16, 64] % 4).astype("float32")


class Wide(layers.Dense):
    pass


def in_attention():
    inputs = keras.Input((4,))
    steps = layers.Reshape((2, 2))(inputs)
    attended = (attention := layers.MultiHeadAttention(2, 2))(steps, steps)
    network = keras.Model(inputs, layers.Dense(3)(layers.Flatten()(attended)))
    return network, [attention.query_dense, attention.value_dense], X


def in_a_stack(layer, *before, x=X):
    return mlp(*before, layer, layers.Flatten()), [layer], x


KINDS = {
    "dense": lambda: in_a_stack(layers.Dense(8, "relu")),
    "subclass": lambda: in_a_stack(Wide(8)),
    "convolution": lambda: in_a_stack(layers.Conv1D(3, 2), layers.Reshape((4, 1))),
    "embedding": lambda: in_a_stack(layers.Embedding(9, 3), x=TOKENS),
    "attention": in_attention,
}


def with_lora(kind):
    network, adapted, x = KINDS[kind]()
    for layer in adapted:
        layer.enable_lora(2, lora_alpha=16)
        second = layer.weights[-1]
        second.assign(np.random.default_rng(0).normal(0, 0.3, second.shape))
    return network, x


def reloaded(model, path):
    model.save(path)
    return keras.saving.load_model(path, {"Wide": Wide})


@pytest.mark.backend
@pytest.mark.parametrize("kind", ["dense", "attention"])
def test_a_plain_model_verifies_before_and_after_saving(kind, tmp_path):
    network, x = with_lora(kind)
    certificate = kpb.holdout_bound(network, x, Y)
    kpb.SelectiveClassifier(network).save(tmp_path / "rule.json")
    for each in (network, reloaded(network, tmp_path / "m.keras")):
        assert kpb.verify(certificate, each, x, Y)
        assert kpb.SelectiveClassifier.load(tmp_path / "rule.json", each).threshold == 1
    assert not kpb.verify(certificate, with_lora(kind)[0])


@pytest.mark.backend
@pytest.mark.filterwarnings("error:Keras cannot rebuild")
@pytest.mark.parametrize("kind", KINDS)
def test_a_stochastic_model_saves_whole_and_exports(kind, tmp_path):
    network, x = with_lora(kind)
    y = np.asarray(network(x)).argmax(1)
    model = kpb.make_stochastic(network, prior_source="pretrained")
    assert np.allclose(reloaded(model, tmp_path / "prior.keras")(x), network(x), atol=1e-5)
    certificate = certify(move_posterior(model), x, y, predictor="draw")
    loaded = reloaded(model, tmp_path / "m.keras")
    assert kpb.verify(certificate, loaded, x, y)
    shipped = reloaded(kpb.export(loaded, certificate), tmp_path / "plain.keras")
    assert np.mean(np.asarray(shipped(x)).argmax(1) != y) == pytest.approx(
        certificate.empirical_risk
    )
    assert kpb.verify(certificate, shipped, x, y)


@pytest.mark.slow
def test_the_factors_learn_in_a_copy_that_is_adapted():
    network = mlp(layers.Normalization(), layers.Dense(8, name="body"))
    network.get_layer("body").enable_lora(2, lora_alpha=16)
    model, _ = kpb.fit_and_certify(network, X, Y, "untrained", epochs=2, verbose=False)
    body = model.network.get_layer("body")
    assert body.lora_kernel_b.numpy().any()
    assert body.lora_alpha == 16
