"""A Gaussian posterior's KL and draws for one training step, in few passes over the weights.

On wide layers their number sets the step's time on a CPU, so the backward pass is written by hand.
The values and gradients are those of `WeightDistribution`, except that log ratios pass no gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.weights.distribution import (
    LOG_SCALE_RANGE,
    Moments,
    RawWeight,
    WeightDistribution,
)


class _Weight(NamedTuple):
    """Log prior - log posterior is `level` - sum(noise * (`slope` + `excess` * noise / 2))."""

    mean: Tensor
    scale: Tensor
    kl: Tensor
    level: Tensor
    slope: Tensor
    excess: Tensor


class GaussianStep:
    """The `Law` of a posterior that `applies_to` accepts."""

    def __init__(self, distribution: WeightDistribution) -> None:
        self._weights = [
            _summarised(raw, distribution.learns_scale) for raw in distribution.raw_weights()
        ]

    @staticmethod
    def applies_to(each: WeightDistribution) -> bool:
        is_single = all(centre.dtype == "float32" for centre in each.centres())
        return each.is_mean_field_gaussian and is_single and not each.scale_grid

    def kl(self) -> Tensor:
        return sum(weight.kl for weight in self._weights)

    def moments(self) -> list[Moments]:
        return [Moments(weight.mean, ops.square(weight.scale)) for weight in self._weights]

    def sample(self, key: Tensor, count: int, first: int = 0) -> tuple[list[Tensor], Tensor]:
        """`count` draws of each weight from `first` on, and log prior - log posterior for each."""
        keys, draws, log_ratios = backend.split_key(key, len(self._weights)), [], 0.0
        for position, weight in enumerate(self._weights[first:]):
            noise = backend.normal(keys[position], (count, *weight.mean.shape))
            draws.append(weight.mean + weight.scale * noise)
            terms = noise * (weight.slope + weight.excess * 0.5 * noise)
            log_ratios += weight.level - ops.sum(ops.reshape(terms, (count, -1)), axis=1)
        return draws, log_ratios

    def sample_symmetric(self, key: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the first weight: its mean, a draw's change from that, `even` and `odd`.

        With the change multiplied by signs, log prior - log posterior is even - sum(signs * odd).
        """
        weight = self._weights[0]
        noise = backend.normal(key, weight.mean.shape)
        even = weight.level - 0.5 * ops.sum(weight.excess * ops.square(noise))
        return weight.mean, weight.scale * noise, even, weight.slope * noise


def _summarised(raw: RawWeight, learns_scale: bool) -> _Weight:
    def forward(
        centre: Tensor, shift: Tensor, log_scale: Tensor, gain: Tensor, unit: Tensor
    ) -> tuple[list[Tensor], Callable[..., Tensor]]:
        log_scale = ops.clip(log_scale, *LOG_SCALE_RANGE)
        ratio, step = ops.exp(log_scale), gain * unit
        scale, excess = unit * ratio, ops.square(ratio) - 1
        level = ops.sum(log_scale) - 0.5 * gain * gain * ops.sum(ops.square(shift))

        def backward(by_mean: Tensor, by_scale: Tensor, by_kl: Tensor, *_: Tensor) -> list[Tensor]:
            by_shift = step * by_mean + (by_kl * gain * gain) * shift
            by_unit = None
            if learns_scale:
                by_unit = gain * ops.sum(by_mean * shift) + ops.sum(by_scale * ratio)
            return [None, by_shift, scale * by_scale + by_kl * excess, None, by_unit]

        mean, kl = centre + step * shift, 0.5 * ops.sum(excess) - level
        return [mean, scale, kl, level, gain * shift * ratio, excess], backward

    mean, scale, kl, *constants = backend.with_gradient(forward, *raw)
    return _Weight(mean, scale, kl, *map(ops.stop_gradient, constants))
