"""Texts as a network takes them, so that those which it cannot tell apart count as the same."""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_pacbayes._backend.tensors import to_dense, to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.reading.preprocessing import Preprocessing
from keras_pacbayes.network import graph


def tokenizer_of(
    network: keras.Model, preprocessing: Preprocessing | None
) -> Callable[[Nest], Nest] | None:
    """A function of rows that hold text, if the network or its Task has a tokenizer."""
    if preprocessing and preprocessing.has_preprocessor:
        return lambda x: preprocessing.on_batch(x)[0]
    vectorizers = [
        layer
        for layer in graph.layers_in(network, keras.layers.TextVectorization)
        if layer.get_vocabulary(include_special_tokens=False)
    ]
    return functools.partial(_vectorized, vectorizers) if vectorizers else None


def _vectorized(vectorizers: Sequence[keras.Layer], x: Nest) -> list[np.ndarray]:
    """Which layer reads which column is not known, so each reads them all."""
    parts = []
    for leaf in keras.tree.flatten(x):
        if leaf.dtype.kind not in "OSU":
            parts.append(leaf)
            continue
        for column in leaf.reshape(len(leaf), -1).T:
            parts += [_as_array(layer(to_tensors(column))) for layer in vectorizers]
    return parts


def _as_array(tokens: Nest) -> np.ndarray:
    is_ragged = hasattr(tokens, "to_tensor")
    return np.asarray(tokens.to_tensor() if is_ragged else to_dense(tokens))
