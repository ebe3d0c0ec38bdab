"""Layers with Keras's own `enable_lora`, whose factors a saved file merges into the kernel."""

import keras
import numpy as np

from keras_pacbayes import _graph, _internals
from keras_pacbayes.layers.sharding import Assignments


def unsaved_weights(network: keras.Model) -> list[keras.Variable]:
    """The weights that Keras does not load as they were."""
    return [weight for layer in _lora_layers(network) for weight in _internals.own_weights(layer)]


def as_saved(network: keras.Model, substituted: Assignments) -> Assignments:
    """`substituted`, and then the values that saving and loading would give other weights."""
    merged = list(substituted)
    for layer in _lora_layers(network):
        name = "embeddings" if isinstance(layer, keras.layers.Embedding) else "kernel"
        base, *factors = _internals.lora_weights(layer, name)
        with _internals.Substitution(substituted):
            merged.append((base, np.asarray(getattr(layer, name), base.numpy().dtype)))
        merged += [(factor, np.zeros_like(factor.numpy())) for factor in factors]
    return merged


def _lora_layers(network: keras.Model) -> list[keras.Layer]:
    layers = (part.layer for part in _graph.layers_of(network))
    return [a for a in layers if _internals.is_stock(a) and getattr(a, "lora_enabled", False)]
