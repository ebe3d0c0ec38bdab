"""Finding the padding in rows, and giving a row more or less of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.reading.arrays import Batch

_FILLS_TRIED = 3

# A word or mark that rows begin or end with seldom comes twice in a row. Padding often does.
_SHARE_OF_LONG_RUNS = 0.2


class PaddedRow(NamedTuple):
    """One row, of whose positions along `axis` the last or first `length` are padding.

    Attributes:
        leaves: the flat positions of the inputs that have that axis, such as tokens and their mask.
    """

    x: Nest
    leaves: tuple[int, ...]
    axis: int
    at_end: bool
    length: int

    @property
    def width(self) -> int:
        return trees.flatten(self.x)[self.leaves[0]].shape[self.axis]

    def with_padding(self, length: int) -> Nest:
        positions = np.minimum(np.arange(self.width - self.length + length), self.width - 1)
        if not self.at_end:
            positions = (self.width - 1 - positions)[::-1]
        parts = [
            np.take(leaf, positions, self.axis) if number in self.leaves else leaf
            for number, leaf in enumerate(trees.flatten(self.x))
        ]
        return trees.pack_sequence_as(self.x, parts)


def padded_rows(batches: Sequence[Batch]) -> Iterator[PaddedRow]:
    """The most padded row of each batch, for each axis whose length differs between the batches.

    Of a single batch, the first axis of a row is searched.
    """
    for leaves, axis in _varying_axes(batches):
        prints = [_position_prints(batch, leaves, axis) for batch in batches]
        zero = fingerprints.of_rows([np.zeros((1, 1))] * len(leaves))[0]
        for at_end in (True, False):
            oriented = prints if at_end else [each[:, ::-1] for each in prints]
            for batch, lengths in zip(batches, _padding_lengths(oriented, zero), strict=False):
                row = int(np.argmax(lengths))
                if lengths[row]:
                    yield PaddedRow(batch.take([row]).x, leaves, axis, at_end, int(lengths[row]))


def _varying_axes(batches: Sequence[Batch]) -> list[tuple[tuple[int, ...], int]]:
    """Inputs whose lengths along an axis always agree were padded together."""
    together = defaultdict(list)
    for number, parts in enumerate(zip(*(trees.flatten(b.x) for b in batches), strict=True)):
        for axis in range(1, min(part.ndim for part in parts)):
            lengths = tuple(part.shape[axis] for part in parts)
            if len(set(lengths)) > 1 or (len(batches) == 1 and axis == 1):
                together[axis, lengths].append(number)
    return [(tuple(leaves), axis) for (axis, _), leaves in together.items()]


def _position_prints(batch: Batch, leaves: tuple[int, ...], axis: int) -> np.ndarray:
    """A fingerprint of each position's values, shaped (rows, positions)."""
    parts = [np.moveaxis(trees.flatten(batch.x)[number], axis, 1) for number in leaves]
    flat = [part.reshape(part.shape[0] * part.shape[1], -1) for part in parts]
    return fingerprints.of_rows(flat).reshape(parts[0].shape[:2])


def _padding_lengths(prints: list[np.ndarray], zero: np.uint64) -> list[np.ndarray]:
    """For each batch, the padding at the end of each row. Empty if there is none.

    Padding is a value that ends rows in runs of unequal length, far more often than its frequency
    elsewhere explains. Unless it is `zero`, it also repeats.
    """
    ends, counts = np.unique(np.concatenate([each[:, -1] for each in prints]), return_counts=True)
    for fill in ends[np.argsort(-counts)][:_FILLS_TRIED]:
        runs = [np.cumprod(each[:, ::-1] == fill, axis=1).sum(axis=1) for each in prints]
        in_runs = sum(int(run.sum()) for run in runs)
        elsewhere = sum(int(np.sum(each == fill)) for each in prints) - in_runs
        others = sum(int(np.sum(each != fill)) for each in prints)
        by_chance = counts.sum() * elsewhere / max(others, 1)
        is_uneven = any(run.min() < run.max() for run in runs)
        lengths = np.concatenate(runs)
        is_filler = fill == zero or np.mean(lengths[lengths > 0] > 1) >= _SHARE_OF_LONG_RUNS
        if is_uneven and is_filler and in_runs > 2 * by_chance + 5 * np.sqrt(by_chance) + 2:
            widths = (each.shape[1] for each in prints)
            return [np.minimum(run, width - 1) for run, width in zip(runs, widths, strict=True)]
    return []
