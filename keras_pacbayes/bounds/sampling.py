"""Upper confidence bounds on the mean of independent variables in [0, 1]."""

import math

import numpy as np
from scipy.special import betaincc, logsumexp

from keras_pacbayes.bounds.inversion import kl_inverse, largest_risk

_BETS = np.array([1 - 2.0**-k for k in range(1, 6)] + [2.0**-k for k in range(2, 9)])


def chernoff_kl(mean: float, count: int, delta: float) -> float:
    """Bounds the average of the variables' expectations, which need not be equal."""
    return kl_inverse(mean, -math.log(delta) / count)


def fixed_bets(
    values: np.ndarray, delta: float, exposures: np.ndarray | None = None, copies: int = 1
) -> float:
    """Like `chernoff_kl`, but tighter when the values vary little, as group means do.

    The bets are fixed: adaptive ones fail when rows arrive in order of difficulty. With
    `exposures`, each between its value and 1, it bounds E[value] / E[exposure] instead.
    Each value stands for `copies` equal ones.
    """
    values = np.asarray(values, np.float64)
    pairs = values + 1j * (1.0 if exposures is None else np.asarray(exposures, np.float64))
    distinct, counts = np.unique(pairs, return_counts=True)
    losses, stakes = distinct.real, distinct.imag
    if not (distinct.size and np.all((losses >= 0) & (losses <= stakes) & (stakes <= 1))):
        raise ValueError("`values` must be a non-empty array of numbers in [0, 1].")
    threshold = math.log(len(_BETS)) - math.log(delta)

    def is_plausible(u: float) -> bool:
        log_wealth = np.log1p(np.outer(_BETS, (u * stakes - losses) / (1 - u))) @ counts
        return bool(logsumexp(float(copies) * log_wealth) < threshold)

    return largest_risk(is_plausible)


def clopper_pearson(errors: float, count: int, delta: float) -> float:
    """The exact bound for identically distributed variables that are 0 or 1."""
    if errors == count:
        return 1.0

    def is_plausible(risk: float) -> bool:
        return bool(betaincc(errors + 1, count - errors, risk) >= delta)

    # By bisection, since SciPy 1.17's inverse of this function is far too low at 999 errors.
    return largest_risk(is_plausible, low=errors / count)
