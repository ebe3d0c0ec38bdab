"""The ways to draw one layer's weights, which all give each row the same law.

`whole` is the reference, which is right for any layer. The faster rules are tested against it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_pacbayes._text import log_slower_path
from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.reference import Assignments, Overrides, Routes, call_by_shard
from keras_pacbayes.models.distribution import LOG_SCALE_RANGE, Law, Moments, WeightDistribution

# A row of zeros has no variance, where the root has no gradient. This is near float32's least.
_LEAST_VARIANCE = 1e-37

# "weights" draws every weight for every shard, so that the log ratios have a gradient.
WEIGHTS, SHARDS, LOCAL = "weights", "shards", "local"

# Below this, a whole kernel for each shard costs no more than Flipout.
_SMALLEST_FLIPPED = 4096
_LARGEST_TOGETHER = 2**15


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


Rule = Callable[[Site, Any, Tensor, int, int | None], Drawn]
"""Takes a site, a law, a key, and the numbers of draws and of rows for each."""


def fastest_rule(site: Site) -> Rule:
    """The first to which nothing is an obstacle. The log says what ruled out those before it."""
    is_local = site.sampling == LOCAL or (
        site.sampling == SHARDS and site.distribution.scale_per_unit
    )
    asks_whole = not is_local and "whole weights are asked for"
    not_dense = not site.is_dense and "its weights are not Gaussian ones that meet a row once"
    apart = not site.shards and "each draw has a pass of its own"
    exact = not site.is_summarised and (
        "its log ratios must be exact, or its prior is not a plain one"
    )
    kernel_size = math.prod(site.distribution.centres()[0].shape)
    is_small = site.shards == 1 or kernel_size < _SMALLEST_FLIPPED
    small = is_small and "it is too small to gain from Flipout"
    for_dense: list[tuple[Rule, str, Any]] = [
        (local_noise, "draws its activations", asks_whole or not_dense),
        (flipout, "uses Flipout", apart or not_dense or exact or small),
        (batched, "uses a batched product", apart or not_dense),
    ]
    rules = for_dense if isinstance(site.layer, keras.layers.Dense) else []
    rules += [(by_shard, "is called for each shard", apart), (whole, "draws whole weights", False)]
    obstacles = [obstacle for _, _, obstacle in rules]
    chosen = obstacles.index(False)
    rule, name, _ = rules[chosen]
    if reasons := dict.fromkeys(obstacles[:chosen]):
        log_slower_path(site.distribution.layer_path, name, ", and ".join(reasons))
    return rule


def is_drawn_together(site: Site, rule: Rule) -> bool:
    """Whether `sample_together` takes it."""
    each = site.distribution
    is_plain = site.is_summarised and each.has_plain_prior and not each.scale_per_unit
    return is_plain and each.size <= _LARGEST_TOGETHER and rule in (batched, by_shard, whole)


class Ready(NamedTuple):
    """The `Law` of weights that `sample_together` has drawn, and whose KL it has counted."""

    draws: list[Tensor]

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        return self.draws, 0.0

    def moments(self) -> list[Moments]:
        raise TypeError("No rule that needs moments has its weights drawn together.")

    def kl(self) -> Tensor:
        return 0.0


def local_noise(site: Site, law: Law, key: Tensor, count: int, rows: int | None) -> Drawn:
    """Local reparameterisation: a new draw for each row, if the weights meet each row once."""
    kernel, *biases = law.moments()

    def route(noise: Tensor | None, _call: Any, inputs: Tensor, **_: Any) -> Tensor:
        x = ops.cast(inputs, "float32")
        mean = ops.matmul(x, kernel.mean)
        if site.distribution.scale_per_unit:
            variance = ops.sum(ops.square(x), axis=-1, keepdims=True) * kernel.variance
        else:
            variance = ops.matmul(ops.square(x), kernel.variance)
        for bias in biases:
            mean, variance = mean + bias.mean, variance + bias.variance
        # Reshaping fails where broadcasting would hide that the rows are not examples.
        shape = ops.shape(mean)
        noise = backend.normal(key, shape) if noise is None else ops.reshape(noise, shape)
        return site.layer.activation(mean + ops.sqrt(variance + _LEAST_VARIANCE) * noise)

    if site.shards is None:
        noise = backend.normal(key, (count, rows, site.layer.units))
        return Drawn(0.0, overrides=[(site.layer, route, noise)])
    # No weights are drawn, so the log ratio's mean stands in for it.
    log_ratio = -ops.stop_gradient(law.kl())
    return Drawn(log_ratio, routes=[(site.layer, functools.partial(route, None))])


def flipout(site: Site, law: "GaussianStep", key: Tensor, count: int, _: int | None) -> Drawn:
    """One change to the kernel, with other signs for each of equal parts of the batch."""
    (mean, change, before, after, biases), log_ratios = law.sample_flipped(key, count)
    fan_in, units = mean.shape

    def route(_call: Any, inputs: Tensor, **_: Any) -> Tensor:
        x = ops.cast(inputs, "float32")
        flipped = ops.reshape(x, (count, -1, fan_in)) * before[:, None]
        noise = ops.matmul(ops.reshape(flipped, (-1, fan_in)), change)
        noise = ops.reshape(noise, (count, -1, units)) * after[:, None]
        for bias in biases:
            noise += bias[:, None]
        return site.layer.activation(ops.matmul(x, mean) + ops.reshape(noise, (-1, units)))

    return Drawn(log_ratios, routes=[(site.layer, route)])


def batched(site: Site, law: Law, key: Tensor, count: int, _: int | None) -> Drawn:
    """A whole kernel for each of equal parts of the batch."""
    (kernels, *biases), log_ratios = law.sample(key, count)
    fan_in, units = kernels.shape[1:]

    def route(_call: Any, inputs: Tensor, **_: Any) -> Tensor:
        sums = ops.matmul(ops.reshape(ops.cast(inputs, "float32"), (count, -1, fan_in)), kernels)
        for bias in biases:
            sums += bias[:, None]
        return site.layer.activation(ops.reshape(sums, (-1, units)))

    return Drawn(log_ratios, routes=[(site.layer, route)])


def by_shard(site: Site, law: Law, key: Tensor, count: int, rows: int | None) -> Drawn:
    drawn = whole(site, law, key, count, rows)
    route = functools.partial(call_by_shard, site.layer, drawn.weights)
    return Drawn(drawn.log_ratios, routes=[(site.layer, route)])


def whole(site: Site, law: Law, key: Tensor, count: int, _: int | None) -> Drawn:
    values, log_ratios = law.sample(key, count)
    return Drawn(log_ratios, weights=list(zip(site.distribution.centres(), values, strict=True)))


class _Weight(NamedTuple):
    """Log prior - log posterior is `level` - sum(noise * (`slope` + `excess` * noise / 2))."""

    mean: Tensor
    scale: Tensor
    kl: Tensor
    level: Tensor
    excess: Tensor
    shift: Tensor
    pull: Tensor

    @property
    def slope(self) -> Tensor:
        return self.pull * self.shift


class GaussianStep:
    """The `Law` of a Gaussian posterior for one training step, in few passes over the weights.

    On wide layers their number sets the step's time on a CPU, so the backward pass is written by
    hand. Values and gradients are those of `WeightDistribution`, but log ratios pass no gradient.
    """

    def __init__(self, each: WeightDistribution) -> None:
        self._weights = [_summarised(raw, each.learns_scale) for raw in each.raw_weights()]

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

    def sample_flipped(self, key: Tensor, count: int) -> tuple[tuple[Any, ...], Tensor]:
        """Flipout's mean, change, before, after and biases, and the log ratios.

        Draw k of the kernel is `mean + change * outer(before[k], after[k])`. The signs leave the
        change's law as it is, so each draw is one from the posterior.
        """
        kernel, keys = self._weights[0], backend.split_key(key, 4)
        noise = backend.normal(keys[2], kernel.mean.shape)
        before, after = (
            ops.where(backend.uniform(keys[axis], (count, size)) < 0.5, -1.0, 1.0)
            for axis, size in enumerate(kernel.mean.shape)
        )
        biases, log_ratios = self.sample(keys[3], count, first=1)
        even = kernel.level - 0.5 * ops.sum(kernel.excess * ops.square(noise))
        log_ratios += even - ops.sum(ops.matmul(before, kernel.slope * noise) * after, axis=1)
        return (kernel.mean, kernel.scale * noise, before, after, biases), log_ratios


def _summarised(raw: tuple[Tensor, ...], learns_scale: bool) -> _Weight:
    sharing = math.prod(raw[1].shape) / math.prod(raw[2].shape)  # The weights that have one scale.

    def forward(
        centre: Tensor, shift: Tensor, log_scale: Tensor, gain: Tensor, unit: Tensor
    ) -> tuple[list[Tensor], Callable[..., Tensor]]:
        log_scale = ops.clip(log_scale, *LOG_SCALE_RANGE)
        ratio, step, stiffness = ops.exp(log_scale), gain * unit, gain * gain
        scale, excess = unit * ratio, ops.square(ratio) - 1
        level = sharing * ops.sum(log_scale) - 0.5 * stiffness * backend.dot(shift, shift)

        def backward(by_mean: Tensor, by_scale: Tensor, by_kl: Tensor, *_: Tensor) -> list[Tensor]:
            by_shift = step * by_mean + (by_kl * stiffness) * shift
            by_unit = None
            if learns_scale:
                by_unit = gain * backend.dot(by_mean, shift) + backend.dot(by_scale, ratio)
            return [None, by_shift, scale * by_scale + (sharing * by_kl) * excess, None, by_unit]

        mean, kl = centre + step * shift, 0.5 * sharing * ops.sum(excess) - level
        return [mean, scale, kl, level, excess, gain * ratio], backward

    mean, scale, kl, level, excess, pull = backend.with_gradient(forward, *raw)
    return _Weight(mean, scale, kl, *map(ops.stop_gradient, (level, excess, raw[1], pull)))
