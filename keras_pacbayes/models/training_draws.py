"""Drawing the weights for one training batch, in the fastest way that has the right law.

Where it is known which rows each stochastic layer meets, the network runs once on the whole batch
and only those layers tell the shards apart. Otherwise the whole network runs on each shard.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _backend, _graph, _internals
from keras_pacbayes._typing import Nest, Tensor
from keras_pacbayes.layers import sharding
from keras_pacbayes.layers.dense_noise import Flipped, has_gaussian_weights, noisy_activations
from keras_pacbayes.layers.gaussian_step import GaussianStep
from keras_pacbayes.layers.weight_distribution import WeightDistribution
from keras_pacbayes.models.usage import trace_usage

# "weights" draws every weight for every shard, so that the log ratios have a gradient.
WEIGHTS, SHARDS, LOCAL = "weights", "shards", "local"

# Below this, a whole kernel for each shard costs no more than Flipout.
_SMALLEST_FLIPPED = 4096

# Each layer cuts the batch up and joins it again. Past these, one loop around all is cheaper.
_MOST_CUTTING_LAYERS = 16
_MOST_CUTS = 16


class Site(NamedTuple):
    """The layer that a distribution belongs to. `is_dense`: its noise may move to activations."""

    layer: keras.Layer
    is_dense: bool


class Drawn(NamedTuple):
    """Values for the network's variables or routes for its layers, and each shard's log ratio."""

    weights: sharding.Assignments
    routes: sharding.Routes
    log_ratios: Tensor
    kl: Tensor


def find_sites(
    network: keras.Model, distributions: Sequence[WeightDistribution], specs: Nest
) -> list[Site] | None:
    """One for each distribution, or None. `specs` are the inputs, of which only shapes are read."""
    owners = {
        id(weight): part for part, weights in _graph.weights_of(network) for weight in weights
    }
    parts = [owners[id(each.centres()[0])] for each in distributions]
    cutting = sum(type(part.layer) is not keras.layers.Dense for part in parts)
    shapes = [_backend.static_shape(leaf) for leaf in keras.tree.flatten(specs)]
    if cutting > _MOST_CUTTING_LAYERS or not all(part.in_graph for part in parts):
        return None
    if not all(shapes) or any(None in shape[1:] for shape in shapes):
        return None
    usage = trace_usage(network, keras.tree.map_structure(_one_blank_row, specs), training=True)
    sites = []
    for (layer, _, _), each in zip(parts, distributions, strict=True):
        own = set(map(id, _internals.own_weights(layer)))
        if layer not in usage.row_wise or not own.issuperset(map(id, each.centres())):
            return None
        is_dense = layer in usage.single_use and has_gaussian_weights(layer, each)
        sites.append(Site(layer, is_dense))
    return sites


def draw(
    distributions: Sequence[WeightDistribution],
    sites: Sequence[Site] | None,
    keys: Tensor,
    shards: int,
    sampling: str,
) -> Drawn:
    steps = [
        GaussianStep(each) if sampling != WEIGHTS and GaussianStep.applies_to(each) else each
        for each in distributions
    ]
    kls = [step.kl() for step in steps]
    weights: list[tuple[keras.Variable, Tensor]] = []
    routes, total = [], ops.zeros((shards,), "float32")
    if sites and shards > _MOST_CUTS and not all(site.is_dense for site in sites):
        sites = None
    for i, (each, step) in enumerate(zip(distributions, steps, strict=True)):
        route: _internals.Interceptor
        if not sites:
            values, log_ratios = step.sample(keys[i], shards)
            weights += zip(each.centres(), values, strict=True)
        elif sites[i].is_dense and sampling == LOCAL:
            noise = functools.partial(_backend.normal, keys[i])
            route = functools.partial(noisy_activations, sites[i].layer, step.moments(), noise)
            # No weights are drawn, so the log ratio's mean stands in for it.
            log_ratios = -ops.stop_gradient(kls[i])
        else:
            route, log_ratios = _sharded(sites[i], each.centres(), step, keys[i], shards)
        if sites:
            routes.append((sites[i].layer, route))
        total += log_ratios
    return Drawn(weights, routes, total, sum(kls))


def _sharded(
    site: Site,
    centres: Sequence[keras.Variable],
    step: GaussianStep | WeightDistribution,
    key: Tensor,
    shards: int,
) -> tuple[_internals.Interceptor, Tensor]:
    layer = site.layer
    is_wide = site.is_dense and shards > 1 and math.prod(layer.kernel.shape) >= _SMALLEST_FLIPPED
    if is_wide and isinstance(step, GaussianStep):
        flipped, log_ratios = Flipped.draw(step, key, shards)
        return functools.partial(flipped.outputs, layer), log_ratios
    values, log_ratios = step.sample(key, shards)
    if site.is_dense:
        return functools.partial(_batched_dense, layer, values), log_ratios
    draws = list(zip(centres, values, strict=True))
    return functools.partial(sharding.call_by_shard, layer, draws), log_ratios


def _batched_dense(
    layer: keras.layers.Dense,
    values: list[Tensor],
    _call: Callable[..., Tensor],
    inputs: Tensor,
    **_: Any,
) -> Tensor:
    kernels, *biases = values
    count, fan_in, units = kernels.shape
    sums = ops.matmul(ops.reshape(ops.cast(inputs, "float32"), (count, -1, fan_in)), kernels)
    for bias in biases:
        sums += bias[:, None]
    return layer.activation(ops.reshape(sums, (-1, units)))


def _one_blank_row(spec: Tensor) -> np.ndarray:
    dtype, shape = keras.backend.standardize_dtype(spec.dtype), (1, *spec.shape[1:])
    return np.full(shape, "") if dtype == "string" else np.zeros(shape, dtype)
