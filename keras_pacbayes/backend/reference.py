"""Running any layer on shards of a batch, each with its own draw, and how it uses its weights."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, graph, keras_private
from keras_pacbayes.backend.tensors import static_shape, to_tensors
from keras_pacbayes.data.census import log_slower_path

Assignments = Sequence[tuple[keras.Variable, Tensor]]
Routes = Sequence[tuple[keras.Layer, keras_private.Interceptor]]
Overrides = Sequence[tuple[keras.Layer, keras_private.Interceptor, Tensor]]

_state = threading.local()

# Two sizes, so that an axis cannot pass for the batch by having its length.
TRACED_BATCH_SIZES = (2, 3)

_ACTIVATIONS_PER_BATCH = 2**25
_LARGEST_BATCH = 4096
_ACCELERATOR_FACTOR = 16

_ROW_WISE = tuple(
    getattr(keras.layers, name)
    for name in (
        *("Dense", "Embedding", "Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose"),
        *("DepthwiseConv2D", "SeparableConv2D"),
        *("BatchNormalization", "LayerNormalization", "GroupNormalization"),
    )
)


# Running any layer on shards of a batch, each shard with its own draw of the weights. The layer's
# code runs unchanged while its variables read as the draw. That is right for tied, reused,
# recurrent and subclassed layers alike, and is the reference for any faster path.


class Result(NamedTuple):
    """A layer's outputs, their Keras masks by flat position, and the weights it tried to write."""

    outputs: Nest
    masks: dict[int, Tensor]
    updates: list[Tensor]

    def with_masks(self) -> Nest:
        leaves = keras.tree.flatten(self.outputs)
        for position, mask in self.masks.items():
            keras_private.set_mask(leaves[position], mask)
        return self.outputs


class Masked(NamedTuple):
    """An input with its Keras mask, which cutting it into shards would lose."""

    values: Tensor
    mask: Tensor


def masked(inputs: Nest) -> Nest:
    mask = None if keras.tree.is_nested(inputs) else keras_private.get_mask(inputs)
    return inputs if mask is None else Masked(inputs, mask)


def substituting() -> bool:
    """Whether an enclosing call has already chosen the weights."""
    return getattr(_state, "depth", 0) > 0


def run_with(
    layer: keras.Layer,
    weights: Assignments,
    inputs: Nest,
    training: bool = False,
    updatable: Sequence[keras.Variable] = (),
    on_write: Callable[[keras.Variable], None] | None = None,
    on_read: Callable[[keras.Variable], None] | None = None,
) -> Result:
    """Calls `layer` with other values for some variables, and changes none of its state.

    BatchNormalization runs in inference mode unless its statistics are among `updatable`.
    """
    if isinstance(inputs, Masked):
        keras_private.set_mask(*inputs)
        inputs = inputs.values
    # An inner scope does not inherit the outer one's values, and JAX keeps all state there.
    values = {id(variable): (variable, variable.value) for variable in layer.variables}
    values.update((id(variable), (variable, value)) for variable, value in weights)
    frozen = _frozen_batch_norms(layer, updatable) if training else []
    _state.depth = getattr(_state, "depth", 0) + 1
    try:
        with keras_private.Substitution(values.values(), on_read, on_write):
            with keras_private.intercept((norm, _in_inference_mode) for norm in frozen):
                outputs = layer(inputs, training=training)
            updates = [variable.value for variable in updatable]
    finally:
        _state.depth -= 1
    return Result(outputs, masks_of(outputs), updates)


def masks_of(outputs: Nest) -> dict[int, Tensor]:
    masks = enumerate(map(keras_private.get_mask, keras.tree.flatten(outputs)))
    return {position: mask for position, mask in masks if mask is not None}


def run_draws(
    layer: keras.Layer,
    draws: Assignments,
    inputs: Nest,
    key: Tensor,
    training: bool = False,
    updatable: Sequence[keras.Variable] = (),
    overrides: Overrides = (),
) -> Result:
    """Runs draw i on `inputs[i]` for every i. All results are stacked along the same axis.

    Args:
        draws: variables with their stacked draws.
        key: seeds the layer's own random generators, differently for each draw.
        overrides: layers to compute by another function, each with a stacked tensor whose i-th
            entry that function receives first.
    """
    count = keras.tree.flatten(inputs)[0].shape[0]
    seeds = graph.seed_states(layer)
    can_merge = hasattr(layer, "routes_for_draws") and not (overrides or updatable)
    routes = layer.routes_for_draws(draws) if can_merge else None
    if routes:
        return run_merged(layer, routes, inputs, key, training)
    if seeds:
        keys = ops.reshape(backend.split_key(key, count * len(seeds)), (-1, count, 2))
        draws = [*draws, *((seed, ops.cast(keys[i], seed.dtype)) for i, seed in enumerate(seeds))]

    def run_one(entry: tuple[Nest, list[Tensor], list[Tensor]]) -> tuple[Any, ...]:
        rows, values, extras = entry
        weights = [(variable, value) for (variable, _), value in zip(draws, values, strict=True)]
        interceptors = [
            (target, functools.partial(function, extra))
            for (target, function, _), extra in zip(overrides, extras, strict=True)
        ]
        with keras_private.intercept(interceptors):
            return (*run_with(layer, weights, rows, training, updatable),)

    stacked = (inputs, [value for _, value in draws], [extra for _, _, extra in overrides])
    return Result(*_map_draws(run_one, stacked, layer))


def _map_draws(function: Callable[[Nest], Nest], stacked: Nest, layer: keras.Layer) -> Nest:
    """Applies `function` along the first axis: as batched operations, or as a loop in the graph."""
    if keras.tree.flatten(stacked)[0].shape[0] == 1:
        single = function(keras.tree.map_structure(lambda leaf: leaf[0], stacked))
        return keras.tree.map_structure(lambda leaf: leaf[None], single)
    if obstacle := _vectorizing_obstacle(layer):
        log_slower_path(layer.name, "loops over its draws", obstacle)
        return ops.map(function, stacked)
    return backend.vectorized_map(function, stacked)


def run_merged(
    layer: keras.Layer, routes: Routes, inputs: Nest, key: Tensor, training: bool
) -> Result:
    """One pass over the rows of all draws, for a layer whose `routes` tell the draws apart."""
    seeds = graph.seed_states(layer)
    leading = ops.shape(keras.tree.flatten(inputs)[0])[:2]
    keys = backend.split_key(key, len(seeds) + 1)
    states = [(seed, ops.cast(keys[i], seed.dtype)) for i, seed in enumerate(seeds)]
    with keras_private.intercept(routes):
        result = run_with(layer, states, keras.tree.map_structure(flattened, inputs), training)
    outputs, masks = keras.tree.map_structure(
        lambda leaf: ops.reshape(leaf, (*leading, *ops.shape(leaf)[1:])), result[:2]
    )
    return Result(outputs, masks, [])


def flattened(stacked: Tensor) -> Tensor:
    """Joins the axis of the draws with that of the rows."""
    return ops.reshape(stacked, (-1, *ops.shape(stacked)[2:]))


def run_sharded(run_groups: Callable[[Nest], Result], inputs: Nest, count: int) -> Result:
    """Runs a batch of any size with row r in group r mod `count`, as `run_draws` takes groups."""
    rows = ops.shape(keras.tree.flatten(inputs)[0])[0]
    per_shard = (rows + count - 1) // count
    # Wrapping around pads the last shards with real rows, whose outputs are dropped below.
    layout = ops.transpose(ops.reshape(ops.arange(per_shard * count) % rows, (-1, count)))

    def join(stacked: Tensor) -> Tensor:
        return flattened(ops.swapaxes(stacked, 0, 1))[:rows]

    result = run_groups(keras.tree.map_structure(lambda a: ops.take(a, layout, axis=0), inputs))
    outputs, masks = keras.tree.map_structure(join, (result.outputs, result.masks))
    return Result(outputs, masks, [ops.mean(update, axis=0) for update in result.updates])


def call_by_shard(
    layer: keras.Layer, draws: Assignments, call: Callable[..., Tensor], inputs: Tensor, **more: Any
) -> Tensor:
    """A route for a layer without sublayers: draw k meets the k-th of equal parts of the batch."""
    count, drawn = draws[0][1].shape[0], {id(variable) for variable, _ in draws}
    fixed = [variable for variable in layer.variables if id(variable) not in drawn]
    variables = [*(variable for variable, _ in draws), *fixed]
    tensors = {"inputs": inputs, **{name: v for name, v in more.items() if ops.is_tensor(v)}}

    @backend.traced_once
    def one_shard(values: list[Tensor], parts: list[Tensor]) -> Tensor:
        with keras_private.Substitution(zip(variables, values, strict=True)):
            return call(**{**more, **dict(zip(tensors, parts, strict=True))})

    weights = zip(*(ops.unstack(values) for _, values in draws), strict=True)
    parts = zip(*(ops.split(tensor, count) for tensor in tensors.values()), strict=True)
    shared = [backend.read(variable) for variable in fixed]
    return ops.concatenate(
        [one_shard([*own, *shared], [*part]) for own, part in zip(weights, parts, strict=True)]
    )


def shard_membership(rows: Tensor, count: int) -> Tensor:
    """A (rows, count) matrix with a 1 where `run_sharded` puts that row in that shard."""
    return ops.one_hot(ops.arange(rows) % count, count, dtype="float32")


def _in_inference_mode(call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return call(*args, **{**kwargs, "training": False})


def _frozen_batch_norms(layer: keras.Layer, updatable: Iterable[keras.Variable]) -> list[Any]:
    live = set(map(id, updatable))
    norms = graph.layers_in(layer, keras.layers.BatchNormalization)
    return [norm for norm in norms if id(norm.moving_mean) not in live]


def _vectorizing_obstacle(network: keras.Layer) -> str | None:
    """None if all operations are known to batch over draws. A loop is right for any layer."""
    layers = graph.layers_in(network)
    for layer in layers:
        is_ours = type(layer).__module__.startswith("keras_pacbayes.")
        is_known = is_ours or keras_private.is_stock(layer)
        if not is_known or isinstance(layer, keras.layers.RNN | keras.layers.Lambda):
            return f"layer {layer.name!r} may not batch over them"
        if any(getattr(spec, "dtype", None) == "string" for spec in getattr(layer, "inputs", ())):
            return "it takes text"
    if sum(hasattr(layer, "kernel_size") for layer in layers) > backend.most_batched_convolutions():
        return "its convolutions are faster that way"
    return None


@dataclass(frozen=True)
class Usage:
    """What a trace of the network showed.

    Attributes:
        single_use: the Dense layers whose weights each meet an example exactly once.
        row_wise: the layers that keep their weights to themselves and treat each row alone.
        written: the variables that a prediction assigns to.
        shared: the ids of the variables that several layers read.
        foreign: the names of weights that it reads but does not own.
        flops: roughly, the floating-point operations per row.
        activations: roughly, the numbers computed per row.
        outputs: the numbers returned per row.
    """

    single_use: tuple[keras.layers.Dense, ...]
    row_wise: tuple[keras.Layer, ...]
    written: tuple[keras.Variable, ...]
    shared: frozenset[int]
    foreign: tuple[str, ...]
    flops: float
    activations: float
    outputs: int

    @property
    def batch_size(self) -> int:
        room = _ACTIVATIONS_PER_BATCH * (_ACCELERATOR_FACTOR if backend.has_accelerator() else 1)
        return int(np.clip(room // max(self.activations, 1), 1, _LARGEST_BATCH))

    def independent_batch_size(self, wanted: int | None = None) -> int:
        """Rows of one batch could share a layer's own noise, and would not be independent."""
        return 1 if self.written else wanted or self.batch_size


def trace_usage(network: keras.Model, inputs: Nest, training: bool = False) -> Usage:
    first, second = (_Trace(network, inputs, rows, training) for rows in TRACED_BATCH_SIZES)
    layers = [layer for layer, _, in_graph in graph.layers_of(network) if in_graph]
    return Usage(
        tuple(layer for layer in layers if first.uses_once(layer) and second.uses_once(layer)),
        tuple(layer for layer in layers if first.is_row_wise(layer) and second.is_row_wise(layer)),
        tuple(first.written.values()),
        first.shared(),
        tuple(first.foreign),
        first.flops,
        first.activations,
        first.outputs,
    )


class _Trace:
    def __init__(self, network: keras.Model, inputs: Nest, rows: int, training: bool) -> None:
        self.written: dict[int, keras.Variable] = {}
        self.flops = self.activations = 0.0
        self.outputs = 1
        self.foreign: dict[str, None] = {}
        self._own = set(map(id, network.variables))
        self._rows = rows
        self._running: list[keras.Layer] = []
        self._output_shapes: dict[int, list[Sequence[int | None]]] = defaultdict(list)
        self._readers: dict[int, set[int]] = defaultdict(set)
        layers = graph.layers_in(network)

        def run(tensors: Nest) -> None:
            routes = ((layer, functools.partial(self._call, layer)) for layer in layers)
            with keras_private.intercept(routes):
                result = run_with(network, [], tensors, training, (), self._write, self._read)
            shapes = map(static_shape, keras.tree.flatten(result.outputs))
            self.outputs = max(sum(math.prod(n or 1 for n in shape[1:]) for shape in shapes), 1)

        repeated = keras.tree.map_structure(lambda leaf: leaf[[0] * rows], inputs)
        backend.trace(run, to_tensors(repeated))

    def shared(self) -> frozenset[int]:
        return frozenset(variable for variable, layers in self._readers.items() if len(layers) > 1)

    def uses_once(self, layer: keras.Layer) -> bool:
        return (
            type(layer) is keras.layers.Dense
            and not (layer.lora_enabled or layer.quantization_mode)
            and layer.compute_dtype == "float32"
            and self._output_shapes[id(layer)] == [(self._rows, layer.units)]
            and self.is_row_wise(layer)
        )

    def is_row_wise(self, layer: keras.Layer) -> bool:
        return (
            keras_private.is_stock(layer)
            and isinstance(layer, _ROW_WISE)
            and all(shape[:1] == (self._rows,) for shape in self._output_shapes[id(layer)])
            and all(self._readers[id(weight)] <= {id(layer)} for weight in layer.weights)
        )

    def _call(
        self, layer: keras.Layer, call: Callable[..., Nest], *args: Any, **kwargs: Any
    ) -> Nest:
        self._running.append(layer)
        try:
            outputs = call(*args, **kwargs)
        finally:
            self._running.pop()
        for leaf in keras.tree.flatten(outputs)[:1]:
            if keras.ops.is_tensor(leaf):
                self._count(layer, static_shape(leaf))
        return outputs

    def _count(self, layer: keras.Layer, shape: tuple[int | None, ...]) -> None:
        self._output_shapes[id(layer)].append(shape)
        positions = math.prod(size or 1 for size in shape[:-1]) / self._rows
        self.activations += math.prod(size or 1 for size in shape) / self._rows
        if not isinstance(layer, keras.layers.Embedding):
            quantized = [w for w in keras_private.own_weights(layer) if w.dtype == "int8"]
            weights = [*keras_private.own_parameters(layer), *quantized]
            self.flops += 2 * sum(math.prod(weight.shape) for weight in weights) * positions

    def _read(self, variable: keras.Variable) -> None:
        if id(variable) not in self._own and variable.trainable:
            self.foreign[variable.path] = None
        if self._running:
            self._readers[id(variable)].add(id(self._running[-1]))

    def _write(self, variable: keras.Variable) -> None:
        self.written[id(variable)] = variable
