"""Rows that have been counted, with or without labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _arguments, _internals
from keras_pacbayes._typing import Nest
from keras_pacbayes.data.arrays import Batch, reject_non_finite
from keras_pacbayes.data.census import DUPLICATES, Census, reread, take_census
from keras_pacbayes.data.sources import Source, open_source
from keras_pacbayes.models.adapted import base_of
from keras_pacbayes.models.conversion import check_inputs
from keras_pacbayes.models.stochastic_model import network_of

FIRST_ROWS = 16


@dataclass(frozen=True)
class Rows:
    """`first_rows` are a few of the rows, to probe the model with."""

    source: Source
    census: Census
    duplicates: str
    first_rows: Batch

    @cached_property
    def _units(self) -> np.ndarray:
        return self.census.units(self.duplicates)

    @property
    def n(self) -> int:
        """The number of independent examples or groups."""
        return int(self._units.max()) + 1

    @property
    def merges_copies(self) -> bool:
        return self.n <= int(self.census.declared_units().max())

    @property
    def unit(self) -> str:
        if self.census.groups is not None:
            return "group"
        return "distinct input" if self.merges_copies else "example"

    @property
    def readings(self) -> list[np.ndarray]:
        """Each row's unit, for each way of reading the rows.

        Identical inputs are either copies, which count once, or chance repeats, which count as
        often as they occur. Each reading gets its bound and the larger is reported, so the result
        holds whichever is true.
        """
        return [self._units, *([self.census.declared_units()] * self.merges_copies)]

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of the empirical risk, shaped (readings, rows)."""
        return np.stack([1 / ((u.max() + 1) * np.bincount(u)[u]) for u in self.readings])

    def read_labels(self, batch: Batch) -> Nest:
        return None

    def chunks(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """All rows with their positions in the census, sorted within a chunk by fingerprint.

        That order looks random, and is the same however the user shuffled the chunk.
        """
        for chunk, positions in reread(self.source, self.census, self.read_labels):
            order = np.argsort(self.census.keys[positions], kind="stable")
            yield chunk.take(order), positions[order]

    def blocks(self, size: int) -> Iterator[tuple[Batch, np.ndarray]]:
        """`chunks`, cut into pieces of at most `size` rows."""
        for chunk, positions in self.chunks():
            for start in range(0, chunk.size, size):
                yield chunk.take(slice(start, start + size)), positions[start : start + size]

    def identity(self) -> list[np.ndarray]:
        """Equal for two sets of rows only if they are measured and counted alike."""
        return [self.census.keys.view(np.int64), *self.readings]


def open_inputs(model: keras.Model, x: Any) -> Source:
    """Without labels to count by, only the model tells a short list of rows from one of inputs."""
    inputs = keras.tree.flatten(_internals.graph_inputs(base_of(network_of(model))))
    if isinstance(x, list) and len(inputs) == 1 and inputs[0] is not None:
        row_shapes = {np.shape(row) for row in x}
        if [len(shape) + 1 for shape in row_shapes] == [len(inputs[0].shape)]:
            x = np.asarray(x)
    return open_source(x, None, needs_labels=False)


def read_unlabelled(
    model: keras.Model, x: Any, groups: Any, duplicates: str, argument: str
) -> Rows:
    _arguments.choice("duplicates", duplicates, DUPLICATES)
    source = open_inputs(model, x)
    first_rows = source.first_rows(FIRST_ROWS)
    reject_non_finite(first_rows.x, argument)
    check_inputs(network_of(model), first_rows.x, argument)
    return Rows(source, take_census(source, groups, lambda _: None), duplicates, first_rows)
