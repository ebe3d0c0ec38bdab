"""`Runner`, through which both training and certifying run a network with drawn weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._text import log_slower_path, some
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, graph, keras_private, reference
from keras_pacbayes.backend.attack import Threat, perturbed
from keras_pacbayes.backend.graph import Located
from keras_pacbayes.backend.reference import Result, Usage
from keras_pacbayes.backend.tensors import static_shape, to_numpy, to_tensors
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.guarantees.predictor import Outputs
from keras_pacbayes.models.distribution import Law, WeightDistribution, sample_together
from keras_pacbayes.models.rules import (
    WEIGHTS,
    Drawn,
    GaussianStep,
    Ready,
    Site,
    fastest_rule,
    is_drawn_together,
    whole,
)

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
        self.rules = [fastest_rule(site) if usage else whole for site in self.sites]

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
        found: Usage | str = "it updates the statistics of BatchNormalization"
        if not updates_statistics:
            found = _usage_or_obstacle(network, distributions, specs, shards)
        if isinstance(found, Usage):
            return cls(network, distributions, found, sampling, shards, summarise)
        log_slower_path(network.name, "trains with a pass for each shard", found)
        return cls(network, distributions, summarise=summarise)

    def draw_posteriors(self, keys: Tensor, count: int) -> tuple[Drawn, Tensor]:
        """The draws of a training step, and the KL."""
        pairs = enumerate(zip(self.sites, self.rules, strict=True))
        small = [i for i, (site, rule) in pairs if is_drawn_together(site, rule)]
        laws: dict[int, Law] = {}
        log_ratios = kl = 0.0
        if small:
            group = [self.distributions[i] for i in small]
            draws, log_ratios, kl = sample_together(group, keys[small[0]], count)
            laws = dict(zip(small, map(Ready, draws), strict=True))
        every = [laws.get(i) or _posterior(site) for i, site in enumerate(self.sites)]
        drawn = self.draw(every, keys, count)
        kl = sum((law.kl() for law in every), kl)
        return drawn._replace(log_ratios=drawn.log_ratios + log_ratios), kl

    def draw(self, laws: Sequence[Law], keys: Tensor, count: int, rows: int | None = None) -> Drawn:
        """`count` draws from each distribution's law. Outside training, each meets `rows` rows."""
        parts = [
            rule(site, laws[i], keys[i], count, rows)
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
        network, (_, weights, routes, overrides) = self.network, drawn
        if routes:
            return reference.run_merged(network, routes, groups, key, training)
        return reference.run_draws(network, weights, groups, key, training, updatable, overrides)

    def run_batch(self, drawn: Drawn, inputs: Nest, key: Tensor, **options: Any) -> Result:
        """`run`, for a batch whose rows are dealt out to the draws in turn."""
        run = functools.partial(self.run, drawn, key=key, **options)
        return reference.run_sharded(run, inputs, drawn.log_ratios.shape[0])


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


class Evaluator:
    """Runs groups of rows, each with a fresh draw from `laws`, and under attack if need be.

    A call with a single group may also bring values for the `given` variables.
    """

    def __init__(
        self,
        runner: Runner,
        laws: Sequence[Law] = (),
        given: Sequence[keras.Variable] = (),
        threat: Threat | None = None,
    ) -> None:
        self._runner, self._laws, self._given, self._threat = runner, laws, given, threat
        owners = [runner.network, *runner.distributions]
        self.variables = list({id(v): v for owner in owners for v in owner.variables}.values())
        self._forward = backend.compiled(self.forward, self.variables)
        self._slope = backend.compiled(self._traced_slope, self.variables)
        self._by_rows: dict[int, Callable[..., Nest]] = {}

    def __call__(
        self, rows: Batch, noise: np.random.Generator, values: Sequence[Tensor] = (), count: int = 1
    ) -> Outputs:
        """Cuts `rows` into `count` groups of equal size."""
        key = backend.new_key(noise)
        if self._threat:
            slope = functools.partial(self.slope, self._threat.classes(rows.y), values, key, count)
            rows = rows._replace(x=perturbed(self._threat.attack, rows.x, slope, noise))
        return Outputs(*to_numpy(self._forward(to_tensors(rows.grouped(count)), [*values], key)))

    def in_batches(
        self, rows: Batch, size: int, noise: np.random.Generator, values: Sequence[Tensor]
    ) -> Outputs:
        parts = [self(part, noise, values) for part in rows.slices(size)]
        return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

    def each_on_all(
        self, rows: Batch, stacked: Sequence[Tensor], noise: np.random.Generator
    ) -> Outputs:
        """Several draws' values on the same few rows, in one call. The first draw's come first."""
        count, size = stacked[0].shape[0], 2 ** (rows.size - 1).bit_length()  # Few to compile.
        if size not in self._by_rows:
            self._by_rows[size] = backend.compiled(self._forward_stacked, self.variables)
        padded = rows.take(np.tile(np.resize(np.arange(rows.size), size), count))
        groups, real = to_tensors(padded.grouped(count)), np.arange(count * size) % size < rows.size
        found = to_numpy(self._by_rows[size](groups, [*stacked], backend.new_key(noise)))
        return Outputs(*keras.tree.map_structure(lambda leaf: leaf[real], found))

    def forward(self, groups: Nest, values: Sequence[Tensor], key: Tensor) -> tuple[Nest, Nest]:
        """On tensors shaped (groups, rows, ...). The outputs and masks have those axes joined."""
        return self._forward_stacked(groups, [value[None] for value in values], key)

    def _forward_stacked(self, groups: Nest, values: Sequence[Tensor], key: Tensor) -> Any:
        count, rows = keras.tree.flatten(groups)[0].shape[:2]
        keys = backend.split_key(key, len(self._laws) + 1) if self._laws else key[None]
        drawn = self._runner.draw(self._laws, keys, count, rows)
        drawn = drawn._replace(weights=[*drawn.weights, *zip(self._given, values, strict=True)])
        result = self._runner.run(drawn, groups, keys[-1])
        return keras.tree.map_structure(reference.flattened, (result.outputs, result.masks))

    def slope(
        self, classes: np.ndarray, values: Sequence[Tensor], key: Tensor, count: int, x: np.ndarray
    ) -> np.ndarray:
        """The gradient in `x` along which the threat attacks."""
        groups, classes = to_tensors((Batch(x, None).grouped(count), classes))
        return to_numpy(self._slope(groups, classes, [*values], key)).reshape(x.shape)

    def _traced_slope(
        self, groups: Tensor, classes: Tensor, values: list[Tensor], key: Tensor
    ) -> Tensor:
        assert self._threat is not None
        log_odds = functools.partial(self._threat.rule.log_odds, classes)
        return backend.gradient(
            lambda x: -ops.sum(log_odds(self.forward(x, values, key)[0])), groups
        )


def _posterior(site: Site) -> Law:
    """It holds tensors, so each trace needs its own."""
    return GaussianStep(site.distribution) if site.is_summarised else site.distribution.law()


def _owners(network: keras.Layer, distributions: Sequence[WeightDistribution]) -> list[Located]:
    owners = {id(weight): part for part, weights in graph.weights_of(network) for weight in weights}
    return [owners[id(each.centres()[0])] for each in distributions]


def _is_dense(layer: keras.Layer, distribution: WeightDistribution, usage: Usage) -> bool:
    """Whether all its weights are drawn, independently from a Gaussian, and meet a row once."""
    is_all = list(map(id, distribution.centres())) == list(map(id, layer.weights))
    return layer in usage.single_use and is_all and distribution.is_mean_field_gaussian


def _usage_or_obstacle(
    network: keras.Model, distributions: Sequence[WeightDistribution], specs: Nest, shards: int
) -> Usage | str:
    """How the network runs in training, or else why its shards cannot share one pass."""
    parts = _owners(network, distributions)
    if sum(type(part.layer) is not keras.layers.Dense for part in parts) > _MOST_CUTTING_LAYERS:
        return "many of its layers would have to cut the batch up"
    if hidden := [part.path for part in parts if not part.in_graph]:
        return f"it is not known which rows {some(hidden)} meets"
    shapes = [static_shape(leaf) for leaf in keras.tree.flatten(specs)]
    if not all(shapes) or any(None in shape[1:] for shape in shapes):
        return "its inputs vary in shape"
    blank = keras.tree.map_structure(_one_blank_row, specs)
    usage = reference.trace_usage(network, blank, training=True)
    for (layer, path, _), each in zip(parts, distributions, strict=True):
        own = set(map(id, keras_private.own_weights(layer)))
        if layer not in usage.row_wise or not own.issuperset(map(id, each.centres())):
            return f"{path!r} is not known to treat each row alone"
        if shards > _MOST_CUTS and not _is_dense(layer, each, usage):
            return f"{path!r} would have to be called for each of many shards"
    return usage


def _one_blank_row(spec: Tensor) -> np.ndarray:
    dtype, shape = keras.backend.standardize_dtype(spec.dtype), (1, *spec.shape[1:])
    return np.full(shape, "") if dtype == "string" else np.zeros(shape, dtype)
