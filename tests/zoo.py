"""One small network for each kind of layer and of model. Each ends in three logits."""

import keras
import numpy as np
from keras import layers, ops


@keras.saving.register_keras_serializable("tests")
class Gate(layers.Layer):
    def build(self, shape):
        self.strength = self.add_weight((shape[-1],), "random_normal", name="strength")

    def call(self, x):
        return x * ops.sigmoid(self.strength)


@keras.saving.register_keras_serializable("tests")
class Looped(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.cell = layers.Dense(4, "tanh", name="cell")
        self.head = layers.Dense(3, name="head")

    def build(self, shape):
        self.cell.build(shape)
        self.head.build(shape)

    def call(self, x):
        for _ in range(3):
            x = self.cell(x)
        return self.head(x)


@keras.saving.register_keras_serializable("tests")
class Tied(layers.Layer):
    """Reads another layer's kernel."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encoder = layers.Dense(2, name="encoder")

    def build(self, shape):
        self.encoder.build(shape)

    def call(self, x):
        return ops.matmul(self.encoder(x), ops.transpose(self.encoder.kernel))


def around(body, shape, dtype="float32"):
    def build():
        inputs = keras.Input(shape, dtype=dtype)
        return keras.Model(inputs, layers.Dense(3, name="head")(layers.Flatten()(body(inputs))))

    return build


def reused(x):
    dense = layers.Dense(4, "tanh")
    return dense(dense(x))


def nested(x):
    return keras.Sequential([layers.Dense(3, "relu"), keras.Sequential([layers.Dense(2)])])(x)


def masked_text(x):
    return layers.LSTM(2)(layers.Embedding(9, 3, mask_zero=True)(x))


def subclassed():
    network = Looped()
    network(np.zeros((1, 4), "float32"))
    return network


VECTOR, SEQUENCE, IMAGE = (4,), (5, 2), (4, 4, 2)
CASES = {
    "Dense": (lambda x: layers.Dense(3, "relu")(x), VECTOR),
    "Dense on sequences": (lambda x: layers.Dense(3)(x), SEQUENCE),
    "Conv1D": (lambda x: layers.Conv1D(2, 2, padding="causal")(x), SEQUENCE),
    "Conv2D": (lambda x: layers.MaxPooling2D()(layers.Conv2D(2, 2)(x)), IMAGE),
    "Conv3D": (lambda x: layers.Conv3D(2, 2)(x), (3, 3, 3, 1)),
    "DepthwiseConv2D": (lambda x: layers.DepthwiseConv2D(2)(x), IMAGE),
    "SeparableConv2D": (lambda x: layers.SeparableConv2D(2, 2)(x), IMAGE),
    "Conv2DTranspose": (lambda x: layers.Conv2DTranspose(2, 2, 2)(x), IMAGE),
    "Embedding": (lambda x: layers.Embedding(9, 3)(x), (5,), "int32"),
    "EinsumDense": (
        lambda x: layers.EinsumDense("abc,cd->abd", (5, 3), bias_axes="d")(x),
        SEQUENCE,
    ),
    "MultiHeadAttention": (lambda x: layers.MultiHeadAttention(2, 2)(x, x), SEQUENCE),
    "masked LSTM": (masked_text, (5,), "int32"),
    "GRU": (lambda x: layers.Bidirectional(layers.GRU(2))(x), SEQUENCE),
    "BatchNormalization": (lambda x: layers.BatchNormalization()(x), VECTOR),
    "LayerNormalization": (lambda x: layers.LayerNormalization()(x), SEQUENCE),
    "GroupNormalization": (lambda x: layers.GroupNormalization(2)(x), IMAGE),
    "custom": (lambda x: Gate()(x), VECTOR),
    "reused": (reused, VECTOR),
    "tied": (lambda x: Tied()(x), VECTOR),
    "nested": (nested, VECTOR),
}
NAMES = [*CASES, "subclassed"]


def build(name, rows=10):
    """The network, inputs and labels."""
    generator = np.random.default_rng(0)
    y = generator.integers(3, size=rows)
    if name == "subclassed":
        return subclassed(), generator.normal(size=(rows, 4)).astype("float32"), y
    body, shape, *dtype = CASES[name]
    x = (
        generator.integers(9, size=(rows, *shape))
        if dtype
        else generator.normal(size=(rows, *shape))
    )
    return around(body, shape, *dtype)(), x.astype(*dtype or ["float32"]), y
