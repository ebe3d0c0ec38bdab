"""Reading a user's `model` argument. It is the only test of a model's kind."""

import os
import sys
from typing import Any

from keras_pacbayes.guarantees import tflite  # noqa: F401  It offers itself as a kind.
from keras_pacbayes.guarantees.outside import Outside, UsersFunction
from keras_pacbayes.guarantees.predictor import Predictor


def open_predictor(model: Any, x: Any = None, argument: str = "model") -> Predictor:
    """`x` are the rows that it will get."""
    if isinstance(model, Predictor):
        return model
    keras = sys.modules.get("keras")  # Nobody has a Keras model without it.
    if keras and isinstance(model, keras.Model):
        from keras_pacbayes.models.predictors import keras_predictor

        return keras_predictor(model)
    if keras and isinstance(owner := getattr(model, "__self__", None), keras.Model):
        raise ValueError(
            f"`{argument}` is a method of the Keras model {owner.name!r}. Pass the model itself, "
            "so that it can be audited."
        )
    for kind in Outside.subclasses:
        if opened := kind.open(model, x):
            return opened
    if isinstance(model, str | os.PathLike):
        raise ValueError(
            f"`{argument}` must be a Keras model, or the path of a .tflite file. Open any other "
            f"file yourself, and pass the model or a function. Received: {model!r}"
        )
    if callable(model) and not isinstance(model, (type, keras.Layer) if keras else type):
        return UsersFunction(model, x)
    raise ValueError(
        f"`{argument}` must be a Keras model, the path of a .tflite file, or a function from a "
        f"batch to outputs, such as `estimator.predict`. Received: {type(model).__name__}"
    )
