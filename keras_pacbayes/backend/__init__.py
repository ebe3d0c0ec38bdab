"""Running, copying and probing any Keras model, on each back end."""

import importlib

import keras

from keras_pacbayes.backend.base import Backend

if keras.backend.backend() not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "keras-pacbayes runs on Keras's TensorFlow, JAX and PyTorch back ends, and this process "
        f"uses {keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow, jax or torch before "
        "importing Keras."
    )

backend: Backend = importlib.import_module(f"{__name__}.{keras.backend.backend()}").BACKEND
