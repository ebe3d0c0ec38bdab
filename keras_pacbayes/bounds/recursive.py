"""Recursive PAC-Bayes: a posterior's risk from a bound on the predictor that it started from."""

from typing import NamedTuple

from keras_pacbayes.bounds.inversion import round_up


class SplitBounds(NamedTuple):
    """Upper bounds on three means, for the loss l of a new draw and l' of the earlier predictor.

    Attributes:
        loss: of l.
        worse: of max(l - l', 0).
        not_better: of 1 - max(l' - l, 0).
    """

    loss: float
    worse: float
    not_better: float


def through_previous(bounds: SplitBounds, previous: float) -> float:
    """The split-kl bound on the excess loss l - l', added to the bound on l'."""
    return round_up(max(previous + bounds.worse - (1 - bounds.not_better), 0.0))


def recursive(bounds: SplitBounds, previous: float) -> float:
    """The bound for the excess loss l - gamma l' holds for all gamma in [0, 1] at once.

    It is linear in gamma, so one of the two ends is the best.
    """
    return min(bounds.loss, through_previous(bounds, previous))
