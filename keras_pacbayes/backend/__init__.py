"""Running, copying and probing any Keras model, on either back end."""

import importlib

import keras

from keras_pacbayes.backend.base import Backend

if keras.backend.backend() not in ("tensorflow", "jax"):
    raise ImportError(
        "keras-pacbayes runs on Keras's TensorFlow and JAX back ends, and this process uses "
        f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax before "
        "importing Keras."
    )

backend: Backend = importlib.import_module(f"{__name__}.{keras.backend.backend()}").BACKEND
