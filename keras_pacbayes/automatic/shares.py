"""How many of the rows train the network. It follows from their number alone."""

import math
from typing import Any

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes.bounds.classical import MINIMUM_ROWS

FEWEST_TO_SPLIT = 20

# Numbers of rows, and the best shares for them on power-law learning curves.
_FROM_SCRATCH = {200: 0.6, 100_000: 0.85}
_PRETRAINED = 0.6

# The nearer the first model is to one trained on all rows, the less the two disagree.
_LEAST_FOR_A_TRANSFER = {500: 0.7, 2000: 0.8}


def prior_fraction(wanted: Any, n: int, is_from_scratch: bool, is_transferred: bool) -> float:
    """`wanted` is the user's argument."""
    if wanted is None:
        if n < FEWEST_TO_SPLIT:
            return 0.0
        share = _at(n, _FROM_SCRATCH) if is_from_scratch else _PRETRAINED
        if is_transferred:
            share = max(share, _at(n, _LEAST_FOR_A_TRANSFER))
        return min(share, 1 - MINIMUM_ROWS / n)
    fraction = validate.probability("prior_fraction", wanted)
    if n - round(fraction * n) < MINIMUM_ROWS:
        raise ValueError(
            f"`prior_fraction={fraction}` leaves fewer than {MINIMUM_ROWS} of the {n:,} "
            "independent examples for the bound. Lower it."
        )
    return fraction


def _at(n: int, curve: dict[int, float]) -> float:
    return float(np.interp(math.log(n), np.log([*curve]), [*curve.values()]))
