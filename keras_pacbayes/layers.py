"""Layers for building a stochastic network by hand."""

from keras_pacbayes.models.distribution import WeightDistribution
from keras_pacbayes.models.layers import Conv1D, Conv2D, Conv3D, Dense, Stochastic

__all__ = ["Conv1D", "Conv2D", "Conv3D", "Dense", "Stochastic", "WeightDistribution"]
