"""Deciding which weights become stochastic, and at what prior scale."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import some
from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import graph, keras_private, tasks
from keras_pacbayes.backend.adapters import Head
from keras_pacbayes.backend.graph import Located
from keras_pacbayes.backend.reference import run_with
from keras_pacbayes.backend.tensors import as_array, to_numpy, to_tensors
from keras_pacbayes.models import families
from keras_pacbayes.models.declarations import looks_new
from keras_pacbayes.models.layers import Stochastic

_MADE_UP_TEXTS = [
    "the meeting was moved to next week",
    "Prices rose in the north, and fell elsewhere.",
    "a long story about two brothers",
    "How do I change my address?",
    "it was better than we had hoped",
    "Nobody liked the new timetable.",
    "small , quiet and rather strange",
    "She said that the results would follow.",
]


class ChosenWeights(NamedTuple):
    """Weights of the layer at `number` in `layers_of`, and their positions among its own.

    A hand-built `Stochastic` layer has none of either: it brings its own distribution.
    """

    number: int
    path: str
    positions: list[int]
    layer: keras.Layer
    weights: list[keras.Variable]


def choose_weights(network: keras.Model, selector: Any) -> list[ChosenWeights]:
    """All trainable weights, or with a selector all parameters in and below the matching layers."""
    found = graph.weights_of(network)
    selected = None if selector is None else selected_weights(graph.layers_of(network), selector)
    wrappers = graph.layers_in(network, Stochastic)
    hand_built = {id(weight) for wrapper in wrappers for weight in wrapper.weights}
    choices = []
    for index, (part, weights) in enumerate(found):
        chosen = {
            id(weight)
            for weight in graph.parameters_among(part.layer, weights)
            if id(weight) not in hand_built
            and (weight.trainable if selected is None else id(weight) in selected)
        }
        own = keras_private.own_weights(part.layer)
        positions = [position for position, weight in enumerate(own) if id(weight) in chosen]
        if positions or isinstance(part.layer, Stochastic):
            weights = [own[position] for position in positions]
            choices.append(ChosenWeights(index, part.path, positions, part.layer, weights))
    if not choices:
        raise ValueError(
            "The model would have no stochastic layer: none of the chosen layers has a trainable "
            "weight. Name the layers to make stochastic with `layers=`."
        )
    return choices


def choose_scales(
    choices: Sequence[ChosenWeights],
    prior_scale: Any,
    mode: str,
    is_new: Callable[[keras.Layer], bool],
    has_grid: bool = False,
) -> tuple[list[float], list[bool]]:
    """Each choice's prior scale, and whether it is learnt and so only starts there."""
    if isinstance(prior_scale, Mapping):
        for name in prior_scale:
            if not any(_lies_under(choice.path, name) for choice in choices):
                raise ValueError(
                    f"`prior_scale` names {name!r}, which is no stochastic layer. Those are "
                    f"{some([choice.path for choice in choices])}."
                )
    new = [choice.layer for choice in choices if is_new(choice.layer)]
    is_lone = len(new) == 1 and isinstance(new[0], keras.layers.Dense)
    chosen: list[float] = []
    learnt: list[bool] = []
    for _, path, _, layer, weights in reversed(choices):  # The last one to learn is the head.
        if isinstance(layer, Stochastic):
            scale, may_learn = layer.prior_scale, True
            weights, layer = [*layer.weight_distribution.centres()], layer.layer
        else:
            may_learn = not has_grid and any(len(weight.shape) > 1 for weight in weights)
            if (scale := _given_scale(prior_scale, path)) is not None:
                scale = families.resolve_scale(scale, mode, weights)
        if learns := scale is None and may_learn and is_new(layer):
            share = families.BODY_SHARE if any(learnt) else families.HEAD_SHARE
            # Each of an embedding's outputs is one weight, and its initializer makes them tiny.
            is_table = isinstance(layer, keras.layers.Embedding) and any(learnt)
            scale = share * max(families.weight_size(weights), families.EMBEDDING_SIZE * is_table)
        elif scale is None:
            scale = families.default_scale(weights, is_new(layer), is_lone)
        chosen.append(check_scale("prior_scale", scale))
        learnt.append(learns)
    return chosen[::-1], learnt[::-1]


def newness(source: str | None) -> Callable[[keras.Layer], bool]:
    """Tells which layers have everything still to learn."""

    def is_new(layer: keras.Layer) -> bool:
        owners = [part.layer for part, weights in graph.weights_of(layer) if weights]
        matrices = [each for each in owners if any(len(w.shape) > 1 for w in each.weights)]
        return source == "untrained" or (bool(matrices) and all(map(looks_new, matrices)))

    return is_new


def check_scale(name: str, scale: Any) -> float:
    scale = checks.positive(name, scale)
    if abs(math.log10(scale)) > 15:
        raise ValueError(f"`{name}` must lie between 1e-15 and 1e15. Received: {scale!r}")
    return scale


def selected_weights(layers: Sequence[Located], selector: Any) -> set[int]:
    selected: set[int] = set()
    for item in selector if isinstance(selector, list | tuple | set) else [selector]:
        matches = [part.layer for part in layers if _matches(part, item)]
        if not matches:
            paths = [part.path for part in layers if keras_private.own_parameters(part.layer)]
            raise ValueError(
                f"`layers` has {item!r}, which matches no layer. Those with weights are "
                f"{some(paths)}."
            )
        selected.update(id(weight) for layer in matches for weight in layer.weights)
    return selected


def new_heads(base: keras.Model, adapted: set[int]) -> list[Head]:
    """The new Dense layers that no other weights follow, outside any block or backbone.

    `adapted` are the numbers of the layers with adapters. A head begins after the last of them.
    """
    parts = graph.layers_of(base)
    found: list[int] = []
    backbones = [part.layer for part in parts if graph.is_from_keras_hub(part.layer, "Backbone")]
    inside = {id(part.layer) for each in backbones for part in graph.layers_of(each)}
    for number, (layer, path, in_graph) in reversed(list(enumerate(parts))):
        if not keras_private.own_parameters(layer):
            continue
        is_outer = (in_graph or "/" not in path) and id(layer) not in inside
        if number in adapted or not (is_outer and _is_new_dense(layer)):
            break
        found.insert(0, number)
    centres = _typical_inputs(base, [parts[number].layer for number in found])
    return [Head(i, parts[i].path, centres.get(id(parts[i].layer), [])) for i in found]


def _given_scale(prior_scale: Any, path: str) -> float | None:
    if isinstance(prior_scale, Mapping):
        names = [name for name in prior_scale if _lies_under(path, name)]
        if not names:
            return None
        # The name that reaches deepest into the path is the most specific.
        prior_scale = prior_scale[max(names, key=lambda n: f"/{path}/".rfind(f"/{n}/") + len(n))]
    return None if prior_scale is None else check_scale("prior_scale", prior_scale)


def _lies_under(path: str, name: Any) -> bool:
    return f"/{name}/" in f"/{path}/"


def _matches(part: Located, item: Any) -> bool:
    if isinstance(item, str):
        return f"/{part.path}".endswith(f"/{item}")
    if isinstance(item, type):
        return isinstance(part.layer, item)
    if isinstance(item, keras.Layer):
        return part.layer is item
    if callable(item):
        # Only layers that own weights are asked, or "all but the head" would match the model.
        return bool(keras_private.own_parameters(part.layer)) and bool(item(part.layer))
    raise ValueError(
        "`layers` must hold layers, their names, their types, or a function from a layer to a "
        f"bool. Received: {item!r}"
    )


def _is_new_dense(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.Dense or not layer.trainable or layer.lora_enabled:
        return False
    if layer.quantization_mode == "int8":  # Its kernel is no longer the initializer's.
        return layer.bias is not None and not np.any(layer.bias.numpy())
    return layer.bias is not None and looks_new(layer)


def _typical_inputs(base: keras.Model, layers: list[keras.Layer]) -> dict[int, list[float]]:
    """By layer id, for a Task that takes text. They come from no data, as a prior's must."""
    found: dict[int, list[float]] = {}

    def note(layer: keras.Layer, x: Tensor) -> None:
        rows = as_array(x, np.float32).reshape(-1, x.shape[-1])
        found[id(layer)] = np.nan_to_num(rows.mean(axis=0)).tolist()

    if layers and (preprocessor := tasks.preprocessor_of(base)) is not None:
        # A Task that takes something else refuses these in its own way.
        with contextlib.suppress(Exception), keras_private.watching(layers, note):
            tokens = to_numpy(tasks.run_preprocessor(preprocessor, _MADE_UP_TEXTS))
            run_with(base, [], to_tensors(tokens))
    return found
