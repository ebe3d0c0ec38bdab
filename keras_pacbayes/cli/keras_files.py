"""Opening a `.keras` file: the one part of the command that imports Keras."""

import importlib
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import first_cause
from keras_pacbayes.cli.data import Opened
from keras_pacbayes.models.any_model import form_of, network_of
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import as_stochastic
from keras_pacbayes.network.adapting.adapted import base_of


def open_keras_file(path: Path, modules: Sequence[str]) -> Opened:
    """`modules` register the model's custom layers."""
    for module in modules:
        importlib.import_module(module)
    try:
        model = as_stochastic(keras.saving.load_model(path, compile=True, safe_mode=True))
    except Exception as error:  # Keras passes on whatever its parsers and layers raise.
        raise ValueError(
            f"{path} cannot be opened as a model: {first_cause(error)} If it has custom layers, "
            "register them and name their module with --import."
        ) from error
    inputs = keras_private.graph_inputs(base_of(network_of(model)))
    tensors = [] if inputs is None else keras.tree.flatten(inputs)
    named = inputs if isinstance(inputs, dict) else {each.name: each for each in tensors}
    return Opened(
        model,
        form_of(model),
        takes_text={name: tensor.dtype == "string" for name, tensor in named.items()},
        takes_a_dict=isinstance(inputs, dict),
        is_stochastic=isinstance(model, StochasticModel),
    )
