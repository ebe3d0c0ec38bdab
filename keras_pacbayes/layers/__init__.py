"""Layers for building a stochastic network by hand."""

from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.layers.stock import Conv1D, Conv2D, Conv3D, Dense
from keras_pacbayes.weights.distribution import WeightDistribution

__all__ = ["Conv1D", "Conv2D", "Conv3D", "Dense", "Stochastic", "WeightDistribution"]
