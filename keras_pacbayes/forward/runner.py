"""`Runner`, through which both training and certifying run a network with drawn weights."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import static_shape
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.progress import log_slower_path
from keras_pacbayes._support.text import some
from keras_pacbayes.forward.dense_noise import has_gaussian_weights
from keras_pacbayes.forward.rules import RULES, WEIGHTS, Drawn, Site, fastest_rule
from keras_pacbayes.network import graph
from keras_pacbayes.network.graph import Located
from keras_pacbayes.network.reference import Result, run_draws, run_merged, run_sharded
from keras_pacbayes.network.usage import Usage, trace_usage
from keras_pacbayes.weights.distribution import WeightDistribution
from keras_pacbayes.weights.gaussian_step import GaussianStep
from keras_pacbayes.weights.laws import Law

# Each layer cuts the batch up and joins it again. Past these, one loop around all is cheaper.
_MOST_CUTTING_LAYERS = 16
_MOST_CUTS = 16


class Runner:
    """Draws each layer's weights by the fastest rule that applies, and runs the network on them.

    Args:
        usage: how the network runs. Without it, only the reference rule applies.
        sampling: `WEIGHTS`, `SHARDS` or `LOCAL`.
        shards: the number of draws that share one pass, in which only the stochastic layers tell
            them apart. By default the whole network runs for each draw.
        summarise: draw through a `GaussianStep` wherever that applies.
    """

    def __init__(
        self,
        network: keras.Layer,
        distributions: Sequence[WeightDistribution] = (),
        usage: Usage | None = None,
        sampling: str = WEIGHTS,
        shards: int | None = None,
        summarise: bool = False,
    ) -> None:
        self.network, self.distributions = network, tuple(distributions)
        self.sites = []
        for each, part in zip(distributions, _owners(network, distributions), strict=True):
            is_dense = usage is not None and _is_dense(part.layer, each, usage)
            is_summarised = summarise and GaussianStep.applies_to(each)
            self.sites.append(Site(each, part.layer, is_dense, sampling, is_summarised, shards))
        self.rules = [fastest_rule(site) if usage else RULES[-1] for site in self.sites]

    @classmethod
    def for_training(
        cls,
        network: keras.Model,
        distributions: Sequence[WeightDistribution],
        specs: Nest,
        sampling: str,
        shards: int,
        updates_statistics: bool = False,
    ) -> "Runner":
        """In one pass if that is known to be right. Only the shapes of `specs` are read."""
        summarise = sampling != WEIGHTS
        if updates_statistics:
            obstacle: str | None = "it updates the statistics of BatchNormalization"
        elif not (obstacle := _tracing_obstacle(network, distributions, specs)):
            blank = keras.tree.map_structure(_one_blank_row, specs)
            usage = trace_usage(network, blank, training=True)
            if not (obstacle := _one_pass_obstacle(network, distributions, usage, shards)):
                return cls(network, distributions, usage, sampling, shards, summarise)
        log_slower_path(network.name, "trains with a pass for each shard", obstacle or "")
        return cls(network, distributions, summarise=summarise)

    def posteriors(self) -> list[Law]:
        """They hold tensors, so each trace needs its own."""
        return [
            GaussianStep(site.distribution) if site.is_summarised else site.distribution.law()
            for site in self.sites
        ]

    def draw(self, laws: Sequence[Law], keys: Tensor, count: int, rows: int | None = None) -> Drawn:
        """`count` draws from each distribution's law. Outside training, each meets `rows` rows."""
        parts = [
            rule.draw(site, laws[i], keys[i], count, rows)
            for i, (rule, site) in enumerate(zip(self.rules, self.sites, strict=True))
        ]
        return Drawn(
            sum((part.log_ratios for part in parts), ops.zeros((count,), "float32")),
            [pair for part in parts for pair in part.weights],
            [pair for part in parts for pair in part.routes],
            [entry for part in parts for entry in part.overrides],
        )

    def run(
        self,
        drawn: Drawn,
        groups: Nest,
        key: Tensor,
        training: bool = False,
        updatable: Sequence[keras.Variable] = (),
    ) -> Result:
        """Runs draw i on `groups[i]`. `key` seeds the network's own random layers."""
        if drawn.routes:
            return run_merged(self.network, drawn.routes, groups, key, training)
        weights, overrides = drawn.weights, drawn.overrides
        return run_draws(self.network, weights, groups, key, training, updatable, overrides)

    def run_batch(self, drawn: Drawn, inputs: Nest, key: Tensor, **options: Any) -> Result:
        """`run`, for a batch whose rows are dealt out to the draws in turn."""
        run = functools.partial(self.run, drawn, key=key, **options)
        return run_sharded(run, inputs, drawn.log_ratios.shape[0])


class TrainingRunners:
    """Keeps the results of `Runner.for_training` for one network, since tracing it is slow."""

    def __init__(self) -> None:
        self._known: dict[str, Runner] = {}

    def get(
        self, network: keras.Layer, drawn: Sequence[WeightDistribution], inputs: Nest, *options: Any
    ) -> Runner:
        shapes = [static_shape(leaf)[1:] for leaf in keras.tree.flatten(inputs)]
        if (case := repr((shapes, options))) not in self._known:
            self._known[case] = Runner.for_training(network, drawn, inputs, *options)
        return self._known[case]


def _owners(network: keras.Layer, distributions: Sequence[WeightDistribution]) -> list[Located]:
    owners = {id(weight): part for part, weights in graph.weights_of(network) for weight in weights}
    return [owners[id(each.centres()[0])] for each in distributions]


def _is_dense(layer: keras.Layer, distribution: WeightDistribution, usage: Usage) -> bool:
    return layer in usage.single_use and has_gaussian_weights(layer, distribution)


def _tracing_obstacle(
    network: keras.Model, distributions: Sequence[WeightDistribution], specs: Nest
) -> str | None:
    parts = _owners(network, distributions)
    if sum(type(part.layer) is not keras.layers.Dense for part in parts) > _MOST_CUTTING_LAYERS:
        return "many of its layers would have to cut the batch up"
    if hidden := [part.path for part in parts if not part.in_graph]:
        return f"it is not known which rows {some(hidden)} meets"
    shapes = [static_shape(leaf) for leaf in keras.tree.flatten(specs)]
    if not all(shapes) or any(None in shape[1:] for shape in shapes):
        return "its inputs vary in shape"
    return None


def _one_pass_obstacle(
    network: keras.Model, distributions: Sequence[WeightDistribution], usage: Usage, shards: int
) -> str | None:
    for (layer, path, _), each in zip(_owners(network, distributions), distributions, strict=True):
        own = set(map(id, keras_private.own_weights(layer)))
        if layer not in usage.row_wise or not own.issuperset(map(id, each.centres())):
            return f"{path!r} is not known to treat each row alone"
        if shards > _MOST_CUTS and not _is_dense(layer, each, usage):
            return f"{path!r} would have to be called for each of many shards"
    return None


def _one_blank_row(spec: Tensor) -> np.ndarray:
    dtype, shape = keras.backend.standardize_dtype(spec.dtype), (1, *spec.shape[1:])
    return np.full(shape, "") if dtype == "string" else np.zeros(shape, dtype)
