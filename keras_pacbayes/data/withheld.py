"""The common inputs that `split` has kept from some rows, in this process.

No model's record shows such an input if it went to a test set, or to a plain model's training.
"""

import collections

import numpy as np

from keras_pacbayes.data.census import Census, are_common, has_common_input

_MOST_SPLITS = 16

# For each such split, the inputs on the side that lacks the common one.
_LACKING: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_SPLITS)


def note_split(census: Census, in_first: np.ndarray) -> int:
    """Remembers a split that keeps identical inputs together. Returns a common input's rows."""
    inputs, counts = np.unique(census.inputs, return_counts=True)
    if not has_common_input(counts):
        return 0
    common = inputs[are_common(counts)]
    for side in (census.inputs[in_first], census.inputs[~in_first]):
        if not np.isin(common, side).all():
            _LACKING.append(np.unique(side))
    return int(counts.max())


def lacks_a_common_input(census: Census) -> bool:
    return any(np.isin(census.inputs, side).all() for side in _LACKING)
