"""Running the layers that come before the first drawn weight once per row, not once per draw.

Whatever a network has computed before it first reads a drawn weight or a random seed cannot depend
on either. Those calls' outputs are kept, and the rest of the network runs with them replayed.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._text import first_cause, log_slower_path
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, bases, graph, keras_private, reference
from keras_pacbayes.backend.keras_private import Untracked
from keras_pacbayes.backend.outputs import rounding_tolerance
from keras_pacbayes.backend.reference import Assignments, Result, Routes, Usage, run_with
from keras_pacbayes.backend.tensors import as_array, static_shape, to_numpy, to_tensors
from keras_pacbayes.data.arrays import Batch

Call = tuple[tuple[int, int], ...]
"""For a call and each around it: the layer's id, and how often its caller has called it."""

_INPUTS: Call = ()
_RUNS_WHOLE = "runs its frozen layers again for each draw"


class _Value(NamedTuple):
    """A tensor to replay: leaf `position` of a call's outputs, or the mask of that leaf."""

    call: Call
    position: int
    is_mask: bool
    row_shape: tuple[Any, ...]
    dtype: str


class FrozenPart:
    """Turns rows into the features that `rest` takes. Made by `find_frozen_part`.

    Attributes:
        rest: a layer that gives the network's outputs.
        usage: that of `rest`.
        row_size: the number of values in a row's features.
    """

    def __init__(
        self, network: keras.Model, drawn: Sequence[keras.Variable], inputs: Nest, batch_size: int
    ) -> None:
        structures, values = _replayable(network, drawn, inputs)

        def blanks(kept: Sequence[_Value]) -> list[np.ndarray]:
            return [np.zeros((2, *value.row_shape), value.dtype) for value in kept]

        whole = _Rest(network, structures, values, values)
        used = backend.used_arguments(
            lambda given: run_with(whole, [], given)[:2], [*map(ops.array, blanks(values))]
        )
        kept = [value for value, is_used in zip(values, used, strict=True) if is_used]

        def features(rows: Nest) -> list[Tensor]:
            outputs = _frozen_outputs(network, drawn, rows)
            return [_tensors(outputs[value.call])[value.position, value.is_mask] for value in kept]

        self._features = backend.compiled(features, network.variables)
        self._batch_size = batch_size
        self.rest = _Rest(network, structures, values, kept)
        self.row_size = sum(blank[0].size for blank in blanks(kept))
        usage = reference.trace_usage(self.rest, blanks(kept))
        self.usage = replace(usage, activations=usage.activations + self.row_size)

    def __call__(self, inputs: Nest) -> list[np.ndarray]:
        batches = Batch(inputs, None).slices(self._batch_size)
        parts = [to_numpy(self._features(to_tensors(batch.x))) for batch in batches]
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


def find_frozen_part(
    network: keras.Model, draw: Assignments, inputs: Nest, usage: Usage
) -> FrozenPart | None:
    """None unless it saves work, and gives the network's own outputs for `draw` on `inputs`."""
    if not reference.is_fully_traced(network):
        log_slower_path(network.name, _RUNS_WHOLE, "a trace may miss branches of its own layers")
        return None
    drawn = [variable for variable, _ in draw]
    count = len(keras.tree.flatten(inputs)[0])
    inputs, order = _take(inputs, np.arange(4) % count), np.array([3, 1, 2])
    try:
        if not _has_frozen_start(network, drawn, inputs):
            return None
        part = FrozenPart(network, drawn, inputs, usage.batch_size)
        replayed = run_with(part.rest, draw, to_tensors(_take(part(inputs), order)))
    except Exception as error:  # Users' layers may share tensors in ways that a replay breaks.
        log_slower_path(network.name, _RUNS_WHOLE, f"a replay fails: {first_cause(error)[:-1]}")
        return None
    direct = run_with(network, draw, to_tensors(_take(inputs, order)))
    if _agree(replayed, direct, rounding_tolerance(network)):
        return part
    log_slower_path(network.name, _RUNS_WHOLE, "a replay gives other outputs")
    return None


class _Rest(bases.Layer):
    """Takes the `kept` values. The others are zeros, which the compiler drops as unused."""

    only_wraps = True

    def __init__(
        self,
        network: keras.Model,
        structures: dict[Call, Nest],
        values: Sequence[_Value],
        kept: Sequence[_Value],
    ) -> None:
        super().__init__(name="rest", dtype="float32", autocast=False)
        self.network = network
        self._replay = Untracked([structures, values, kept])
        self.built = True

    def call(self, features: list[Tensor], training: bool = False) -> Nest:
        structures, values, kept = self._replay.items
        given, rows = dict(zip(kept, features, strict=True)), ops.shape(features[0])[0]

        def replayed(call: Call) -> Nest:
            leaves: list[Tensor] = []
            for value in (value for value in values if value.call == call):
                if value in given:
                    tensor = ops.cast(given[value], value.dtype)
                else:
                    tensor = ops.zeros((rows, *value.row_shape), value.dtype)
                if value.is_mask:
                    keras_private.set_mask(leaves[-1], tensor)
                else:
                    leaves.append(tensor)
            return keras.tree.pack_sequence_as(structures[call], leaves)

        with _routed(self.network, lambda c, _, run: replayed(c) if c in structures else run()):
            return self.network(replayed(_INPUTS), training=training)

    def routes_for_draws(self, draws: Assignments) -> Routes | None:
        return getattr(self.network, "routes_for_draws", lambda _: None)(draws)


@contextlib.contextmanager
def _routed(
    network: keras.Model, handle: Callable[[Call, keras.Layer, Callable[[], Nest]], Nest]
) -> Iterator[None]:
    stack: list[tuple[Call, Counter[int]]] = [((), Counter())]

    def route(layer: keras.Layer, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        caller, counts = stack[-1]
        counts[id(layer)] += 1
        stack.append(((*caller, (id(layer), counts[id(layer)])), Counter()))
        try:
            return handle(stack[-1][0], layer, lambda: call(*args, **kwargs))
        finally:
            stack.pop()

    layers = graph.layers_in(network)
    with keras_private.intercept((layer, functools.partial(route, layer)) for layer in layers):
        yield


def _frozen_outputs(
    network: keras.Model, drawn: Sequence[keras.Variable], inputs: Nest
) -> dict[Call, Nest]:
    """The inputs, and the outputs of the calls that end before anything random is read."""
    random = set(map(id, [*drawn, *graph.seed_states(network)]))
    outputs = {_INPUTS: inputs}

    def note(call: Call, _: keras.Layer, run: Callable[[], Nest]) -> Nest:
        outputs[call] = run()
        return outputs[call]

    def stop_at_draw(variable: keras.Variable) -> None:
        if id(variable) in random:
            raise keras_private.Stop

    with contextlib.suppress(keras_private.Stop), _routed(network, note):
        run_with(network, [], inputs, on_read=stop_at_draw)
    return outputs


def _has_frozen_start(network: keras.Model, drawn: Sequence[keras.Variable], inputs: Nest) -> bool:
    not_frozen = set(map(id, drawn))
    costly = {
        id(layer)
        for layer in graph.layers_in(network)
        if any(id(weight) not in not_frozen for weight in keras_private.own_parameters(layer))
        and not isinstance(layer, keras.layers.Embedding)
    }
    calls: list[Call] = []
    if costly:
        tensors = to_tensors(inputs)
        backend.trace(lambda x: calls.extend(_frozen_outputs(network, drawn, x)), tensors)
    return any(call[-1][0] in costly for call in calls if call)


def _replayable(
    network: keras.Model, drawn: Sequence[keras.Variable], inputs: Nest
) -> tuple[dict[Call, Nest], list[_Value]]:
    """The outermost frozen calls whose outputs all have one row per example."""
    structures: dict[Call, Nest] = {}

    def described(rows: int) -> dict[Call, list[_Value]]:
        found = {}

        def describe(tensors: Nest) -> None:
            for call, outputs in _frozen_outputs(network, drawn, tensors).items():
                leaves = _tensors(outputs)
                shapes = [static_shape(t) if ops.is_tensor(t) else () for t in leaves.values()]
                if all(shape[:1] == (rows,) and None not in shape for shape in shapes):
                    structures[call] = keras.tree.map_structure(lambda _: 0, outputs)
                    found[call] = [
                        _Value(call, *place, shape[1:], keras.backend.standardize_dtype(t.dtype))
                        for (place, t), shape in zip(leaves.items(), shapes, strict=True)
                    ]

        backend.trace(describe, to_tensors(_take(inputs, slice(rows))))
        return found

    first, second = map(described, reference.TRACED_BATCH_SIZES)
    steady = {call for call in first if first[call] == second.get(call)}
    outermost = [
        call
        for call in first
        if call in steady and not any(call[:depth] in steady for depth in range(1, len(call)))
    ]
    values = [value for call in outermost for value in first[call]]
    return {call: structures[call] for call in outermost}, values


def _tensors(outputs: Nest) -> dict[tuple[int, bool], Tensor]:
    """By flat position and whether it is a mask. Each mask follows its tensor."""
    found = {}
    for position, leaf in enumerate(keras.tree.flatten(outputs)):
        found[position, False] = leaf
        if ops.is_tensor(leaf) and (mask := keras_private.get_mask(leaf)) is not None:
            found[position, True] = mask
    return found


def _take(arrays: Nest, rows: Any) -> Nest:
    return keras.tree.map_structure(lambda leaf: leaf[rows], arrays)


def _agree(first: Result, second: Result, tolerance: float) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        a, b = as_array(a, np.float64), as_array(b, np.float64)
        return a.shape == b.shape and bool(np.abs(a - b).max() <= tolerance * np.abs(b).max())

    leaves = [keras.tree.flatten(result[:2]) for result in (first, second)]
    return first.masks.keys() == second.masks.keys() and all(map(close, *leaves))
