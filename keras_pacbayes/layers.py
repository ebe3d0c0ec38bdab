"""Layers for building a stochastic network by hand."""

from keras_pacbayes.models import views  # noqa: F401  It must be in place before any `compile`.
from keras_pacbayes.models.distribution import WeightDistribution
from keras_pacbayes.models.layers import Conv1D, Conv2D, Conv3D, Dense, Embedding, Stochastic

__all__ = ["Conv1D", "Conv2D", "Conv3D", "Dense", "Embedding", "Stochastic", "WeightDistribution"]
