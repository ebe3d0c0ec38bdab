"""Layer numbers in format 1, which counted the helpers that a preprocessor makes when it runs."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_pacbayes.network import graph

_MOST_HELPERS = 2  # A packer and a mask generator.


def without_helpers(network: keras.Model, entries: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Each entry starts with a layer's number and path. The paths show if there were helpers."""
    parts = graph.layers_of(network)
    paths = [part.path for part in parts]
    found = [list(entry) for entry in entries]
    for start, (layer, _, _) in enumerate(parts):
        if graph.is_from_keras_hub(layer, "Preprocessor"):
            end = start + len(graph.layers_of(layer))
            later = [entry for entry in found if entry[0] >= end]
            matches = [
                sum(paths[number - shift :][:1] == [path] for number, path, *_ in later)
                for shift in range(_MOST_HELPERS + 1)
            ]
            for entry in later:
                entry[0] -= matches.index(max(matches))
    return found
