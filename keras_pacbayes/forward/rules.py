"""The ways to draw one layer's weights, fastest first. All give each row the same law.

The last is the reference, which is right for any layer. The others are tested against it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes._support.progress import log_slower_path
from keras_pacbayes.forward.dense_noise import Flipped, batched_outputs, noisy_activations
from keras_pacbayes.network.reference import Assignments, Overrides, Routes, call_by_shard
from keras_pacbayes.weights.distribution import WeightDistribution
from keras_pacbayes.weights.gaussian_step import GaussianStep
from keras_pacbayes.weights.laws import Law

# "weights" draws every weight for every shard, so that the log ratios have a gradient.
WEIGHTS, SHARDS, LOCAL = "weights", "shards", "local"

# Below this, a whole kernel for each shard costs no more than Flipout.
_SMALLEST_FLIPPED = 4096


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
