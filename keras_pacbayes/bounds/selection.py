"""Choosing a threshold on the same rows that certify it."""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np

MOST_STARTS = 4
PILOT_SHARE = 0.1
"""Of the rows. They place the grid and the starts of a walk, and then take no part in its tests."""

# A start allows for chance in how many rows reach it.
_SPARE = 1.15

PValue = Callable[[int], float]
"""By a threshold's place in their order: against the hypothesis that it misses the target."""


def fewest_rows(rate: float, delta: float) -> int:
    """How many it takes, if none fails, to certify that failures are rarer than `rate`."""
    return math.ceil(math.log(delta) / math.log1p(-rate))


def last_of_monotone(p_value: PValue, count: int, delta: float) -> int | None:
    """The last that passes, where each threshold fails on all rows that the one before does."""
    passed = bisect.bisect_left(range(count), True, key=lambda place: p_value(place) > delta)
    return passed - 1 if passed else None


def starts_of(expected: np.ndarray, most: float, rate: float, delta: float) -> list[int]:
    """From the first threshold with enough rows to pass, towards one with `most` rows.

    `expected` rises, and says how many rows each threshold is likely to be tested on.
    """
    # About one for each doubling, since every start thins out the level of the others.
    count = int(np.clip(round(math.log2(max(most, 1) / fewest_rows(rate, delta))), 1, MOST_STARTS))
    fewest = _SPARE * fewest_rows(rate, delta / count)
    sizes = np.geomspace(fewest, max(most, fewest), count, endpoint=False)
    return np.minimum(np.searchsorted(expected, sizes), len(expected) - 1).tolist()


def walk(p_value: PValue, count: int, starts: Sequence[int], delta: float) -> dict[int, float]:
    """The thresholds that pass, with their levels. All hold together, by Learn then Test.

    Each start brings an equal part of `delta`. A pass hands its level on, and a failure loses it.
    Neither the order nor the starts may depend on the rows that are tested.
    """
    passed, level = {}, 0.0
    for place in range(count):
        level += delta * starts.count(place) / len(starts)
        if level and p_value(place) <= level:
            passed[place] = level
        else:
            level = 0.0
    return passed
