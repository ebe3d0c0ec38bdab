"""A prior's family, scale and subspace, and how fast the optimizer moves the posterior."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import ndtri

from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.tensors import as_array

# A scale that trains does so on a grid that is fixed beforehand and paid for. The posterior is held
# in units of that scale, so a layer can grow at no cost in KL. The scale is rounded to the grid in
# training too, so the network that trains is the one that is certified. Stored models rely on this.
GRID_SIZE = 256
_STEPS_PER_DOUBLING = 16
_LOWEST = -96

# Grid steps for a unit step of the optimizer. A power of two rounds alike in any precision.
_GAIN = 256.0

# Prior scales that a weight moves for a unit step of the optimizer, and the same for its log scale.
SHIFT_GAIN = LOG_SCALE_GAIN = 16.0

# Where the scale starts, as a multiple of the layer's root-mean-square weight. From a wide head on
# quiet features, training finds far lower bounds than from noise of one size throughout.
HEAD_SHARE, BODY_SHARE = 5.0, 0.35
EMBEDDING_SIZE = 0.4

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

# From this many weights on, a scale for each would double the time of a step. Below it, they lower
# the certificate for little time.
_FEWEST_WITH_SCALE_PER_UNIT = 2**17

# Between these prior scales, a new layer's weights move as they would in a plain Keras layer.
_NATURAL_SCALES = (0.03, 0.125)


# The families of weight distributions, in units of the prior. A weight is `centre + prior_scale *
# w`. The prior of w is the family's standard member, and its posterior is that member moved by
# `shift` and stretched by `exp(log_scale)`. Working in these units keeps the KL accurate when the
# posterior is close to the prior.


@dataclass(frozen=True)
class Family:
    """A density proportional to exp(-energy(w)), where the energy is |w|^power / power.

    Attributes:
        noise: draws from the standard member, given a key and a shape.
        quantile: the standard member's inverse distribution function.
        kl: KL(posterior || prior) for each weight, given its shift and log scale.
    """

    tfp_name: str
    power: int
    variance: float
    energy: Callable[[Tensor], Tensor]
    noise: Callable[[Tensor, tuple[int, ...]], Tensor]
    quantile: Callable[[np.ndarray], np.ndarray]
    kl: Callable[[Tensor, Tensor, Namespace], Tensor]

    def log_ratio(self, noise: Tensor, draw: Tensor, log_scale: Tensor) -> Tensor:
        """Log prior - log posterior for each weight of the draw that `noise` gave."""
        return self.energy(noise) - self.energy(draw) + log_scale

    def as_tfp(self, loc: Tensor, scale: Tensor) -> Any:
        tfd = tfp_distributions()
        return tfd.Independent(getattr(tfd, self.tfp_name)(loc, scale), 1)


def _normal_kl(shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
    return 0.5 * (shift * shift + (xp.expm1(2 * log_scale) - 2 * log_scale))


def _laplace_noise(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    # The difference of two exponential variables; log1p(-u) is finite for u in [0, 1).
    logs = ops.log1p(-backend.uniform(key, (2, *shape)))
    return logs[0] - logs[1]


def _laplace_quantile(u: np.ndarray) -> np.ndarray:
    return np.sign(0.5 - u) * np.log(2 * np.minimum(u, 1 - u))


def _laplace_kl(shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
    distance = xp.abs(shift)
    return distance - log_scale + xp.expm1(log_scale - distance * xp.exp(-log_scale))


FAMILIES = {
    "normal": Family("Normal", 2, 1.0, lambda w: 0.5 * w * w, backend.normal, ndtri, _normal_kl),
    "laplace": Family("Laplace", 1, 2.0, abs, _laplace_noise, _laplace_quantile, _laplace_kl),
}


def tfp_distributions() -> Any:
    # TensorFlow Probability takes seconds to import, and the built-in families train without it.
    return importlib.import_module("tensorflow_probability").distributions


def as_float64(tensor: Tensor) -> Tensor:
    if keras.backend.backend() == "tensorflow":
        return tf.cast(tensor, "float64")
    return as_array(tensor, np.float64)


def live(compute: Callable[[], Tensor], variables: Sequence[keras.Variable]) -> Tensor:
    """Computed anew, with gradients, at each use. Without TensorFlow it is computed once, now."""
    now = compute()
    if keras.backend.backend() != "tensorflow":
        return now
    deferred = importlib.import_module("tensorflow_probability").util.DeferredTensor
    first, *others = (variable.value for variable in variables)
    return deferred(first, lambda _: compute(), now.dtype, now.shape, also_track=others)


def growth(raw: Tensor, xp: Namespace) -> Tensor:
    """The scale as a multiple of the first one. The gradient ignores the rounding."""
    position = xp.clip(_GAIN * raw, _LOWEST, _LOWEST + GRID_SIZE - 1)
    if xp is np:
        return 2.0 ** (np.round(position) / _STEPS_PER_DOUBLING)
    on_grid = ops.stop_gradient(ops.round(position)) + (position - ops.stop_gradient(position))
    return ops.power(2.0, on_grid / _STEPS_PER_DOUBLING)


def raw_growth(multiple: float) -> float:
    """Undoes `growth`."""
    return math.log2(multiple) * _STEPS_PER_DOUBLING / _GAIN


def resolve_scale(scale: float, mode: str, weights: Sequence[keras.Variable]) -> float:
    if (
        mode == "fan_in"
    ):  # By Keras's convention: the largest weight's size over its last dimension.
        largest = max((tuple(weight.shape) for weight in weights), key=math.prod)
        return scale / math.sqrt(math.prod(largest[:-1]))
    return scale * weight_size(weights) if mode == "weight_size" else scale


def default_scale(weights: Sequence[keras.Variable], is_new: bool, is_lone: bool) -> float:
    """`is_lone`: whether this is the model's only new layer."""
    if not is_new:
        return _TRAINED_LAYER_SHARE * weight_size(weights)
    if all(len(weight.shape) < 2 for weight in weights):
        return _NEW_VECTOR_SCALE
    return (_LONE_LAYER_SHARE if is_lone else _NEW_LAYER_SHARE) * weight_size(weights)


def check_scale_per_unit(asked: Any, is_gaussian: bool) -> None:
    if not (asked is None or isinstance(asked, bool)):
        raise ValueError(f"`scale_per_unit` must be True, False or None. Received: {asked!r}")
    if asked and not is_gaussian:
        raise ValueError(
            "`scale_per_unit` is for the default Gaussian weights. Leave it out with another "
            "family, a `subspace` or a `prior_scale_grid`."
        )


def has_scale_per_unit(
    layer: keras.Layer, weights: Sequence[keras.Variable], asked: bool | None
) -> bool:
    """For a layer whose `weights` are drawn from a Gaussian posterior."""
    if type(layer) is not keras.layers.Dense or layer.lora_enabled or len(weights[0].shape) != 2:
        return False
    return math.prod(weights[0].shape) >= _FEWEST_WITH_SCALE_PER_UNIT if asked is None else asked


def optimizer_gain(prior_scale: float, is_trained: bool, learns_scale: bool = False) -> float:
    """Prior scales moved per unit step of the optimizer.

    Adam's usual step of 0.001 is a third of a typical learnt prior's scale. Applied to the weights
    directly, its jitter alone would cost hundreds of nats.
    """
    if learns_scale:
        return SHIFT_GAIN
    return 1.0 if is_trained else 1 / float(np.clip(prior_scale, *_NATURAL_SCALES))


def weight_size(weights: Sequence[keras.Variable]) -> float:
    squares = sum(np.sum(np.square(weight.numpy(), dtype=np.float64)) for weight in weights)
    return math.sqrt(squares / sum(math.prod(w.shape) for w in weights)) or _TYPICAL_WEIGHT


class Subspace:
    """Each weight follows one of `dimension` coordinates, with a random sign.

    Coordinates have equal numbers of weights, give or take one. The assignment depends on the
    shapes alone, and stored models rely on it.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], dimension: int) -> None:
        sizes = [math.prod(shape) for shape in shapes]
        # NumPy promises never to change a bit generator's stream, unlike that of its samplers.
        bits = np.random.PCG64(np.random.SeedSequence([dimension, *sizes])).random_raw(sum(sizes))
        coordinates = (np.argsort(bits, kind="stable") % dimension).astype(np.int32)
        signs = 1 - 2 * (bits & np.uint64(1)).astype(np.float32)
        cuts = np.cumsum(sizes)[:-1]
        self._coordinates, self._signs = (
            [part.reshape(shape) for part, shape in zip(np.split(flat, cuts), shapes, strict=True)]
            for flat in (coordinates, signs)
        )

    def spread(self, values: Tensor, xp: Namespace, signed: bool = True) -> list[Tensor]:
        """One value for each weight, from one for each coordinate on the last axis."""
        take: Any = np.take if xp is np else ops.take
        taken = [take(values, each, axis=len(values.shape) - 1) for each in self._coordinates]
        if not signed:
            return taken
        return [part * xp.array(signs) for part, signs in zip(taken, self._signs, strict=True)]


def share_dimensions(total: int, sizes: Sequence[int]) -> list[int]:
    """Each layer's dimension: by the root of its size, and 0 where that covers all its weights."""
    shares, whole = np.sqrt(sizes), np.zeros(len(sizes), bool)
    while not whole.all():
        wanted = shares * (total - np.sum(np.array(sizes)[whole])) / shares[~whole].sum()
        if not (newly := ~whole & (wanted >= sizes)).any():
            return [0 if w else max(int(d), 1) for w, d in zip(whole, wanted, strict=True)]
        whole |= newly
    return [0] * len(sizes)
