"""What is particular to keras-hub's Tasks. They are told by class name, since it is optional."""

from typing import Any

import keras

from keras_pacbayes.data.reading.preprocessing import Preprocessing
from keras_pacbayes.network.adapting.adapted import base_of
from keras_pacbayes.network.graph import is_from_keras_hub
from keras_pacbayes.network.preprocessing import GraphPreprocessing


def preprocessor_of(network: keras.Model) -> Any:
    """What a Task's `predict` runs first, and calling it does not. Otherwise None."""
    network = base_of(network)
    return network.preprocessor if is_from_keras_hub(network, "Task") else None


def run_preprocessor(preprocessor: keras.Layer, x: Any) -> Any:
    """As a Task does. Without `y=`, keras-hub would read a pair of texts as inputs and labels."""
    if is_from_keras_hub(preprocessor, "Preprocessor"):
        return preprocessor(x, y=None)
    return preprocessor(x)


def is_language_model(network: keras.Model) -> bool:
    network = base_of(network)
    is_task = is_from_keras_hub(network, "Task")
    return is_task and is_from_keras_hub(getattr(network, "task", network), "CausalLM")


def preprocessing_of(
    network: keras.Model, names: tuple[str, ...], with_preprocessor: bool = True
) -> Preprocessing | None:
    """None where rows reach the network as they are."""
    preprocessor, function, padding_id = preprocessor_of(network), None, None
    if preprocessor is not None and with_preprocessor:
        function = base_of(network).preprocess_samples
    if is_language_model(network):
        padding_id = getattr(getattr(preprocessor, "tokenizer", None), "pad_token_id", None) or 0
    if function is None and padding_id is None:
        return None
    return GraphPreprocessing(function, names, padding_id)


def is_compiled_by_default(network: keras.Model, copy: keras.Model) -> bool:
    """A Task compiles itself when it is made, so a new `copy` shows what it chose."""

    def settings(task: keras.Model) -> Any:
        parts = [getattr(task, name, None) for name in ("optimizer", "loss")]
        return keras.saving.serialize_keras_object(parts)

    return is_from_keras_hub(network, "Task") and settings(network) == settings(copy)
