"""Why a fit ended at chance, and what to do about it."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_pacbayes._text import some
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import graph, keras_private
from keras_pacbayes.backend.reference import run_with
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.models.stochastic_model import StochasticModel

# Of the root-mean-square input of a first layer.
_USUAL_INPUTS = (0.01, 10.0)
_HIGHEST_RATE = 0.02
_FEWEST_STEPS = 1000


def cause(
    model: StochasticModel,
    inputs: Nest,
    fit: Mapping[str, Any],
    optimizer: keras.Optimizer,
    kl_weight: float | None,
) -> str:
    """The first that applies, with its remedy. `fit` has Keras's "steps" and "epochs"."""
    has_own_rate = not model.bound_state.rates.numpy().any()
    if has_own_rate and (rate := float(as_array(optimizer.learning_rate))) > _HIGHEST_RATE:
        return f'A learning rate of {rate:g} is too high for a posterior. Compile with "adam".'
    size = None if inputs is None else _size_of_inputs(model, inputs)
    if size and not _USUAL_INPUTS[0] < size < _USUAL_INPUTS[1]:
        return (
            f"The inputs have a typical size of {size:.2g}, and a network learns best near 1. "
            "Start the model with a `keras.layers.Normalization`, and `adapt` it on these rows."
        )
    if not model.has_new_layers:
        layers = some([each.layer_path for each in model.distributions], 3)
        if any(each.gain > 1 for each in model.distributions):
            return f"The prior's scale is fixed in {layers}. Leave `prior_scale` out."
        return (
            f"The weights of {layers} look trained, so their prior is narrow and they hardly move. "
            "Give the model a new last layer, or let `fit_and_certify` train it on some rows."
        )
    if kl_weight is not None:
        return "At a fixed `kl_weight`, a constant prediction is a trap. Leave `kl_weight` out."
    if has_own_rate:
        return (
            "Your own optimizer keeps its learning rate, and new layers need a high one at first. "
            'Compile with "adam", by name, and `fit` sets it.'
        )
    if (steps := (fit.get("steps") or _FEWEST_STEPS) * fit["epochs"]) < _FEWEST_STEPS:
        return f"The fit had only {steps:,} steps. Train for {_FEWEST_STEPS:,} or more."
    return (
        "The inputs say too little about the labels for this network and these rows. Check that "
        "the two are in the same order. Then add rows, or use `fit_and_certify`, which pays no KL."
    )


def _size_of_inputs(model: StochasticModel, inputs: Nest) -> float | None:
    """Of those that the first stochastic layer takes, unless they are tokens."""
    drawn, sizes = set(map(id, model.centres())), []

    def note(layer: keras.Layer, x: Nest) -> None:
        if not isinstance(layer, keras.layers.Embedding):
            values = as_array(keras.tree.flatten(x)[0], np.float64)
            sizes.append(float(np.sqrt(np.mean(np.square(values)))))
        raise keras_private.Stop

    parts = graph.weights_of(model.network)
    layers = [part.layer for part, weights in parts if drawn & set(map(id, weights))]
    with keras_private.watching(layers, note):
        run_with(model.network, [], to_tensors(inputs))
    return next(iter(sizes), None)
