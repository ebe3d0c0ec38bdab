"""A low-rank update to the kernel of a Dense or EinsumDense layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import bases, keras_private
from keras_pacbayes._backend.keras_private import Untracked
from keras_pacbayes._support.aliases import Tensor

ADAPTABLE = (keras.layers.Dense, keras.layers.EinsumDense)


class KernelLayout(NamedTuple):
    """A kernel as a matrix: the axes that meet the input, then those of the output.

    Attributes:
        order: the kernel's axes in that sequence.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    order: tuple[int, ...]


def kernel_layout(layer: keras.Layer, path: str) -> KernelLayout:
    if layer.lora_enabled or layer.quantization_mode:
        raise ValueError(f"Layer {path!r} is quantized or has Keras's own LoRA. Use a plain one.")
    equation = getattr(layer, "equation", "...i,io->...o").replace(" ", "")
    given, kernel, result = equation.replace("->", ",").split(",")
    summed = "".join(axis for axis in given if axis in kernel)
    new = "".join(axis for axis in result if axis in kernel)
    kept = given.removesuffix(summed)
    if not (summed and new) or sorted(summed + new) != sorted(kernel) or kept + new != result:
        raise ValueError(
            f"Layer {path!r} computes {equation!r}, which is not a matrix product over the last "
            "axes of its input. Leave it out of `layers=`."
        )
    order = tuple(kernel.index(axis) for axis in summed + new)
    sizes = tuple(layer.kernel.shape[axis] for axis in order)
    return KernelLayout(sizes[: len(summed)], sizes[len(summed) :], order)


class Adapter(bases.Layer):
    """Adds `factor * dropout(x) @ down @ up` to its target's output, before the activation."""

    def __init__(
        self, target: keras.Layer, path: str, rank: int, factor: float, dropout: float
    ) -> None:
        super().__init__(name=f"lora.{path.replace('/', '.')}", dtype="float32", autocast=False)
        self._fixed = Untracked([target, kernel_layout(target, path)])
        self.factor = factor
        fan_in, fan_out = math.prod(self._layout.inputs), math.prod(self._layout.outputs)
        self.down = self.add_weight((fan_in, rank), "zeros", name="down")
        self.up = self.add_weight((rank, fan_out), "zeros", name="up")
        self._dropout = keras.layers.Dropout(dropout, dtype="float32")
        self.built = True

    @property
    def target(self) -> keras.Layer:
        return self._fixed.items[0]

    @property
    def _layout(self) -> KernelLayout:
        return self._fixed.items[1]

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return self.update(inputs, self.down.value[None], self.up.value[None], training)

    def update(self, inputs: Tensor, downs: Tensor, ups: Tensor, training: bool) -> Tensor:
        """With K stacked draws, the i-th of K equal parts of the batch meets draw i."""
        rows = ops.reshape(ops.cast(inputs, "float32"), (downs.shape[0], -1, downs.shape[1]))
        if training:
            rows = self._dropout(rows, training=True)
        update = ops.matmul(self.factor * ops.matmul(rows, downs), ups)
        leading = ops.shape(inputs)[: -len(self._layout.inputs)]
        return ops.reshape(update, (*leading, *self._layout.outputs))

    def route(
        self, training: bool, call: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Stands in for the target's `call`."""
        update = self(args[0] if args else kwargs["inputs"], training=training)
        activation = self.target.activation or keras.activations.linear

        def adapted(sums: Tensor) -> Tensor:
            return activation(sums + ops.cast(update, sums.dtype))

        with keras_private.shadow([(self.target, "activation", adapted)]):
            return call(*args, **kwargs)

    def merged_kernel(self, down: Tensor, up: Tensor) -> np.ndarray:
        down, up = np.asarray(down, np.float64), np.asarray(up, np.float64)
        # Unlike a matrix product, this rounds alike on every machine, and so keeps its digest.
        update = np.asarray(sum(map(np.outer, down.T, up))) * self.factor
        layout, kernel = self._layout, self.target.kernel.numpy()
        update = update.reshape(*layout.inputs, *layout.outputs).transpose(np.argsort(layout.order))
        return (kernel + update).astype(kernel.dtype)
