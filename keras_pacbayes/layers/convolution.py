"""The stochastic counterparts of Keras's convolutions."""

import keras

from keras_pacbayes.layers.stochastic import StockStochastic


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
