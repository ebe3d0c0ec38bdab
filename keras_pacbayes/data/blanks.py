"""NaN and infinity among the rows."""

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.reading.arrays import Batch


def check_labels(rows: Batch, first_row: int = 0) -> None:
    if blanks := rows_with_blanks(rows.y):
        raise ValueError(
            f"`y` holds NaN or infinity, first in row {first_row + blanks[0]}. Label such rows, "
            "or drop them by a rule that does not look at the model's errors."
        )


def without_blanks(rows: Batch) -> Batch:
    """For a trial before `check_values`, which can name the row."""

    def filled(leaf: np.ndarray | None) -> np.ndarray | None:
        if leaf is None or leaf.dtype.kind != "f":
            return leaf
        return np.nan_to_num(leaf, posinf=0, neginf=0)

    return Batch(*trees.map_structure(filled, (*rows,)))


def rows_with_blanks(arrays: Nest) -> list[int]:
    """For each column and each kind of blank, the first row that has it."""
    found: set[int] = set()
    for leaf in trees.flatten(arrays):
        if leaf is None or leaf.dtype.kind != "f" or np.isfinite(leaf).all():
            continue
        flat = leaf.reshape(len(leaf), -1)
        for blank in (np.isnan(flat), np.isinf(flat)):
            found.update(blank.argmax(axis=0)[blank.any(axis=0)].tolist())
    return sorted(found)
