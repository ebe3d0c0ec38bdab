"""Trainable updates to a frozen Dense or EinsumDense layer: low-rank, or whole for a new head."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import bases, keras_private
from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.network.adapting.kernels import Kernel, as_floats, stored_in
from keras_pacbayes.network.reference import Assignments

# The size assumed for a kernel that is all zeros.
_TYPICAL_WEIGHT = 0.05


class Update(bases.Layer, abc.ABC):
    """Adds a linear function of its target's input to the output, before the activation."""

    def __init__(self, target: keras.Layer, path: str, kind: str) -> None:
        super().__init__(name=f"{kind}.{path.replace('/', '.')}", dtype="float32", autocast=False)
        self.target_kernel = Kernel(target, path)

    @property
    def target(self) -> keras.Layer:
        return self.target_kernel.layer

    def natural_scale(self) -> float:
        """The size of the weights at which the update is as large as the kernel."""
        return self.target_kernel.size() or _TYPICAL_WEIGHT

    @abc.abstractmethod
    def products(self, rows: Tensor, stacks: Sequence[Tensor], training: bool) -> Tensor:
        """`rows` is shaped (draws, rows, features), and `stacks` holds each weight's draws."""

    @abc.abstractmethod
    def merged(self, values: Sequence[Tensor], xp: Namespace) -> Assignments:
        """The target's weights that have the effect of this layer with these values."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return self.by_draw(inputs, [weight.value[None] for weight in self.weights], training)

    def by_draw(self, inputs: Tensor, stacks: Sequence[Tensor], training: bool) -> Tensor:
        """With K stacked draws, the i-th of K equal parts of the batch meets draw i."""
        kernel = self.target_kernel
        rows = ops.reshape(ops.cast(inputs, "float32"), (stacks[0].shape[0], -1, kernel.shape[0]))
        leading = ops.shape(inputs)[: -len(kernel.inputs)]
        return ops.reshape(self.products(rows, stacks, training), (*leading, *kernel.outputs))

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


class Adapter(Update):
    """Adds `factor * dropout(x) @ down @ up`."""

    def __init__(
        self, target: keras.Layer, path: str, rank: int, factor: float, dropout: float
    ) -> None:
        super().__init__(target, path, "lora")
        self.factor = factor
        fan_in, fan_out = self.target_kernel.shape
        self.down = self.add_weight((fan_in, rank), "zeros", name="down")
        self.up = self.add_weight((rank, fan_out), "zeros", name="up")
        self._dropout = keras.layers.Dropout(dropout, dtype="float32")
        self.built = True

    def natural_scale(self) -> float:
        return math.sqrt(super().natural_scale() / (self.factor * math.sqrt(self.down.shape[1])))

    def products(self, rows: Tensor, stacks: Sequence[Tensor], training: bool) -> Tensor:
        downs, ups = stacks
        if training:
            rows = self._dropout(rows, training=True)
        return ops.matmul(self.factor * ops.matmul(rows, downs), ups)

    def merged(self, values: Sequence[Tensor], xp: Namespace) -> Assignments:
        down, up = (as_floats(each, xp) for each in values)
        # Unlike a matrix product, this rounds alike on every machine, and so keeps its digest.
        change = sum(xp.outer(down[:, i], up[i]) for i in range(self.up.shape[0]))
        return self.target_kernel.changed_by(change * self.factor, xp)


class HeadUpdate(Update):
    """Adds `(x - centre) @ kernel + bias` to a new Dense layer, whose own weights stay.

    A text encoder's features share an offset several times their spread. Without `centre`, the
    kernel's noise times that offset drowns the signal, and the head stays at chance.
    """

    def __init__(self, target: keras.layers.Dense, path: str, centre: Sequence[float]) -> None:
        super().__init__(target, path, "head")
        self.centre = np.array(centre or [0.0] * self.target_kernel.shape[0], np.float32)
        self.kernel = self.add_weight(self.target_kernel.shape, "zeros", name="kernel")
        self.bias = self.add_weight((target.units,), "zeros", name="bias")
        self.built = True

    def products(self, rows: Tensor, stacks: Sequence[Tensor], training: bool) -> Tensor:
        kernels, biases = stacks
        return ops.matmul(rows - self.centre, kernels) + biases[:, None]

    def merged(self, values: Sequence[Tensor], xp: Namespace) -> Assignments:
        kernel, bias = (as_floats(each, xp) for each in values)
        bias = bias - xp.sum(as_floats(self.centre[:, None], xp) * kernel, axis=0)
        return [
            *self.target_kernel.changed_by(kernel, xp),
            stored_in(self.target.bias, as_floats(self.target.bias, xp) + bias, xp),
        ]
