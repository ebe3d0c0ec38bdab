"""Whether a bound holds for repeated inputs that were declared neither copies nor chance.

It is the larger of two: one on all rows, which holds for chance repeats, and one on the inputs
that training did not see, once each, which holds for copies. These are the cases that remain.
"""

import keras
import numpy as np

from keras_pacbayes.data import label_counts
from keras_pacbayes.data.census import UNKNOWN, Census
from keras_pacbayes.data.rows import Rows

_FEWEST_NEW = 20
# Fewer repeated inputs than these leave too few copies in training to move a bound.
_FEW_REPEATED, _FEW_REPEATED_SHARE = 3, 0.01
_CONFLICTING_SHARE = 0.05
_MOST_COLUMNS = 32
_DECLARE = (
    'If identical inputs are independent examples, which new data repeat too, pass `duplicates="'
    'natural"`. If they are copies, pass `duplicates="copies"` here and to `split`, which then '
    "keeps them on one side."
)


def repeat_problems(rows: Rows, knows_training: bool, has_classes: bool) -> list[str]:
    """`knows_training`: whether `rows.seen` covers all that the model has seen."""
    every = rows.readings[-1].n
    if rows.n < min(_FEWEST_NEW, every / 2) and (rows.duplicates == UNKNOWN or not rows.n):
        units = "groups" if rows.unit == "group" else "rows"
        return [
            f"Only {rows.n:,} of the {every:,} {units} are left if inputs that are identical, or "
            "have the same tokens, count once, and those seen in training not at all. Use rows "
            f"that were set aside before any training. {_DECLARE}"
        ]
    if rows.duplicates != UNKNOWN or not rows.has_repeats:
        return []
    if has_classes and (shift := _class_of_the_repeats(rows)):
        return [
            f"Class {rows.class_name(shift.label)} makes up {shift.now:.0%} of the inputs that "
            f"repeat most, and {shift.before:.0%} of the others. If it was oversampled, pass the "
            f"rows as they were before that, and oversample only in training. {_DECLARE}"
        ]
    if not knows_training and (count := _repeats_that_may_be_split_copies(rows)):
        return [
            f"{count:,} inputs occur more than once, so the model may have trained on copies of "
            "these rows. Pass its training rows as `trained_on=`, which settles that. "
            f"{_DECLARE}"
        ]
    return []


def repeat_cautions(rows: Rows) -> list[str]:
    """Says why a bound is wider than the number of rows suggests."""
    if rows.duplicates != UNKNOWN or 2 * rows.n > rows.readings[-1].n:
        return []
    return [
        f"The repeated inputs may be copies, so the bound also had to hold on the {rows.n:,} "
        f'{rows.unit}s that are new. If they are independent examples, `duplicates="natural"` is '
        "tighter."
    ]


def _class_of_the_repeats(rows: Rows) -> label_counts.Shift | None:
    """Compares the inputs that occur more than 1, 2, 4, ... times with the rest."""
    census = rows.census
    if (census.classes == label_counts.UNKNOWN).any():
        return None
    _, first, counts = np.unique(census.inputs, return_index=True, return_counts=True)
    counts += np.isin(census.taken[first], rows.seen)
    classes, units = census.classes[first], census.declared_units()[first]
    for most in 2 ** np.arange(int(counts.max() - 1).bit_length()):
        sides = (counts <= most, counts > most)
        shares = (label_counts.effective_counts(classes[s], units[s]) for s in sides if s.any())
        if all(map(np.any, sides)) and (shift := label_counts.largest_shift(*shares)):
            return shift
    return None


def _repeats_that_may_be_split_copies(rows: Rows) -> int:
    """The number of repeated inputs, or 0 if they show that they are something else."""
    census = rows.census
    # Rows of one group stay together, so only repeats between groups can have been split.
    pairs = np.unique(np.stack([census.taken, census.declared_units().astype(np.uint64)]), axis=1)
    inputs, counts = np.unique(pairs[0], return_counts=True)
    repeated = int(np.sum(counts > 1))
    if repeated <= max(_FEW_REPEATED, _FEW_REPEATED_SHARE * len(inputs)):
        return 0
    if counts.min() == counts.max():  # A split by row would have left uneven numbers.
        return 0
    if not _is_small_table(census):  # Texts and images are often labelled several times.
        return repeated
    # In a table, copies share their label.
    labelled = np.unique(np.stack([census.inputs, census.keys]), axis=1)
    conflicting = np.sum(np.unique(labelled[0], return_counts=True)[1] > 1)
    return 0 if conflicting > max(1, _CONFLICTING_SHARE * repeated) else repeated


def _is_small_table(census: Census) -> bool:
    leaves = keras.tree.flatten(census.probes[0].x)
    is_one_text = len(leaves) == 1 and leaves[0].dtype.kind in "OSU" and leaves[0][:1].size == 1
    return not is_one_text and sum(leaf[:1].size for leaf in leaves) <= _MOST_COLUMNS
