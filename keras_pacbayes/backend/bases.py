"""Keras's base classes. `bases.pyi` gives them types, so that mypy checks our own attributes."""

from keras import Layer, Model
from keras.callbacks import Callback
from keras.losses import Loss

__all__ = ["Callback", "Layer", "Loss", "Model"]
