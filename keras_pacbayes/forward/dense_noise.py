"""A Dense layer's outputs under many draws of its Gaussian weights, in one pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.weights.distribution import Moments, WeightDistribution
from keras_pacbayes.weights.gaussian_step import GaussianStep

# A row of zeros has no variance, where the root has no gradient. This is near float32's least.
_LEAST_VARIANCE = 1e-37


def has_gaussian_weights(layer: keras.layers.Dense, each: WeightDistribution) -> bool:
    """Whether `each` draws all of the layer's weights, independently and from a Gaussian."""
    own = list(map(id, each.centres())) == list(map(id, layer.weights))
    return own and each.is_mean_field_gaussian


def noisy_activations(
    layer: keras.layers.Dense,
    moments: list[Moments],
    noise: Callable[[Any], Tensor] | Tensor,
    _call: Callable[..., Tensor],
    inputs: Tensor,
    **_: Any,
) -> Tensor:
    """Local reparameterisation: a new draw for each row, if the weights meet each row once.

    `noise` is standard normal, or a function from a shape to that.
    """
    inputs, (kernel, *bias) = ops.cast(inputs, "float32"), moments
    mean, variance = ops.matmul(inputs, kernel.mean), ops.matmul(inputs * inputs, kernel.variance)
    for each in bias:
        mean, variance = mean + each.mean, variance + each.variance
    # Reshaping fails where broadcasting would hide that the rows are not examples.
    shape = ops.shape(mean)
    noise = noise(shape) if callable(noise) else ops.reshape(noise, shape)
    return layer.activation(mean + ops.sqrt(variance + _LEAST_VARIANCE) * noise)


class Flipped(NamedTuple):
    """Flipout: draw k of the kernel is `mean + change * outer(before[k], after[k])`.

    The signs leave the change's law as it is, so each draw is one from the posterior.
    """

    mean: Tensor
    change: Tensor
    before: Tensor
    after: Tensor
    biases: list[Tensor]

    @classmethod
    def draw(cls, each: GaussianStep, key: Tensor, count: int) -> tuple["Flipped", Tensor]:
        """The draws, and log prior - log posterior for each. That passes no gradient."""
        keys = backend.split_key(key, 4)
        mean, change, even, odd = each.sample_symmetric(keys[2])
        before, after = (
            ops.where(backend.uniform(keys[axis], (count, size)) < 0.5, -1.0, 1.0)
            for axis, size in enumerate(mean.shape)
        )
        biases, log_ratios = each.sample(keys[3], count, first=1)
        log_ratios += even - ops.sum(ops.matmul(before, odd) * after, axis=1)
        return cls(mean, change, before, after, biases), log_ratios

    def outputs(
        self, layer: keras.layers.Dense, _call: Callable[..., Tensor], inputs: Tensor, **_: Any
    ) -> Tensor:
        """Draw k meets the k-th of equal parts of the batch."""
        count, (fan_in, units) = self.before.shape[0], self.mean.shape
        inputs = ops.cast(inputs, "float32")
        flipped = ops.reshape(inputs, (count, -1, fan_in)) * self.before[:, None]
        noise = ops.matmul(ops.reshape(flipped, (-1, fan_in)), self.change)
        noise = ops.reshape(noise, (count, -1, units)) * self.after[:, None]
        for bias in self.biases:
            noise += bias[:, None]
        return layer.activation(ops.matmul(inputs, self.mean) + ops.reshape(noise, (-1, units)))


def batched_outputs(
    layer: keras.layers.Dense,
    values: list[Tensor],
    _call: Callable[..., Tensor],
    inputs: Tensor,
    **_: Any,
) -> Tensor:
    """With a whole kernel for each of equal parts of the batch."""
    kernels, *biases = values
    count, fan_in, units = kernels.shape
    sums = ops.matmul(ops.reshape(ops.cast(inputs, "float32"), (count, -1, fan_in)), kernels)
    for bias in biases:
        sums += bias[:, None]
    return layer.activation(ops.reshape(sums, (-1, units)))
