"""Finding the layers and weights of a network, and naming them by path."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_pacbayes.backend import keras_private

_LATE_HELPERS = ("Packer", "MaskGenerator")


class Located(NamedTuple):
    """A layer, its path from the root, and whether only plain graphs lie above it."""

    layer: keras.Layer
    path: str
    in_graph: bool


def layers_of(network: keras.Layer, kind: Any = keras.Layer) -> list[Located]:
    """Each layer of that type once, the root first, in an order that saving and loading keep."""
    seen: set[int] = set()

    def visit(layer: keras.Layer, path: str, in_graph: bool) -> Iterator[Located]:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        yield Located(layer, path or layer.name, in_graph)
        transparent = keras_private.is_plain_graph(layer) or getattr(layer, "only_wraps", False)
        for child in _lasting_sublayers(layer):
            child_path = f"{path}/{child.name}" if path else child.name
            yield from visit(child, child_path, in_graph and transparent)

    return [part for part in visit(network, "", True) if isinstance(part.layer, kind)]


def layers_in(network: keras.Layer, kind: Any = keras.Layer) -> list[Any]:
    return [part.layer for part in layers_of(network, kind)]


def outermost(parts: Sequence[Located]) -> list[Located]:
    inside = {id(inner) for part in parts for inner in layers_in(part.layer)[1:]}
    return [part for part in parts if id(part.layer) not in inside]


def is_from_keras_hub(layer: keras.Layer, class_name: str) -> bool:
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("keras_hub.")
        for kind in type(layer).__mro__
    )


def weights_of(network: keras.Layer) -> list[tuple[Located, list[keras.Variable]]]:
    """Every layer with its own weights. A tied weight goes to the first layer that holds it."""
    seen: set[int] = set()
    found = []
    for located in layers_of(network):
        weights = [w for w in keras_private.own_weights(located.layer) if id(w) not in seen]
        seen.update(map(id, weights))
        found.append((located, weights))
    return found


def all_weights(network: keras.Layer) -> list[keras.Variable]:
    return [weight for _, weights in weights_of(network) for weight in weights]


def parameters_among(layer: keras.Layer, weights: list[keras.Variable]) -> list[keras.Variable]:
    """Those of a layer's weights that gradient descent can train, even if they are frozen now."""
    parameters = set(map(id, keras_private.own_parameters(layer)))
    return [w for w in weights if id(w) in parameters and keras.backend.is_float_dtype(w.dtype)]


def reject_torch_modules(network: keras.Layer) -> None:
    """Their weights, statistics and mode lie past Keras, where no draw or digest reaches."""
    for _, path, _ in layers_of(network, keras.layers.TorchModuleWrapper):
        raise ValueError(
            f"Layer {path!r} is a PyTorch module, whose weights and mode cannot be controlled. "
            "Write it with Keras layers. To bound a finished model as it is, pass a function that "
            "runs it just as it will be deployed, such as `lambda x: model.predict_on_batch(x)`."
        )


def is_lookup(layer: keras.Layer) -> bool:
    """Whether it holds a vocabulary that `adapt` can learn."""
    return hasattr(layer, "adapt") and hasattr(layer, "get_vocabulary")


def seed_states(network: keras.Layer) -> list[keras.Variable]:
    """The states of the network's own random generators, such as those of dropout."""
    weights = set(map(id, network.weights))
    return list({id(v): v for v in network.variables if id(v) not in weights}.values())


def only_submodel(model: keras.Model) -> keras.Model | None:
    inside = keras_private.sublayers(model)
    return inside[0] if len(inside) == 1 and isinstance(inside[0], keras.Model) else None


def users_functions(network: keras.Layer) -> list[Callable[..., Any]]:
    """Those that its layers hold, such as a Lambda's or an activation."""
    values = (value for part in layers_of(network) for value in vars(part.layer).values())
    return [value for value in values if inspect.isfunction(value) and is_users_code(value)]


def has_users_code(network: keras.Layer) -> bool:
    """Whether it may compute with more than its weights and its config, such as a global."""
    has_own_layers = any(is_users_code(part.layer) for part in layers_of(network))
    return has_own_layers or bool(users_functions(network))


def is_users_code(code: Any) -> bool:
    return not (code.__module__ or "").startswith(("keras.", "keras_hub.", "keras_pacbayes."))


def has_own_training(network: keras.Model) -> bool:
    names = ("train_step", "compute_loss")
    return any(getattr(type(network), name) is not getattr(keras.Model, name) for name in names)


def without_helpers(network: keras.Model, entries: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Renumbers (number, path, ...) entries of old files, which counted any late helpers."""
    parts = layers_of(network)
    paths = [part.path for part in parts]
    found = [list(entry) for entry in entries]
    for start, (layer, _, _) in enumerate(parts):
        if is_from_keras_hub(layer, "Preprocessor"):
            end = start + len(layers_of(layer))
            later = [entry for entry in found if entry[0] >= end]
            matches = [
                sum(paths[number - shift :][:1] == [path] for number, path, *_ in later)
                for shift in range(len(_LATE_HELPERS) + 1)
            ]
            for entry in later:
                entry[0] -= matches.index(max(matches))
    return found


def _lasting_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Those that a new copy has too, in its order."""
    if isinstance(layer, keras.utils.FeatureSpace):  # It makes its encoders when it first runs.
        return list(layer.preprocessors.values())
    inside = keras_private.sublayers(layer)
    is_hub_model = is_from_keras_hub(layer, "Task") or is_from_keras_hub(layer, "Backbone")
    if is_hub_model and keras.backend.backend() == "torch":
        inside = list(dict.fromkeys([*_held_layers(layer), *inside]))
    if is_from_keras_hub(layer, "Preprocessor"):  # It makes such helpers when it first runs.
        return [each for each in inside if not type(each).__name__.endswith(_LATE_HELPERS)]
    if not is_from_keras_hub(layer, "Task") or layer.backbone not in inside:
        return inside
    # Keras goes on listing a preprocessor that was replaced, and puts the new one last.
    current = [each for each in inside if each is layer.preprocessor]
    others = [e for e in inside if e not in current and not is_from_keras_hub(e, "Preprocessor")]
    place = others.index(layer.backbone) + 1 if inside[0] in others else 0
    return [*others[:place], *current, *others[place:]]


def _held_layers(model: keras.Model) -> list[keras.Layer]:
    """On PyTorch keras-hub hides these from Keras. Elsewhere they come first, in this order."""
    lists = (value if isinstance(value, list) else [value] for value in vars(model).values())
    layers = (each for values in lists for each in values if isinstance(each, keras.Layer))
    return [each for each in layers if not isinstance(each, keras.layers.InputLayer)]
