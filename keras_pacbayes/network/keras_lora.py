"""Layers with Keras's own `enable_lora`, whose factors a saved file merges into the kernel."""

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import Assignments


def unsaved_weights(network: keras.Model) -> list[keras.Variable]:
    """The weights that Keras does not load as they were."""
    return [
        weight for layer in _lora_layers(network) for weight in keras_private.own_weights(layer)
    ]


def as_saved(network: keras.Model, substituted: Assignments) -> Assignments:
    """`substituted`, and then the values that saving and loading would give other weights."""
    merged = list(substituted)
    for layer in _lora_layers(network):
        name = "embeddings" if isinstance(layer, keras.layers.Embedding) else "kernel"
        base, *factors = keras_private.lora_weights(layer, name)
        with keras_private.Substitution(substituted):
            merged.append((base, np.asarray(getattr(layer, name), base.numpy().dtype)))
        merged += [(factor, np.zeros_like(factor.numpy())) for factor in factors]
    return merged


def _lora_layers(network: keras.Model) -> list[keras.Layer]:
    layers = (part.layer for part in graph.layers_of(network))
    return [a for a in layers if keras_private.is_stock(a) and getattr(a, "lora_enabled", False)]
