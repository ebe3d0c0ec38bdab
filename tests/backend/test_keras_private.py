"""Pins the private behaviour of Keras and tf.data that `keras_private` relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo
from keras import layers
from support import mlp

from keras_pacbayes.backend import keras_private, pipelines
from keras_pacbayes.backend.keras_private import built_layer

pytestmark = pytest.mark.backend


def test_structure():
    sequential, subclassed = mlp(layers.BatchNormalization()), zoo.subclassed()
    norm = sequential.layers[0]
    norm.trainable = False
    assert keras_private.sublayers(sequential) == sequential.layers
    assert keras_private.sublayers(subclassed) == [subclassed.cell, subclassed.head]
    assert [w.name for w in keras_private.own_parameters(norm)] == ["gamma", "beta"]
    assert len(keras_private.own_weights(norm)) == 4
    assert keras_private.own_weights(sequential) == []
    assert keras_private.is_plain_graph(sequential)
    assert keras_private.is_plain_graph(zoo.build("Dense")[0])
    assert not keras_private.is_plain_graph(subclassed)
    assert keras_private.is_stock(norm)
    assert not keras_private.is_stock(subclassed)
    assert keras_private.graph_inputs(sequential).shape == (None, 4)
    assert keras_private.graph_inputs(subclassed) is None
    assert keras_private.input_shapes(subclassed) == (1, 4)


def test_a_removed_weight_is_no_longer_listed():
    (head,) = mlp().layers
    keras_private.remove_weight(head, head.bias)
    assert [weight.name for weight in head.weights] == ["kernel"]


def test_masks():
    embedded = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    np.testing.assert_array_equal(keras_private.get_mask(embedded), [[True, False]])
    keras_private.set_mask(embedded, keras.ops.array([[False, True]]))
    np.testing.assert_array_equal(keras_private.get_mask(embedded), [[False, True]])


def test_interception_ends_with_its_block_even_on_an_error():
    layer, x = layers.ReLU(), np.ones((1, 1), "float32")
    with keras_private.intercept([(layer, lambda call, inputs: call(inputs) + 1)]):
        assert float(layer(x)[0, 0]) == 2
    with pytest.raises(ZeroDivisionError), keras_private.intercept([(layer, lambda *_: 1 / 0)]):
        layer(x)
    assert float(layer(x)[0, 0]) == 1


def test_substitution_sees_reads_and_holds_back_writes():
    variable, reads, writes = keras.Variable(1.0), [], []
    with keras_private.Substitution([(variable, 5.0)], reads.append, writes.append) as scope:
        variable.assign(variable + 1)
    assert reads[0] is variable
    assert (len(writes), float(scope.get_current_value(variable))) == (1, 6)
    assert float(variable.numpy()) == 1


def test_pipeline_stages():
    dataset = tf.data.Dataset.range(4).repeat().batch(2).take(1)
    kinds = [kind for kind, _ in pipelines.pipeline_stages(dataset)]
    assert kinds == ["Take", "Batch", "Repeat", "Range"]
    assert "Square" in pipelines.stage_operations(dataset.map(tf.square))
    assert not pipelines.stage_operations(dataset)


def test_is_decayed():
    optimizer, layer = keras.optimizers.SGD(weight_decay=0.1), keras.layers.Dense(1)
    layer.build((None, 2))
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(layer.weights)
    assert [keras_private.is_decayed(optimizer, weight) for weight in layer.weights] == [
        True,
        False,
    ]


def test_a_nested_layer_is_built_at_once():
    class Counting(keras.Layer):
        def get_config(self):
            return {"inner": keras.saving.serialize_keras_object(mlp())}

        @classmethod
        def from_config(cls, config):
            new = cls()
            new.count = len(built_layer(config["inner"]).weights)
            return new

    config = keras.saving.serialize_keras_object(Counting())
    assert keras.saving.deserialize_keras_object(config, {"Counting": Counting}).count == 2


def test_only_the_defaults_of_keras_own_later_options_are_dropped():
    class Salted(keras.layers.Identity):
        def __init__(self, salt, **kwargs):
            super().__init__(**kwargs)

    config = keras.saving.serialize_keras_object(mlp(Salted(salt=None)))
    dense = config["config"]["layers"][-1]["config"]
    dense["salt"] = None
    assert len(built_layer(config, {"Salted": Salted}).weights) == 2
    dense["salt"] = 7
    with pytest.raises(TypeError, match="salt"):
        built_layer(config, {"Salted": Salted})


def test_outputs_and_lora_weights():
    network = mlp()
    assert keras_private.graph_outputs(network).shape == (None, 3)
    assert keras_private.graph_outputs(zoo.subclassed()) is None
    embedding = layers.Embedding(5, 3, lora_rank=2)
    embedding.build()
    network.layers[0].enable_lora(2)
    for layer, name, rows in ((network.layers[0], "kernel", 4), (embedding, "embeddings", 5)):
        shapes = [tuple(weight.shape) for weight in keras_private.lora_weights(layer, name)]
        assert shapes == [(rows, 3), (rows, 2), (2, 3)]


def test_a_quantized_layer_is_intercepted_and_keeps_its_weights_under_a_new_policy():
    network, calls = mlp(), []
    network.quantize("int8")
    (head,) = network.layers
    kernel = head.kernel.numpy()
    with keras_private.intercept([(head, lambda call, x, **_: calls.append(x) or call(x))]):
        network(np.ones((2, 4)))
    assert len(calls) == 1
    keras_private.set_dtype_policy(head, keras.dtype_policies.get("int8_from_bfloat16"))
    assert head.compute_dtype == "bfloat16"
    np.testing.assert_array_equal(head.kernel.numpy(), kernel)


def test_the_evaluate_that_fit_calls_is_told_apart(monkeypatch):
    network, rows, found = mlp(), (np.ones((2, 4)), np.ones((2, 3))), []
    network.compile("sgd", "mse")
    evaluate = network.evaluate

    def noting(*args, **kwargs):
        found.append(keras_private.is_validating(kwargs))
        return evaluate(*args, **kwargs)

    monkeypatch.setattr(network, "evaluate", noting)
    network.fit(*rows, validation_data=rows, verbose=0)
    network.evaluate(*rows, verbose=0)
    assert found == [True, False]
