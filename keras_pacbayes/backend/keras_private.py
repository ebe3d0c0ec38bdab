"""Every use of Keras's private API. The tests pin each one."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state, masking, stateless_scope
from keras.src.models.functional import Functional
from keras.src.utils import module_utils

from keras_pacbayes._types import Nest, Tensor

_DEFERRED_BUILDS = "serialization_deferred_build_state"

# Called in place of a layer's `call`, with that method as its first argument.
Interceptor = Callable[..., Any]

# Imported on first use: with JAX, training and certifying arrays do not need it.
tf: Any = module_utils.tensorflow

in_stateless_scope = stateless_scope.in_stateless_scope
get_mask, set_mask = masking.get_keras_mask, masking.set_keras_mask

# Keras 3.15 writes these, and 3.12 rejects them even at their defaults.
_LATER_OPTIONS = {
    "input_axes": None,
    "oov_method": "floormod",
    "output_axes": None,
    "quantization_config": None,
    "renorm": False,
    "renorm_clipping": None,
    "renorm_momentum": 0.99,
    "salt": None,
    "sliding_window": None,
    "use_gate": False,
}


def torch_device() -> str:
    """Where the PyTorch back end makes new tensors."""
    return keras.src.backend.core.get_device()


def list_for_torch(model: keras.Model) -> None:
    """Brings PyTorch's `parameters()` up to date with variables that came after the build."""
    if keras.backend.backend() == "torch":
        model._track_variables()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside `layer`, without input layers, whose sharing a file forgets."""
    if isinstance(layer, keras.Sequential):
        return list(layer.layers)
    inside = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in inside if not isinstance(child, keras.layers.InputLayer)]


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that `layer` itself created as trainable, even if they are frozen now."""
    return list(layer._trainable_variables)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def is_plain_graph(layer: keras.Layer) -> bool:
    """Whether `layer` only passes tensors from one sublayer to the next."""
    return type(layer).call in (Functional.call, keras.Sequential.call)


def is_stock(layer: keras.Layer) -> bool:
    """Whether Keras itself defines the layer's class."""
    return type(layer).__module__.startswith("keras.src.")


def input_shapes(model: keras.Model) -> Nest | None:
    """The shapes that a subclassed model was first called with."""
    shapes = model._build_shapes_dict
    return next(iter(shapes.values())) if shapes else None


def graph_inputs(model: keras.Model) -> Nest | None:
    """The symbolic inputs of a Sequential or Functional model, in their structure."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph._inputs_struct if isinstance(graph, Functional) else None


def graph_outputs(model: keras.Model) -> Nest | None:
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph._outputs_struct if isinstance(graph, Functional) else None


def is_decayed(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """The optimizer must be built."""
    return optimizer._use_weight_decay(variable)


def compile_argument(model: keras.Model, name: str) -> Any:
    """What a compiled model was given as that argument."""
    return model._compile_config.config.get(name)


def with_public_optimizers(config: Any) -> Any:
    """On PyTorch a config names that back end's own class, which no other back end can train."""
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
        return {**config, "module": "keras.optimizers", "registered_name": None}
    return {name: with_public_optimizers(value) for name, value in config.items()}


def is_validating(arguments: dict[str, Any]) -> bool:
    """Whether `fit` made this call of `evaluate`, on data that it has already taken in."""
    return bool(arguments.get("_use_cached_eval_dataset"))


def awaits_adapting(space: keras.utils.FeatureSpace) -> bool:
    return not space._is_adapted and bool(space._list_adaptable_preprocessors())


def was_given_vocabulary(lookup: keras.Layer) -> bool:
    """Whether a lookup layer's constructor had a `vocabulary`."""
    return bool(getattr(lookup, "_has_input_vocabulary", True))


def lora_weights(layer: keras.Layer, name: str) -> list[keras.Variable]:
    """After `enable_lora`, the frozen "kernel" or "embeddings" and its two factors."""
    return [getattr(layer, each) for each in (f"_{name}", f"lora_{name}_a", f"lora_{name}_b")]


def add_sublayer(layer: keras.Layer, name: str, sublayer: keras.Layer) -> None:
    """Keras takes no new state once a layer is built."""
    layer._tracker.unlock()
    setattr(layer, name, sublayer)
    layer._tracker.lock()


def replace_sublayer(layer: keras.Layer, name: str, sublayer: keras.Layer) -> None:
    layer._tracker.replace_tracked_value("layers", getattr(layer, name), sublayer)
    vars(layer)[name] = sublayer


def layers_after(layer: keras.Layer) -> list[keras.Layer]:
    """Those that its outputs reach, in any Sequential or Functional model."""
    found: dict[int, Any] = {}
    waiting = [layer]
    while waiting:
        later = {id(node.operation): node.operation for node in waiting.pop()._outbound_nodes}
        waiting += [each for key, each in later.items() if key not in found]
        found |= later
    return [each for each in found.values() if isinstance(each, keras.Layer)]


def add_weight(layer: keras.Layer, *args: Any, **kwargs: Any) -> keras.Variable:
    """For a layer with dots in its name, which PyTorch does not take in a weight's path."""
    with shadow([(layer, "name", layer.name.replace(".", "_"))]):
        return layer.add_weight(*args, **kwargs)


def remove_weight(layer: keras.Layer, weight: keras.Variable) -> None:
    layer._untrack_variable(weight)


def replace_weight(layer: keras.Layer, old: keras.Variable, new: keras.Variable) -> None:
    """`new`, which the layer has just added, takes the place of `old`. Files go by that order."""
    place = [*map(id, layer._trainable_variables)].index(id(old))
    remove_weight(layer, old)
    layer._trainable_variables.insert(place, layer._trainable_variables.pop())


def set_dtype_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Unlike the public setter, this never quantizes the layer."""
    layer._dtype_policy = policy


@contextlib.contextmanager
def shadow(attributes: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Sets attributes on single objects inside the block, unseen by Keras's tracking."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in attributes:
            own = vars(owner)
            if name in own:
                stack.callback(own.__setitem__, name, own[name])
            else:
                stack.callback(own.pop, name)
            own[name] = value
        yield


def intercept(
    interceptors: Iterable[tuple[keras.Layer, Interceptor]],
) -> contextlib.AbstractContextManager[None]:
    """Routes the `call` of some layer objects through a function, inside the block."""

    def routed(layer: keras.Layer, route: Interceptor) -> tuple[keras.Layer, str, Any]:
        name = "quantized_call" if layer.quantization_mode else "call"
        original = getattr(layer, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return route(original, *args, **kwargs)

        return layer, name, call

    return shadow(routed(layer, route) for layer, route in interceptors)


class Stop(BaseException):
    """Ends a network's call early. Keras would catch and reword an `Exception`."""


@contextlib.contextmanager
def watching(
    layers: Iterable[keras.Layer], note: Callable[[keras.Layer, Nest], Any]
) -> Iterator[None]:
    """Shows `note` each layer and its inputs before a call. A `Stop` from it ends the block."""

    def route(layer: keras.Layer, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        note(layer, [*args, *kwargs.values()][0])
        return call(*args, **kwargs)

    with contextlib.suppress(Stop), intercept((a, functools.partial(route, a)) for a in layers):
        yield


class Substitution(keras.StatelessScope):
    """Gives variables other values inside the block, and holds back what is assigned to them."""

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Tensor]],
        on_read: Callable[[keras.Variable], None] | None = None,
        on_write: Callable[[keras.Variable], None] | None = None,
    ) -> None:
        super().__init__(list(values))
        self._on_read, self._on_write = on_read, on_write

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if self._on_read:
            self._on_read(variable)
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        if self._on_write:
            self._on_write(update[0])
        super().add_update(update)


class Untracked:
    """Holds another layer's objects without Keras counting or saving them a second time."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = tuple(items)


def built_layer(config: dict[str, Any], custom_objects: Any = None) -> Any:
    """For a `from_config` that wraps the layer's weights."""
    # Keras 3.16 otherwise builds nested layers only after the outermost `from_config`.
    outer = global_state.get_global_attribute(_DEFERRED_BUILDS)
    global_state.set_global_attribute(_DEFERRED_BUILDS, None)
    try:
        return keras.saving.deserialize_keras_object(_portable(config), custom_objects)
    finally:
        global_state.set_global_attribute(_DEFERRED_BUILDS, outer)


def _portable(config: Any, is_of_keras: bool = False) -> Any:
    if isinstance(config, list):
        return [_portable(each) for each in config]
    if not isinstance(config, dict):
        return config
    describes_keras = str(config.get("module")).startswith("keras.")
    return {
        name: _portable(value, describes_keras and name == "config")
        for name, value in config.items()
        if not (is_of_keras and name in _LATER_OPTIONS and value == _LATER_OPTIONS[name])
    }
