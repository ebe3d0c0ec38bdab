"""Parameters that follow a model's variables."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes._support.aliases import Tensor


def tfp_distributions() -> Any:
    # TensorFlow Probability takes seconds to import, and the built-in families train without it.
    return importlib.import_module("tensorflow_probability").distributions


def as_float64(tensor: Tensor) -> Tensor:
    if keras.backend.backend() == "tensorflow":
        return tf.cast(tensor, "float64")
    return np.asarray(tensor, np.float64)


def live(compute: Callable[[], Tensor], variables: Sequence[keras.Variable]) -> Tensor:
    """Computed anew, with gradients, at each use. On JAX it is computed once, now."""
    now = compute()
    if keras.backend.backend() != "tensorflow":
        return now
    deferred = importlib.import_module("tensorflow_probability").util.DeferredTensor
    first, *others = (variable.value for variable in variables)
    return deferred(first, lambda _: compute(), now.dtype, now.shape, also_track=others)
