import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import certify, mlp, monte_carlo, move_posterior, on_torch, tensorflow_only, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.backend.reference import trace_usage
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.models import meters
from keras_pacbayes.models.frozen_part import find_frozen_part
from keras_pacbayes.models.predictors import Posterior


def residual():
    rows = keras.Input((4,))
    skip = layers.Dense(5, "tanh")(rows)
    inner = keras.Sequential(
        [layers.Dense(7, "relu"), layers.Dense(6), layers.Dense(5, name="head")]
    )
    return keras.Model(rows, ops.concatenate([inner(skip) + skip, rows], axis=1))


def masked():
    body = [layers.Embedding(5, 3, mask_zero=True), layers.GRU(6, return_sequences=True)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *body, layers.GRU(3, name="head")])


class Looped(keras.Model):
    """Calls one frozen layer both before and after the drawn one."""

    def __init__(self, **options):
        super().__init__(**options)
        self.frozen, self.head = layers.Dense(4, "tanh"), layers.Dense(4, name="head")

    def build(self, shape):
        self.frozen.build(shape)
        self.head.build(shape)

    def call(self, rows):
        return self.frozen(self.head(self.frozen(self.frozen(rows))))


class Smuggling(Looped):
    """Takes a tensor from inside a frozen layer, which a replay does not provide."""

    def call(self, rows):
        seen = []
        self.frozen.activation = lambda sums: seen.append(sums) or sums
        return self.head(self.frozen(rows)) + seen[0]


def part_of(model, x):
    usage = trace_usage(model.network, x)
    return find_frozen_part(model.network, Posterior(model).probing_weights(), x, usage), usage


def built(network):
    network(np.ones((1, 4), "float32"))
    return network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "features"),
    [
        (lambda: mlp(layers.Dense(9), layers.Dense(6, "relu")), 6),
        (residual, 6 + 5 + 4),
        (masked, 4 * 6 + 4),
        (lambda: built(Looped()), 4),
    ],
)
def test_the_rest_gives_the_whole_networks_outputs_from_few_features(make, features):
    model = move_posterior(untrained(make(), layers="head", prior_scale=0.5))
    x = blobs(12)[0]
    x = np.abs(x).astype("int32") % 5 if make is masked else x
    part, usage = part_of(model, x)
    assert part.row_size == features
    assert part.usage.flops < usage.flops
    found, expected = (
        monte_carlo(model, x, frozen=frozen)
        .evaluator(Batch(rows, None), np.random.default_rng(0), count=3)
        .values
        for frozen, rows in ((part, part(x)), (None, x))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_adapters_on_the_last_layers_leave_the_first_ones_frozen():
    network = mlp(layers.Dense(9, "relu"), layers.Dense(6, "relu", name="last"))
    model = move_posterior(kpb.add_lora(network, 2, layers="last", prior_source="pretrained"))
    assert part_of(model, blobs(8)[0])[0].row_size == 9


@pytest.mark.backend
def test_nothing_is_kept_after_a_drawn_weight_or_a_random_layer():
    class AlwaysNoisy(layers.GaussianNoise):
        def call(self, inputs, training=False):
            return super().call(inputs, training=True)

    x = blobs(8)[0]
    assert part_of(untrained(mlp(layers.Dense(4, name="first")), layers="first"), x)[0] is None
    assert part_of(untrained(mlp(AlwaysNoisy(1.0), layers.Dense(4)), layers="head"), x)[0] is None


@pytest.mark.backend
@pytest.mark.filterwarnings("ignore:Keras cannot rebuild")
def test_a_network_that_cannot_be_replayed_runs_whole(caplog):
    caplog.set_level("INFO", "keras_pacbayes")
    model = untrained(built(Smuggling()), layers="head")
    assert part_of(model, blobs(8)[0])[0] is None
    cause = "a trace may miss branches" if on_torch else "a replay fails"
    assert f"runs its frozen layers again for each draw, because {cause}" in caplog.text
    assert certify(model, *blobs(20)).n == 20


@pytest.mark.backend
def test_the_certificate_is_that_of_the_whole_network(monkeypatch):
    x, y = blobs(300)
    model = move_posterior(untrained(mlp(layers.Dense(6, "relu")), layers="head"))
    fast = certify(model, x, y, passes=7, batch_size=64)
    monkeypatch.setattr(meters, "find_frozen_part", lambda *_: None)
    assert certify(model, x, y, passes=7, batch_size=64) == fast


@tensorflow_only
def test_the_frozen_part_runs_once_per_row():
    counted = []

    class Counting(layers.Dense):
        def call(self, inputs):
            seen = tf.numpy_function(lambda a: counted.append(len(a)) or a, [inputs], "float32")
            return super().call(tf.ensure_shape(seen, inputs.shape))

    model = kpb.make_stochastic(mlp(Counting(5)), prior_source="pretrained", layers="head")

    def rows_met(rows, passes):
        counted.clear()
        certify(model, *blobs(rows), passes=passes)
        return sum(counted)

    assert 500 < rows_met(500, passes=50) == rows_met(500, passes=1)
