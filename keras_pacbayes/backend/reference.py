"""Running any layer on shards of a batch, each with its own draw, and how it uses its weights.

The layer's code runs unchanged while its variables read as the draw. That is right for tied,
reused, recurrent and subclassed layers alike, and is the reference for any faster path.
"""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._text import log_slower_path
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, graph, keras_private
from keras_pacbayes.backend.tensors import static_shape, to_tensors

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


def unmasked(inputs: Nest) -> Nest:
    """Undoes `masked`."""
    if not isinstance(inputs, Masked):
        return inputs
    keras_private.set_mask(*inputs)
    return inputs.values


def substituting() -> bool:
    """Whether an enclosing call has already chosen the weights."""
    return getattr(_state, "is_substituting", False)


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
    # An inner scope does not inherit the outer one's values, and JAX keeps all state there.
    values = {id(variable): (variable, backend.frozen(variable)) for variable in layer.variables}
    values.update((id(variable), (variable, value)) for variable, value in weights)
    live = set(map(id, updatable))
    norms = graph.layers_in(layer, keras.layers.BatchNormalization) if training else []
    frozen = [(norm, _in_inference_mode) for norm in norms if id(norm.moving_mean) not in live]
    with (
        keras_private.shadow([(_state, "is_substituting", True)]),
        keras_private.Substitution(values.values(), on_read, on_write),
        keras_private.intercept(frozen),
    ):
        outputs = layer(unmasked(inputs), training=training)
        updates = [variable.value for variable in updatable]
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
    if count == 1:
        single = run_one(keras.tree.map_structure(lambda leaf: leaf[0], stacked))
        return Result(*keras.tree.map_structure(lambda leaf: leaf[None], single))
    if obstacle := _vectorizing_obstacle(layer):
        log_slower_path(layer.name, "loops over its draws", obstacle)
        return Result(*backend.loop(run_one, stacked))
    return Result(*backend.vectorized_map(run_one, stacked))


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


def is_fully_traced(network: keras.Layer) -> bool:
    """On PyTorch, a user's layer may take a branch on other rows that a trace has not seen."""
    return backend.traces_every_branch or not graph.has_users_code(network)


def trace_usage(network: keras.Model, inputs: Nest, training: bool = False) -> Usage:
    first, second = (_usage(network, inputs, rows, training) for rows in TRACED_BATCH_SIZES)
    return replace(
        first,
        single_use=tuple(layer for layer in first.single_use if layer in second.single_use),
        row_wise=tuple(layer for layer in first.row_wise if layer in second.row_wise),
    )


def _usage(network: keras.Model, inputs: Nest, rows: int, training: bool) -> Usage:
    """From one trace with that many rows. The dictionaries are by `id`."""
    parts, own = graph.layers_of(network), set(map(id, network.variables))
    running: list[keras.Layer] = []
    shapes: dict[int, list[tuple[int | None, ...]]] = defaultdict(list)  # Of each call's output.
    readers: dict[int, set[int]] = defaultdict(set)
    written: list[keras.Variable] = []
    foreign: list[str] = []
    returned: list[tuple[int | None, ...]] = []

    def route(layer: keras.Layer, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        running.append(layer)
        try:
            outputs = call(*args, **kwargs)
        finally:
            running.pop()
        first = keras.tree.flatten(outputs)[:1]
        shapes[id(layer)] += [static_shape(leaf) for leaf in first if ops.is_tensor(leaf)]
        return outputs

    def on_read(variable: keras.Variable) -> None:
        if id(variable) not in own and variable.trainable:
            foreign.append(variable.path)
        if running:
            readers[id(variable)].add(id(running[-1]))

    def run(tensors: Nest) -> None:
        with keras_private.intercept((p.layer, functools.partial(route, p.layer)) for p in parts):
            result = run_with(network, [], tensors, training, (), written.append, on_read)
        returned[:] = map(static_shape, keras.tree.flatten(result.outputs))

    backend.trace(run, to_tensors(keras.tree.map_structure(lambda leaf: leaf[[0] * rows], inputs)))
    is_all_traced = is_fully_traced(network)
    row_wise = tuple(
        layer
        for layer, _, in_graph in parts
        if is_all_traced
        and in_graph
        and keras_private.is_stock(layer)
        and isinstance(layer, _ROW_WISE)
        if all(shape[:1] == (rows,) for shape in shapes[id(layer)])
        if all(readers[id(weight)] <= {id(layer)} for weight in layer.weights)
    )
    single_use = tuple(
        layer
        for layer in row_wise
        if type(layer) is keras.layers.Dense and not (layer.lora_enabled or layer.quantization_mode)
        if layer.compute_dtype == "float32" and shapes[id(layer)] == [(rows, layer.units)]
    )
    calls = [(part.layer, shape) for part in parts for shape in shapes[id(part.layer)]]
    return Usage(
        single_use,
        row_wise,
        written=tuple({id(variable): variable for variable in written}.values()),
        shared=frozenset(variable for variable, layers in readers.items() if len(layers) > 1),
        foreign=tuple(dict.fromkeys(foreign)),
        flops=sum(2 * _multiplying(layer) * _size(shape[:-1]) for layer, shape in calls) / rows,
        activations=sum(_size(shape) for _, shape in calls) / rows,
        outputs=max(sum(_size(shape[1:]) for shape in returned), 1),
    )


def _multiplying(layer: keras.Layer) -> int:
    """The number of its weights that multiply at each position."""
    quantized = [weight for weight in keras_private.own_weights(layer) if weight.dtype == "int8"]
    size = sum(_size(weight.shape) for weight in (*keras_private.own_parameters(layer), *quantized))
    return 0 if isinstance(layer, keras.layers.Embedding) else size


def _size(shape: Sequence[int | None]) -> int:
    return math.prod(length or 1 for length in shape)
