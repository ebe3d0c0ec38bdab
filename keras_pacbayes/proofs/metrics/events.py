"""The failures that metrics count, and the rows among which each can happen.

An output that is NaN, or no class, counts against the model in each of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_pacbayes.losses.binding.decisions import NO_CLASS


class Observations(NamedTuple):
    """What a classifier made of the rows. A random one may make several passes.

    Attributes:
        labels: each row's class.
        predicted: shaped (passes, rows).
        ranks: the same shape: how many classes score at least as high as the true one.
        scores: shaped (rows, classes). Each column orders the rows as its class's probability does.
        baseline: the classes that another model predicted.
    """

    labels: np.ndarray
    predicted: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    baseline: np.ndarray | None = None

    def claims(self, label: int) -> np.ndarray:
        return np.isin(self.predicted, (label, NO_CLASS))

    @property
    def is_wrong(self) -> np.ndarray:
        return self.predicted != self.labels

    @property
    def baseline_is_wrong(self) -> np.ndarray:
        assert self.baseline is not None
        return (self.baseline != self.labels) & (self.baseline != NO_CLASS)


class Event(NamedTuple):
    """Both functions take what was observed, and the rate's number."""

    happens: Callable[[Observations, int], np.ndarray]
    among: Callable[[Observations, int], np.ndarray] = lambda seen, _: np.ones(
        len(seen.labels), bool
    )


ERROR, MISSED, FALSE_ALARM, OUTSIDE_TOP = "error", "missed", "false_alarm", "outside_top"
WRONG_CALL, WRONG_CLEAR, NO_OVERLAP = "wrong_call", "wrong_clear", "no_overlap"
ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG = "only_new_wrong", "not_only_old_wrong"

MISORDERED = "misordered"
"""One minus the AUC. It is a share of pairs of rows, and so has no `Event`."""

EVENTS = {
    ERROR: Event(lambda seen, _: seen.is_wrong),
    OUTSIDE_TOP: Event(lambda seen, k: seen.ranks > k),
    MISSED: Event(lambda seen, _: seen.is_wrong, among=lambda seen, c: seen.labels == c),
    FALSE_ALARM: Event(Observations.claims, among=lambda seen, c: seen.labels != c),
    WRONG_CALL: Event(lambda seen, _: seen.is_wrong, among=Observations.claims),
    WRONG_CLEAR: Event(
        lambda seen, c: (seen.labels == c) | (seen.predicted == NO_CLASS),
        among=lambda seen, c: seen.predicted != c,
    ),
    NO_OVERLAP: Event(
        lambda seen, _: seen.is_wrong, among=lambda seen, c: (seen.labels == c) | seen.claims(c)
    ),
    ONLY_NEW_WRONG: Event(lambda seen, _: seen.is_wrong & ~seen.baseline_is_wrong),
    NOT_ONLY_OLD_WRONG: Event(lambda seen, _: seen.is_wrong | ~seen.baseline_is_wrong),
}

NEED_SCORES = {MISORDERED, OUTSIDE_TOP}
NEED_A_BASELINE = {ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG}
AMONG_PREDICTIONS = {WRONG_CALL, WRONG_CLEAR, NO_OVERLAP}

SAME_FOR_THE_OTHER_CLASS = {FALSE_ALARM: MISSED, WRONG_CLEAR: WRONG_CALL}
"""With two classes. One bound then serves both."""
