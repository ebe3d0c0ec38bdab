"""How a network uses its weights: what a row costs, and where noise may move to activations."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import backend, keras_private
from keras_pacbayes._backend.tensors import static_shape, to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import run_with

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
