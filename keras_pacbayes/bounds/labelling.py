"""Drawing the rows to label by a guess at their loss, so that their scores stay unbiased."""

import math
from typing import NamedTuple

import numpy as np

# The cap may not depend on the pool, so it is set for a typical model.
_TYPICAL_ERROR = 0.05
_BISECTIONS = 60


class Picked(NamedTuple):
    """One row from each block, and its score if the model is right on it, and if it is wrong."""

    rows: np.ndarray
    if_right: np.ndarray
    if_wrong: np.ndarray


def cap_for(budget: int) -> float:
    """The largest score. A higher one lets sure rows be drawn more rarely, and costs a little."""
    return 1 + 0.1 * math.log1p(budget * _TYPICAL_ERROR)


def chances(guesses: np.ndarray, cap: float) -> np.ndarray:
    """For `guesses` shaped (blocks, rows), each row's chance of being drawn from its block."""
    size, means = guesses.shape[1], guesses.mean(axis=1, keepdims=True)
    floor, spread = (1 - guesses) / (size * (cap - means)), np.sqrt(guesses * (1 - guesses))
    low, high = np.zeros_like(means), 1 / spread.sum(axis=1, keepdims=True)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_over = np.maximum(floor, middle * spread).sum(axis=1, keepdims=True) > 1
        low, high = np.where(is_over, low, middle), np.where(is_over, middle, high)
    found = np.maximum(floor, low * spread)
    return found / found.sum(axis=1, keepdims=True)


def draw(guesses: np.ndarray, budget: int, cap: float, noise: np.random.Generator) -> Picked:
    """`guesses` lie strictly between 0 and 1. A score's mean is its block's error rate."""
    size = len(guesses) // budget
    blocks = noise.permutation(len(guesses))[: size * budget].reshape(budget, size)
    odds = chances(guesses[blocks], cap)
    places = np.sum(np.cumsum(odds, axis=1)[:, :-1] <= noise.random((budget, 1)), axis=1)
    rows, weights = blocks[range(budget), places], 1 / (size * odds[range(budget), places])
    if_right = guesses[blocks].mean(axis=1) - guesses[rows] * weights
    return Picked(rows, if_right, np.minimum(if_right + weights, cap))
