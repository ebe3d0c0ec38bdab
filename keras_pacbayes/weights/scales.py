"""Choosing a layer's prior scale, and how fast the optimizer moves its posterior."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_pacbayes.weights import learnt_scale

SCALE_MODES = ("absolute", "fan_in", "weight_size")

# As multiples of a layer's root-mean-square weight. A new layer needs room to learn everything;
# a trained one must keep its accuracy under the noise.
_NEW_LAYER_SHARE = 0.7
_TRAINED_LAYER_SHARE = 0.02

# The noise of several new layers compounds. A lone one can be wider, which makes confident outputs
# cheap in KL.
_LONE_LAYER_SHARE = 3.0

# Layers without a matrix (normalisation gains, say) act on activations of size about 1.
_NEW_VECTOR_SCALE = 0.05

# The weight size assumed for a layer that is all zeros.
_TYPICAL_WEIGHT = 0.05

# Between these prior scales, a new layer's weights move as they would in a plain Keras layer.
_NATURAL_SCALES = (0.03, 0.125)


def resolve_scale(scale: float, mode: str, weights: Sequence[keras.Variable]) -> float:
    if mode == "fan_in":
        return scale / math.sqrt(_fan_in(weights))
    return scale * weight_size(weights) if mode == "weight_size" else scale


def default_scale(weights: Sequence[keras.Variable], is_new: bool, is_lone: bool) -> float:
    """`is_lone`: whether this is the model's only new layer."""
    if not is_new:
        return _TRAINED_LAYER_SHARE * weight_size(weights)
    if all(len(weight.shape) < 2 for weight in weights):
        return _NEW_VECTOR_SCALE
    return (_LONE_LAYER_SHARE if is_lone else _NEW_LAYER_SHARE) * weight_size(weights)


def optimizer_gain(prior_scale: float, learnt_prior: bool, learns_scale: bool = False) -> float:
    """Prior scales moved per unit step of the optimizer.

    Adam's usual step of 0.001 is a third of a typical learnt prior's scale. Applied to the weights
    directly, its jitter alone would cost hundreds of nats.
    """
    if learns_scale:
        return learnt_scale.SHIFT_GAIN
    return 1.0 if learnt_prior else 1 / float(np.clip(prior_scale, *_NATURAL_SCALES))


def weight_size(weights: Sequence[keras.Variable]) -> float:
    squares = sum(np.sum(np.square(weight.numpy(), dtype=np.float64)) for weight in weights)
    return math.sqrt(squares / sum(math.prod(w.shape) for w in weights)) or _TYPICAL_WEIGHT


def _fan_in(weights: Sequence[keras.Variable]) -> int:
    """By Keras's convention: the largest weight's size over its last dimension."""
    return math.prod(max((tuple(weight.shape) for weight in weights), key=math.prod)[:-1])
