"""A frozen network with trainable updates beside some of its layers."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._text import some
from keras_pacbayes._types import Namespace, Nest, Tensor
from keras_pacbayes.backend import bases, graph, keras_private
from keras_pacbayes.backend.reference import Assignments, Routes
from keras_pacbayes.backend.tensors import as_array

ADAPTABLE = (keras.layers.Dense, keras.layers.EinsumDense)

_LARGEST_INT8 = 127

# The size assumed for a kernel that is all zeros.
_TYPICAL_WEIGHT = 0.05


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
        self.layer, self.path = layer, path
        self._order = tuple(kernel.index(axis) for axis in summed + new)
        sizes = tuple(layer.kernel.shape[axis] for axis in self._order)
        self.inputs, self.outputs = sizes[: len(summed)], sizes[len(summed) :]
        self.shape = (math.prod(self.inputs), math.prod(self.outputs))

    @property
    def is_int8(self) -> bool:
        return self.layer.quantization_mode == "int8"

    def matrix(self, xp: Namespace = np) -> Tensor:
        values = xp.transpose(_floats(self.layer.kernel, xp), self._order)
        values = xp.reshape(values, self.shape)
        return values / self._scales(xp) if self.is_int8 else values

    def changed_by(self, change: Tensor, xp: Namespace) -> Assignments:
        """Values for the layer's weights. In int8 they are rounded, as Keras merges its LoRA."""
        layer, matrix = self.layer, self.matrix(xp) + change
        if not self.is_int8:
            return [(layer.kernel, self._as_kernel(matrix, xp))]
        # A column keeps its scale unless it would overflow, so that no change gives the same layer.
        largest = xp.maximum(xp.max(xp.abs(matrix), axis=0), 1e-30)
        scales = xp.minimum(self._scales(xp), _LARGEST_INT8 / largest)
        return [
            (layer.kernel, self._as_kernel(xp.round(matrix * scales), xp)),
            (layer.kernel_scale, xp.reshape(scales, tuple(layer.kernel_scale.shape))),
        ]

    def _scales(self, xp: Namespace) -> Tensor:
        return xp.reshape(_floats(self.layer.kernel_scale, xp), (self.shape[1],))

    def _as_kernel(self, matrix: Tensor, xp: Namespace) -> Tensor:
        values = xp.reshape(matrix, (*self.inputs, *self.outputs))
        return xp.transpose(values, np.argsort(self._order).tolist())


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
        return math.sqrt(np.mean(np.square(self.target_kernel.matrix()))) or _TYPICAL_WEIGHT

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
        self.down = keras_private.add_weight(self, (fan_in, rank), "zeros", name="down")
        self.up = keras_private.add_weight(self, (rank, fan_out), "zeros", name="up")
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
        down, up = values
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
        self.kernel = keras_private.add_weight(
            self, self.target_kernel.shape, "zeros", name="kernel"
        )
        self.bias = keras_private.add_weight(self, (target.units,), "zeros", name="bias")
        self.built = True

    def products(self, rows: Tensor, stacks: Sequence[Tensor], training: bool) -> Tensor:
        kernels, biases = stacks
        return ops.matmul(rows - ops.array(self.centre), kernels) + biases[:, None]

    def merged(self, values: Sequence[Tensor], xp: Namespace) -> Assignments:
        kernel, bias = values
        bias = bias - xp.sum(_floats(self.centre[:, None], xp) * kernel, axis=0)
        new_bias = _floats(self.target.bias, xp) + bias
        return [*self.target_kernel.changed_by(kernel, xp), (self.target.bias, new_bias)]


class Head(NamedTuple):
    """A layer's number in `layers_of(base)`, its path, and a typical input to it, or none."""

    number: int
    path: str
    centre: Sequence[float]


@keras.saving.register_keras_serializable("keras_pacbayes")
class Adapted(bases.Model):
    """Runs `base` unchanged, while its adapted layers' outputs are added to.

    Args:
        targets: the adapted layers, each as its number in `layers_of(base)` and its path.
        merges_draws: whether several draws can share one pass through `base`.
        heads: the new Dense layers that train whole, each as a `Head`.
    """

    def __init__(
        self,
        base: keras.Model,
        targets: Sequence[Sequence[Any]],
        rank: int,
        alpha: float,
        dropout: float,
        merges_draws: bool = False,
        heads: Sequence[Sequence[Any]] = (),
    ) -> None:
        super().__init__(name=f"{base.name}_lora", dtype="float32", autocast=False)
        self.base = base
        layers = graph.layers_of(base)
        self.adapters: list[Update] = [
            *(Adapter(layers[i].layer, path, rank, alpha / rank, dropout) for i, path in targets),
            *(HeadUpdate(layers[i].layer, path, centre) for i, path, centre in heads),
        ]
        settings = {
            "targets": [list(target) for target in targets],
            "rank": rank,
            "alpha": alpha,
            "dropout": dropout,
            "merges_draws": merges_draws,
            "heads": [list(head) for head in heads],
        }
        self._untracked = keras_private.Untracked([settings])
        self.built = True

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments after `base`."""
        return self._untracked.items[0]

    @property
    def output_names(self) -> list[str]:
        return getattr(self.base, "output_names", [])

    @property
    def rounds_when_merged(self) -> bool:
        return any(each.target_kernel.is_int8 for each in self.adapters)

    def adapter_weights(self) -> list[keras.Variable]:
        return [weight for each in self.adapters for weight in each.weights]

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        routes = ((each.target, functools.partial(each.route, training)) for each in self.adapters)
        with keras_private.intercept(routes):
            return self.base(inputs, training=training)

    def routes_for_draws(self, draws: Assignments) -> Routes | None:
        """Gives the adapters stacked draws, so that `base` runs once on all groups of rows."""
        stacks = {id(variable): values for variable, values in draws}
        own = set(map(id, self.adapter_weights()))
        if not self.settings["merges_draws"] or stacks.keys() != own:
            return None

        def stacked(each: Update, _: Callable[..., Tensor], x: Tensor, training: bool) -> Tensor:
            return each.by_draw(x, [stacks[id(weight)] for weight in each.weights], training)

        return [(each, functools.partial(stacked, each)) for each in self.adapters]

    def merging_problems(self, shared: frozenset[int]) -> list[str]:
        """`shared` is from `Usage`."""
        tied = [
            each.target_kernel.path
            for each in self.adapters
            if id(each.target.kernel) in shared
            or (isinstance(each, HeadUpdate) and id(each.target.bias) in shared)
        ]
        if not tied:
            return []
        return [
            f"The kernel of {some(tied)} is also used outside its layer, where an adapter would "
            "not act until it is merged. Leave it out of `layers=`, or if it is a new head, set "
            "its `trainable` to False."
        ]

    def merged(self, weights: Assignments, xp: Namespace = np) -> Assignments:
        """The weights of `base` that have the effect of the adapters with these weights."""
        values = {id(variable): value for variable, value in weights}
        cast = np.ndarray.astype if xp is np else ops.cast
        return [
            (variable, cast(new, variable.dtype))
            for each in self.adapters
            for variable, new in each.merged([_floats(values[id(w)], xp) for w in each.weights], xp)
        ]

    def get_config(self) -> dict[str, Any]:
        return {"base": keras.saving.serialize_keras_object(self.base), **self.settings}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Adapted":
        settings = dict(config)
        return cls.stored(keras_private.built_layer(settings.pop("base"), custom_objects), settings)

    @classmethod
    def stored(cls, base: keras.Model, settings: dict[str, Any]) -> "Adapted":
        """From the `settings` in a file. Only those of format 1 have no heads."""
        if "heads" not in settings:
            settings = {**settings, "targets": graph.without_helpers(base, settings["targets"])}
        return cls(base, **settings)

    def get_build_config(self) -> None:
        """The constructor builds everything."""


def base_of(network: keras.Model) -> keras.Model:
    return network.base if isinstance(network, Adapted) else network


def merged_into_base(network: keras.Model, weights: Assignments) -> tuple[keras.Model, Assignments]:
    if isinstance(network, Adapted):
        return network.base, network.merged(weights)
    return network, weights


def _floats(values: Tensor, xp: Namespace) -> Tensor:
    return as_array(values).astype(np.float64) if xp is np else ops.cast(values, "float32")
