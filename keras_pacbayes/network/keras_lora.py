"""Layers with Keras's own `enable_lora`, which Keras does not load as they were.

A file has their factors merged into the kernel. A loaded Dense or Embedding forgets its alpha, and
a layer that another one builds, as attention does, forgets LoRA altogether.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes.network import graph
from keras_pacbayes.network.graph import Located
from keras_pacbayes.network.reference import Assignments


def settings(network: keras.Layer) -> list[list[Any]]:
    """For each such layer, its number in `layers_of`, its rank and its alpha."""
    return [
        [number, int(layer.lora_rank), float(layer.lora_alpha)]
        for number, (layer, _, _) in enumerate(graph.layers_of(network))
        if _adapted_weight(layer)
    ]


def restore(network: keras.Layer, known: Sequence[Sequence[Any]]) -> None:
    """Gives a network that was rebuilt from its config the `settings` of the original."""
    parts = graph.layers_of(network)
    for number, rank, alpha in known:
        layer = parts[number].layer
        if not layer.lora_enabled:
            layer.enable_lora(rank)
        layer.lora_alpha = alpha


def carry_over(network: keras.Layer, copy: keras.Layer) -> None:
    restore(copy, settings(network))
    for original, copied in zip(unsaved_weights(network), unsaved_weights(copy), strict=True):
        copied.assign(original.numpy())


def unsaved_weights(network: keras.Layer) -> list[keras.Variable]:
    return [weight for part in _parts(network) for weight in keras_private.own_weights(part.layer)]


def as_saved(network: keras.Model, substituted: Assignments) -> Assignments:
    """`substituted`, and then the values that saving and loading would give other weights.

    They are None for factors that a loaded layer may lack.
    """
    merged = list(substituted)
    for layer, _, in_graph in _parts(network):
        name = _adapted_weight(layer)
        base, *factors = keras_private.lora_weights(layer, name)
        with keras_private.Substitution(substituted):
            merged.append((base, np.asarray(getattr(layer, name), base.numpy().dtype)))
        merged += [(each, np.zeros_like(each.numpy()) if in_graph else None) for each in factors]
    return merged


def _parts(network: keras.Layer) -> list[Located]:
    return [part for part in graph.layers_of(network) if _adapted_weight(part.layer)]


def _adapted_weight(layer: keras.Layer) -> str:
    """Its name, or "" for a layer without LoRA."""
    if not getattr(layer, "lora_enabled", False):
        return ""
    return next((n for n in ("kernel", "embeddings") if hasattr(layer, f"lora_{n}_a")), "")
