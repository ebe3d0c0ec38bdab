"""How often each class occurs, and whether two samples differ in that beyond chance."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import rel_entr

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest

UNKNOWN = -1

# Whole numbers beyond this are measurements, not classes.
_MOST_CLASSES = 30_000
_FALSE_ALARM = 1e-5


class Shift(NamedTuple):
    """A class, with its share of the earlier sample and of the new one."""

    label: int
    before: float
    now: float


def classes_of(y: Nest, rows: int) -> np.ndarray:
    """Each row's class, from numbers or one-hot rows. `UNKNOWN` for any other kind of label."""
    unknown = np.full(rows, UNKNOWN, np.int32)
    leaves = trees.flatten(y)
    if len(leaves) != 1 or leaves[0] is None:
        return unknown
    if leaves[0].dtype.kind not in "biuf" or leaves[0].ndim > 2:
        return unknown
    labels = leaves[0].reshape(rows, -1)
    if labels.shape[1] > 1:
        is_one_hot = ((labels == 1).sum(axis=1) == 1) & (np.count_nonzero(labels, axis=1) == 1)
        return np.where(is_one_hot, labels.argmax(axis=1), unknown).astype(np.int32)
    numbers = labels[:, 0].astype(np.float64)
    is_class = (numbers >= 0) & (numbers < _MOST_CLASSES) & (numbers == np.floor(numbers))
    return np.where(is_class, numbers, unknown).astype(np.int32)


def effective_counts(classes: np.ndarray, units: np.ndarray) -> dict[int, float]:
    """Rows by class, scaled down to as many independent ones as their groups are worth."""
    if (classes == UNKNOWN).any():
        return {}
    sizes = np.bincount(units).astype(np.float64)
    worth = sizes.sum() / np.square(sizes).sum()
    labels, counts = np.unique(classes, return_counts=True)
    return dict(zip(labels.tolist(), (worth * counts).tolist(), strict=True))


def largest_shift(before: Mapping[int, float], now: Mapping[int, float]) -> Shift | None:
    """The class whose two shares differ most, if no random split would give that."""
    if not before or not now:
        return None
    labels = sorted({*before, *now})
    counts = np.array([[sample.get(label, 0) for label in labels] for sample in (before, now)])
    totals = counts.sum(axis=1, keepdims=True)
    shares, pooled = counts / totals, counts.sum(axis=0) / totals.sum()
    # Chernoff's bound: the chance of so uneven a division is about exp(-surprise) at most.
    divergences = rel_entr(shares, pooled) + rel_entr(1 - shares, 1 - pooled)
    surprises = (totals * divergences).sum(axis=0)
    worst = int(np.argmax(surprises))
    if surprises[worst] < math.log(2 * len(labels) / _FALSE_ALARM):
        return None
    return Shift(labels[worst], *shares[:, worst].tolist())
