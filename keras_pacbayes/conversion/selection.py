"""Deciding which weights become stochastic, and at what prior scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support import validate
from keras_pacbayes._support.text import some
from keras_pacbayes.conversion.training_signs import looks_new
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.network import graph
from keras_pacbayes.network.graph import Located
from keras_pacbayes.weights import learnt_scale, scales
from keras_pacbayes.weights.subspace import share_dimensions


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
    learnt = [_learns_scale(choice, prior_scale, is_new, has_grid) for choice in choices]
    if isinstance(prior_scale, Mapping):
        for name in prior_scale:
            if not any(_lies_under(choice.path, name) for choice in choices):
                raise ValueError(
                    f"`prior_scale` names {name!r}, which is no stochastic layer. Those are "
                    f"{some([choice.path for choice in choices])}."
                )
    new = [choice.layer for choice in choices if is_new(choice.layer)]
    is_lone = len(new) == 1 and isinstance(new[0], keras.layers.Dense)
    chosen = []
    for number, (_, path, _, layer, weights) in enumerate(choices):
        if isinstance(layer, Stochastic):
            if layer.prior_scale is not None:
                chosen.append(layer.prior_scale)
                continue
            weights, scale, layer = [*layer.weight_distribution.centres()], None, layer.layer
        else:
            scale = _given_scale(prior_scale, path)
        if learnt[number]:
            is_head = not any(learnt[number + 1 :])
            share = learnt_scale.HEAD_SHARE if is_head else learnt_scale.BODY_SHARE
            chosen.append(share * scales.weight_size(weights))
        elif scale is None:
            chosen.append(scales.default_scale(weights, is_new(layer), is_lone))
        else:
            chosen.append(scales.resolve_scale(scale, mode, weights))
    return [check_scale("prior_scale", scale) for scale in chosen], learnt


def _learns_scale(
    choice: ChosenWeights, prior_scale: Any, is_new: Callable[[keras.Layer], bool], has_grid: bool
) -> bool:
    """Whether it is a new matrix whose scale is left to training."""
    if isinstance(choice.layer, Stochastic):
        return choice.layer.prior_scale is None and is_new(choice.layer.layer)
    has_matrix = any(len(weight.shape) > 1 for weight in choice.weights)
    is_given = has_grid or _given_scale(prior_scale, choice.path) is not None
    return has_matrix and is_new(choice.layer) and not is_given


def choose_dimensions(choices: Sequence[ChosenWeights], total: int | None) -> list[int]:
    """The dimension of each choice's subspace."""
    if total is None:
        return []
    if not all(choice.positions for choice in choices):
        raise ValueError("`subspace` does not apply to `kpb.layers`. Use plain Keras layers.")
    sizes = [sum(math.prod(weight.shape) for weight in choice.weights) for choice in choices]
    return share_dimensions(total, sizes)


def newness(source: str | None, has_prior_data: bool) -> Callable[[keras.Layer], bool]:
    """Tells which layers have everything still to learn."""
    return lambda layer: not has_prior_data and (source == "untrained" or looks_new(layer))


def check_scale(name: str, scale: Any) -> float:
    scale = validate.positive(name, scale)
    if abs(math.log10(scale)) > 15:
        raise ValueError(f"`{name}` must lie between 1e-15 and 1e15. Received: {scale!r}")
    return scale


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
