"""The stochastic counterparts of Keras's own layers."""

from typing import Any

import keras

from keras_pacbayes.layers.stochastic import Stochastic


class StockStochastic(Stochastic):
    """A `Stochastic` that takes the arguments of the Keras class `stock` and builds it."""

    stock: type[keras.Layer]

    def __init__(self, *args: Any, layer: keras.Layer | None = None, **kwargs: Any) -> None:
        ours = ("prior_scale", "distribution", "prior", "posterior", "shards", "name", "trainable")
        settings = {name: kwargs.pop(name) for name in ours if name in kwargs}
        super().__init__(self.stock(*args, **kwargs) if layer is None else layer, **settings)


@keras.saving.register_keras_serializable("keras_pacbayes")
class Dense(StockStochastic):
    """Takes the arguments of `keras.layers.Dense` and of `Stochastic`.

    Example:

    >>> Dense(10, activation="relu", distribution="laplace")(keras.ops.ones((2, 3))).shape[1]
    10
    """

    stock = keras.layers.Dense


@keras.saving.register_keras_serializable("keras_pacbayes")
class Conv1D(StockStochastic):
    """Takes the arguments of `keras.layers.Conv1D` and of `Stochastic`."""

    stock = keras.layers.Conv1D


@keras.saving.register_keras_serializable("keras_pacbayes")
class Conv2D(StockStochastic):
    """Takes the arguments of `keras.layers.Conv2D` and of `Stochastic`."""

    stock = keras.layers.Conv2D


@keras.saving.register_keras_serializable("keras_pacbayes")
class Conv3D(StockStochastic):
    """Takes the arguments of `keras.layers.Conv3D` and of `Stochastic`."""

    stock = keras.layers.Conv3D
