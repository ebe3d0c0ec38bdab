"""Spares repeated fits on the same arrays the taking of their fingerprints."""

import keras
import numpy as np

from keras_pacbayes._support.hashing import digest
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.census import no_labels, take_census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.reading.sources import Source

# A fit has a training set and a validation set.
_MOST_KEPT = 2


class RecentFootprints:
    """Arrays are known by their content, since a user may change one in place."""

    def __init__(self) -> None:
        self._known: dict[str, Footprint] = {}

    def of(self, source: Source) -> Footprint:
        name = _content_digest(source)
        footprint = self._known.pop(name, None) or Footprint.of(
            take_census(source, read_labels=no_labels)
        )
        self._known = dict([*self._known.items(), (name, footprint)][-_MOST_KEPT:])
        return footprint


def _content_digest(source: Source) -> str:
    parts = []
    for x, y in source.pieces():
        leaves = [leaf for leaf in keras.tree.flatten((x, y)) if leaf is not None]
        parts += [fingerprints.layout(x), *map(_leaf_digest, leaves)]
    return digest([*parts, repr(source.columns)])


def _leaf_digest(leaf: np.ndarray) -> str:
    # The bytes of an array of objects are only their addresses.
    values = fingerprints.of_rows(leaf) if leaf.dtype.hasobject else leaf
    return digest([f"{leaf.dtype} {leaf.shape}", values])
