"""The ways to draw one layer's weights. All give each row the same law."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.reference import Assignments, Overrides, Routes, call_by_shard
from keras_pacbayes.data.census import log_slower_path
from keras_pacbayes.models.distribution import (
    LOG_SCALE_RANGE,
    Law,
    Moments,
    RawWeight,
    WeightDistribution,
)

# A row of zeros has no variance, where the root has no gradient. This is near float32's least.
_LEAST_VARIANCE = 1e-37

# "weights" draws every weight for every shard, so that the log ratios have a gradient.
WEIGHTS, SHARDS, LOCAL = "weights", "shards", "local"

# Below this, a whole kernel for each shard costs no more than Flipout.
_SMALLEST_FLIPPED = 4096


# A Gaussian posterior's KL and draws for one training step, in few passes over the weights. On wide
# layers their number sets the step's time on a CPU, so the backward pass is written by hand. The
# values and gradients are those of `WeightDistribution`, except that log ratios pass no gradient.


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


# The ways to draw one layer's weights, fastest first. All give each row the same law. The last is
# the reference, which is right for any layer. The others are tested against it.


class Site(NamedTuple):
    """A distribution in its network, with all that decides which rule can draw it.

    Attributes:
        is_dense: whether the layer is a Dense one with Gaussian weights that meet a row once.
        sampling: `WEIGHTS`, `SHARDS` or `LOCAL`.
        is_summarised: whether it is drawn through a `GaussianStep`.
        shards: the number of draws that share one pass, or None if each has a pass of its own.
    """

    distribution: WeightDistribution
    layer: keras.Layer
    is_dense: bool
    sampling: str
    is_summarised: bool
    shards: int | None


class Drawn(NamedTuple):
    """Each draw's log prior - log posterior, and what `run_draws` or `run_merged` take."""

    log_ratios: Tensor
    weights: Assignments = ()
    routes: Routes = ()
    overrides: Overrides = ()


class Rule(NamedTuple):
    """`draw` takes a site, a law, a key, and the numbers of draws and of rows for each."""

    name: str
    layer_type: type
    obstacle: Callable[[Site], str | None]
    draw: Callable[[Site, Any, Tensor, int, int | None], Drawn]


def _not_dense(site: Site) -> str | None:
    return None if site.is_dense else "its weights are not Gaussian ones that meet a row once"


def _not_in_one_pass(site: Site) -> str | None:
    return None if site.shards else "each draw has a pass of its own"


def _local_obstacle(site: Site) -> str | None:
    return _not_dense(site) if site.sampling == LOCAL else "whole weights are asked for"


def _batched_obstacle(site: Site) -> str | None:
    return _not_in_one_pass(site) or _not_dense(site)


def _flipout_obstacle(site: Site) -> str | None:
    if obstacle := _batched_obstacle(site):
        return obstacle
    if not site.is_summarised:
        return "its log ratios must be exact, or its prior is not a plain one"
    if site.shards == 1 or math.prod(site.layer.kernel.shape) < _SMALLEST_FLIPPED:
        return "it is too small to gain from Flipout"
    return None


def _local(site: Site, law: Law, key: Tensor, count: int, rows: int | None) -> Drawn:
    route = functools.partial(noisy_activations, site.layer, law.moments())
    if site.shards is None:
        noise = backend.normal(key, (count, rows, site.layer.units))
        return Drawn(0.0, overrides=[(site.layer, route, noise)])
    route = functools.partial(route, functools.partial(backend.normal, key))
    # No weights are drawn, so the log ratio's mean stands in for it.
    return Drawn(-ops.stop_gradient(law.kl()), routes=[(site.layer, route)])


def _flipout(site: Site, law: GaussianStep, key: Tensor, count: int, _: int | None) -> Drawn:
    flipped, log_ratios = Flipped.draw(law, key, count)
    return Drawn(log_ratios, routes=[(site.layer, functools.partial(flipped.outputs, site.layer))])


def _batched(site: Site, law: Law, key: Tensor, count: int, _: int | None) -> Drawn:
    values, log_ratios = law.sample(key, count)
    route = functools.partial(batched_outputs, site.layer, values)
    return Drawn(log_ratios, routes=[(site.layer, route)])


def _by_shard(site: Site, law: Law, key: Tensor, count: int, rows: int | None) -> Drawn:
    drawn = _whole(site, law, key, count, rows)
    route = functools.partial(call_by_shard, site.layer, drawn.weights)
    return Drawn(drawn.log_ratios, routes=[(site.layer, route)])


def _whole(site: Site, law: Law, key: Tensor, count: int, _: int | None) -> Drawn:
    values, log_ratios = law.sample(key, count)
    return Drawn(log_ratios, weights=list(zip(site.distribution.centres(), values, strict=True)))


LOCAL_NOISE = Rule("draws its activations", keras.layers.Dense, _local_obstacle, _local)
RULES = (
    LOCAL_NOISE,
    Rule("uses Flipout", keras.layers.Dense, _flipout_obstacle, _flipout),
    Rule("uses a batched product", keras.layers.Dense, _batched_obstacle, _batched),
    Rule("is called for each shard", keras.Layer, _not_in_one_pass, _by_shard),
    Rule("draws whole weights", keras.Layer, lambda _: None, _whole),
)


def fastest_rule(site: Site) -> Rule:
    candidates = [rule for rule in RULES if isinstance(site.layer, rule.layer_type)]
    obstacles = [rule.obstacle(site) for rule in candidates]
    chosen = obstacles.index(None)
    if reasons := dict.fromkeys(filter(None, obstacles[:chosen])):
        path = site.distribution.layer_path
        log_slower_path(path, candidates[chosen].name, ", and ".join(reasons))
    return candidates[chosen]
