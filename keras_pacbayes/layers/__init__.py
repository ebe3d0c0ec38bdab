"""Layers for building a stochastic network by hand."""

from keras_pacbayes.layers.convolution import Conv1D, Conv2D, Conv3D
from keras_pacbayes.layers.dense import Dense
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.layers.weight_distribution import WeightDistribution

__all__ = ["Conv1D", "Conv2D", "Conv3D", "Dense", "Stochastic", "WeightDistribution"]
