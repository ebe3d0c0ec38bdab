"""Telling that a model is unchanged, far faster than its digest does."""

import operator

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.network import graph


class Snapshot:
    """A copy of the weights, and the objects that the layers hold, such as vocabularies."""

    def __init__(self, model: keras.Model) -> None:
        self._layers = [part.layer for part in graph.layers_of(model)]
        self._attributes = self._current_attributes()
        self._weights = graph.all_weights(model)
        self._copies = backend.resident([np.array(weight.numpy()) for weight in self._weights])
        self._are_equal = backend.compiled(self._compare, self._weights)

    def is_current(self) -> bool:
        """False need not mean a change that matters."""
        now = self._current_attributes()
        if len(now) != len(self._attributes) or not all(map(operator.is_, now, self._attributes)):
            return False
        return bool(self._are_equal(self._copies()))

    def _current_attributes(self) -> list[object]:
        return [value for layer in self._layers for value in vars(layer).values()]

    def _compare(self, copies: list[Tensor]) -> Tensor:
        pairs = zip(self._weights, copies, strict=True)
        are_equal = [ops.all(weight.value == copy) for weight, copy in pairs]
        return ops.all(ops.stack([True, *are_equal]))
