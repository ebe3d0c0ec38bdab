"""The kernel of a Dense or EinsumDense layer as a matrix, in floats or in int8."""

import math

import keras
import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.network.reference import Assignments

ADAPTABLE = (keras.layers.Dense, keras.layers.EinsumDense)

_LARGEST_INT8 = 127


class Kernel:
    """Rows are the axes that meet the input, and columns those of the output.

    With NumPy as `xp` its arithmetic is float64, which rounds alike on every machine.
    """

    def __init__(self, layer: keras.Layer, path: str) -> None:
        if layer.lora_enabled or layer.quantization_mode not in (None, "int8"):
            raise ValueError(
                f"Layer {path!r} has Keras's own LoRA, or is quantized to another type than int8. "
                "Use a plain or an int8 one."
            )
        equation = getattr(layer, "equation", "...i,io->...o").replace(" ", "")
        given, kernel, result = equation.replace("->", ",").split(",")
        summed = "".join(axis for axis in given if axis in kernel)
        new = "".join(axis for axis in result if axis in kernel)
        kept = given.removesuffix(summed)
        if not (summed and new) or sorted(summed + new) != sorted(kernel) or kept + new != result:
            raise ValueError(
                f"Layer {path!r} computes {equation!r}, which is not a matrix product over the "
                "last axes of its input. Leave it out of `layers=`."
            )
        self.layer = layer
        self._order = tuple(kernel.index(axis) for axis in summed + new)
        sizes = tuple(layer.kernel.shape[axis] for axis in self._order)
        self.inputs, self.outputs = sizes[: len(summed)], sizes[len(summed) :]
        self.shape = (math.prod(self.inputs), math.prod(self.outputs))

    @property
    def is_int8(self) -> bool:
        return self.layer.quantization_mode == "int8"

    def matrix(self, xp: Namespace = np) -> Tensor:
        values = xp.transpose(as_floats(self.layer.kernel, xp), self._order)
        values = xp.reshape(values, self.shape)
        return values / self._scales(xp) if self.is_int8 else values

    def size(self) -> float:
        """The root of the mean square weight."""
        return math.sqrt(np.mean(np.square(self.matrix())))

    def changed_by(self, change: Tensor, xp: Namespace) -> Assignments:
        """Values for the layer's weights. In int8 they are rounded, as Keras merges its LoRA."""
        layer, matrix = self.layer, self.matrix(xp) + change
        if not self.is_int8:
            return [stored_in(layer.kernel, self._as_kernel(matrix, xp), xp)]
        # A column keeps its scale unless it would overflow, so that no change gives the same layer.
        largest = xp.maximum(xp.max(xp.abs(matrix), axis=0), 1e-30)
        scales = xp.minimum(self._scales(xp), _LARGEST_INT8 / largest)
        return [
            stored_in(layer.kernel, self._as_kernel(xp.round(matrix * scales), xp), xp),
            stored_in(layer.kernel_scale, xp.reshape(scales, tuple(layer.kernel_scale.shape)), xp),
        ]

    def _scales(self, xp: Namespace) -> Tensor:
        return xp.reshape(as_floats(self.layer.kernel_scale, xp), (self.shape[1],))

    def _as_kernel(self, matrix: Tensor, xp: Namespace) -> Tensor:
        values = xp.reshape(matrix, (*self.inputs, *self.outputs))
        return xp.transpose(values, np.argsort(self._order).tolist())


def as_floats(values: Tensor, xp: Namespace) -> Tensor:
    return np.asarray(values).astype(np.float64) if xp is np else ops.cast(values, "float32")


def stored_in(
    variable: keras.Variable, values: Tensor, xp: Namespace
) -> tuple[keras.Variable, Tensor]:
    return variable, values.astype(variable.dtype) if xp is np else ops.cast(values, variable.dtype)
