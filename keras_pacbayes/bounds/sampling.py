"""Bounds and tests on the mean of independent variables in [0, 1]."""

import math

import numpy as np
from scipy.special import betaincc, logsumexp

from keras_pacbayes.bounds.classical import kl_inverse, largest_risk

_BETS = np.array([1 - 2.0**-k for k in range(1, 6)] + [2.0**-k for k in range(2, 9)])

BETS = 2.0 ** -np.arange(0.5, 8.5, 0.75)
"""For `advance`: the share of the way from `rate` to 1 that the mean is bet to have moved."""
NO_WEALTH = -1e30


def chernoff_kl(mean: float, count: int, delta: float) -> float:
    """Bounds the average of the variables' expectations, which need not be equal."""
    return kl_inverse(mean, -math.log(delta) / count)


def fixed_bets(values: np.ndarray, delta: float, copies: int = 1) -> float:
    """Like `chernoff_kl`, but tighter when the values vary little, as group means do.

    The bets are fixed: adaptive ones fail when rows arrive in order of difficulty. Each value
    stands for `copies` equal ones.
    """
    distinct, counts = np.unique(np.asarray(values, np.float64), return_counts=True)
    if not (distinct.size and np.all((distinct >= 0) & (distinct <= 1))):
        raise ValueError("`values` must be a non-empty array of numbers in [0, 1].")
    return bets_on(distinct, np.ones(len(counts)), float(copies) * counts, delta)


def bets_on(values: np.ndarray, exposures: np.ndarray, counts: np.ndarray, delta: float) -> float:
    """The same for `gaffke.Units`. By Ville's inequality, their number may depend on them."""
    threshold = math.log(len(_BETS)) - math.log(delta)

    def is_plausible(u: float) -> bool:
        log_wealth = np.log1p(np.outer(_BETS, (u * exposures - values) / (1 - u))) @ counts
        return bool(logsumexp(log_wealth) < threshold)

    return largest_risk(is_plausible)


def clopper_pearson(errors: float, count: int, delta: float) -> float:
    """The exact bound for identically distributed variables that are 0 or 1."""
    if errors == count:
        return 1.0

    def is_plausible(risk: float) -> bool:
        return bool(betaincc(errors + 1, count - errors, risk) >= delta)

    # By bisection, since SciPy 1.17's inverse of this function is far too low at 999 errors.
    return largest_risk(is_plausible, low=errors / count)


def log_stakes(first: int, count: int, horizon: int) -> np.ndarray:
    """The stakes at steps `first`, `first + 1`, ...: about 1 / horizon until the horizon.

    They telescope: those from step t on add up to horizon / (horizon + t).
    """
    steps = float(horizon + first) + np.arange(count)
    return np.log(horizon) - np.log(steps) - np.log(steps + 1)


def advance(
    log_wealth: np.ndarray, values: np.ndarray, rate: float, first: int, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each bet's log wealth after `values` in [0, 1], and the log of their mean at every step.

    It tests for a rise in the mean of a stream. At every step a small stake is put on "the mean
    rises from here on". The stakes add up to 1, and while the mean is at most `rate` no bet gains
    on average. By Ville's inequality the wealth then ever reaches 1 / delta with probability at
    most delta. Losses on old bets are not held against new ones, so a quiet spell costs nothing.
    """
    gains = np.log1p(np.outer(values / rate - 1, BETS))
    growth = np.cumsum(gains, axis=0)
    stakes = log_stakes(first, len(values), horizon)[:, None] - (growth - gains)
    wealth = growth + np.logaddexp(log_wealth, np.logaddexp.accumulate(stakes, axis=0))
    return wealth[-1], logsumexp(wealth, axis=1) - np.log(len(BETS))
