"""The stochastic counterpart of `keras.layers.Dense`."""

import keras

from keras_pacbayes.layers.stochastic import StockStochastic


@keras.saving.register_keras_serializable("keras_pacbayes")
class Dense(StockStochastic):
    """Takes the arguments of `keras.layers.Dense` and of `Stochastic`.

    Example:

    >>> Dense(10, activation="relu", distribution="laplace")(keras.ops.ones((2, 3))).shape[1]
    10
    """

    stock = keras.layers.Dense
