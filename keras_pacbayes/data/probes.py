"""Choosing a few distinct rows from across a data set, to try a model on."""

from collections.abc import Hashable

import numpy as np

from keras_pacbayes.data.reading.arrays import Batch, joined, rows_within

_BYTES_PER_SHAPE = 2**24
_FEWEST_ROWS, _MOST_ROWS = 16, 128
_MOST_SHAPES = 16


class Probes:
    """For each shape of row, keeps those with the lowest fingerprints.

    They are a random choice among the distinct inputs, however the rows are sorted.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[np.ndarray, Batch]] = {}
        self._input_shapes: set[Hashable] = set()

    @property
    def one_shape(self) -> bool:
        return len(self._input_shapes) == 1

    def add(self, rows: Batch, prints: np.ndarray) -> None:
        self._input_shapes.add(Batch(rows.x, None).row_shapes)
        count = int(np.clip(rows_within(_BYTES_PER_SHAPE, rows), _FEWEST_ROWS, _MOST_ROWS))
        shape = rows.row_shapes
        prints, rows = _lowest(prints, rows, count)
        if shape in self._kept:
            earlier_prints, earlier_rows = self._kept[shape]
            together = np.concatenate([earlier_prints, prints]), joined([earlier_rows, rows])
            prints, rows = _lowest(*together, count)
        self._kept[shape] = (prints, rows)
        if len(self._kept) > _MOST_SHAPES:
            del self._kept[max(self._kept, key=self._rank)]

    def batches(self) -> tuple[Batch, ...]:
        """One for each shape, the largest first."""
        return tuple(self._kept[shape][1] for shape in sorted(self._kept, key=self._rank))

    def _rank(self, shape: Hashable) -> tuple[int, int]:
        prints, _ = self._kept[shape]
        return -len(prints), int(prints[0])


def _lowest(prints: np.ndarray, rows: Batch, count: int) -> tuple[np.ndarray, Batch]:
    distinct, positions = np.unique(prints, return_index=True)
    return distinct[:count], rows.take(positions[:count])
