"""Reading a user's `model` argument."""

import os
from pathlib import Path
from typing import Any

import keras

from keras_pacbayes.models.any_model import as_stochastic
from keras_pacbayes.models.artefacts.function import UsersFunction
from keras_pacbayes.models.artefacts.tflite import TFLiteFile


def open_model(model: Any, x: Any = None, argument: str = "model") -> keras.Model:
    """A stochastic model, a plain one or an `Artefact`. `x` are the rows that it will get."""
    if isinstance(model, keras.Model):
        return as_stochastic(model)
    if isinstance(model, str | os.PathLike):
        if Path(model).suffix.lower() != ".tflite":
            raise ValueError(
                f"`{argument}` must be a Keras model, or the path of a .tflite file. Open any "
                f"other file yourself, and pass the model or a function. Received: {model!r}"
            )
        return TFLiteFile(model)
    if callable(model) and not isinstance(model, type | keras.Layer):
        if isinstance(owner := getattr(model, "__self__", None), keras.Model):
            raise ValueError(
                f"`{argument}` is a method of the Keras model {owner.name!r}. Pass the model "
                "itself, so that it can be audited."
            )
        return UsersFunction(model, x)
    raise ValueError(
        f"`{argument}` must be a Keras model, the path of a .tflite file, or a function from a "
        f"batch to outputs, such as `estimator.predict`. Received: {type(model).__name__}"
    )
