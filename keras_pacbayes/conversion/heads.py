"""Finding the new head that `add_lora` trains along with the adapters."""

import contextlib

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.conversion.training_signs import looks_new
from keras_pacbayes.network import graph, tasks
from keras_pacbayes.network.adapting.adapted import Head
from keras_pacbayes.network.reference import run_with

_MADE_UP_TEXTS = [
    "the meeting was moved to next week",
    "Prices rose in the north, and fell elsewhere.",
    "a long story about two brothers",
    "How do I change my address?",
    "it was better than we had hoped",
    "Nobody liked the new timetable.",
    "small , quiet and rather strange",
    "She said that the results would follow.",
]


def new_heads(base: keras.Model, adapted: set[int]) -> list[Head]:
    """The new Dense layers that no other weights follow, outside any block or backbone.

    `adapted` are the numbers of the layers with adapters. A head begins after the last of them.
    """
    parts = graph.layers_of(base)
    found: list[int] = []
    backbones = [part.layer for part in parts if graph.is_from_keras_hub(part.layer, "Backbone")]
    inside = {id(part.layer) for each in backbones for part in graph.layers_of(each)}
    for number, (layer, path, in_graph) in reversed(list(enumerate(parts))):
        if not keras_private.own_parameters(layer):
            continue
        is_outer = (in_graph or "/" not in path) and id(layer) not in inside
        if number in adapted or not (is_outer and _is_new_dense(layer)):
            break
        found.insert(0, number)
    centres = _typical_inputs(base, [parts[number].layer for number in found])
    return [Head(i, parts[i].path, centres.get(id(parts[i].layer), [])) for i in found]


def _is_new_dense(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.Dense or not layer.trainable or layer.lora_enabled:
        return False
    if layer.quantization_mode == "int8":  # Its kernel is no longer the initializer's.
        return layer.bias is not None and not np.any(layer.bias.numpy())
    return looks_new(layer)


def _typical_inputs(base: keras.Model, layers: list[keras.Layer]) -> dict[int, list[float]]:
    """By layer id, for a Task that takes text. They come from no data, as a prior's must."""
    found: dict[int, list[float]] = {}

    def note(layer: keras.Layer, x: Tensor) -> None:
        rows = np.asarray(x, np.float32).reshape(-1, x.shape[-1])
        found[id(layer)] = np.nan_to_num(rows.mean(axis=0)).tolist()

    if layers and (preprocessor := tasks.preprocessor_of(base)) is not None:
        # A Task that takes something else refuses these in its own way.
        with contextlib.suppress(Exception), keras_private.watching(layers, note):
            tokens = to_numpy(tasks.run_preprocessor(preprocessor, _MADE_UP_TEXTS))
            run_with(base, [], to_tensors(tokens))
    return found
