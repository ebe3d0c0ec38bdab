"""Upper confidence bounds on the mean of independent variables in [0, 1]."""

import math

import numpy as np
from scipy.special import betainccinv, logsumexp

from keras_pacbayes.bounds.inversion import kl_inverse, largest_risk, round_up

_BETS = np.array([1 - 2.0**-k for k in range(1, 6)] + [2.0**-k for k in range(2, 9)])


def chernoff_kl(mean: float, count: int, delta: float) -> float:
    """Bounds the average of the variables' expectations, which need not be equal."""
    return kl_inverse(mean, -math.log(delta) / count)


def fixed_bets(values: np.ndarray, delta: float) -> float:
    """Like `chernoff_kl`, but tighter when the values vary little, as group means do.

    The bets are fixed: adaptive ones fail when rows arrive in order of difficulty.
    """
    distinct, counts = np.unique(np.asarray(values, np.float64), return_counts=True)
    if not (distinct.size and distinct[0] >= 0 and distinct[-1] <= 1):
        raise ValueError("`values` must be a non-empty array of numbers in [0, 1].")
    threshold = math.log(len(_BETS)) - math.log(delta)

    def is_plausible(u: float) -> bool:
        log_wealth = np.log1p(np.outer(_BETS, (u - distinct) / (1 - u))) @ counts
        return bool(logsumexp(log_wealth) < threshold)

    return largest_risk(is_plausible)


def clopper_pearson(errors: int, count: int, delta: float) -> float:
    """The exact bound for identically distributed variables that are 0 or 1."""
    if errors == count:
        return 1.0
    return round_up(betainccinv(errors + 1, count - errors, delta))
