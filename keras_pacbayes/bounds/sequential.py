"""A test for a rise in the mean of a stream, whose false-alarm probability holds for ever.

At every step a small stake is put on "the mean rises from here on". The stakes add up to 1, and
while the mean is at most `rate` no bet gains on average. By Ville's inequality the wealth then
ever reaches 1 / delta with probability at most delta. Losses on old bets are not held against new
ones, so a quiet spell costs nothing.
"""

import numpy as np
from scipy.special import logsumexp

BETS = 2.0 ** -np.arange(0.5, 8.5, 0.75)
"""The share of the way from `rate` to 1 that the mean is bet to have moved."""

NO_WEALTH = -1e30


def log_stakes(first: int, count: int, horizon: int) -> np.ndarray:
    """The stakes at steps `first`, `first + 1`, ...: about 1 / horizon until the horizon.

    They telescope: those from step t on add up to horizon / (horizon + t).
    """
    steps = float(horizon + first) + np.arange(count)
    return np.log(horizon) - np.log(steps) - np.log(steps + 1)


def advance(
    log_wealth: np.ndarray, values: np.ndarray, rate: float, first: int, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each bet's log wealth after `values` in [0, 1], and the log of their mean at every step."""
    gains = np.log1p(np.outer(values / rate - 1, BETS))
    growth = np.cumsum(gains, axis=0)
    stakes = log_stakes(first, len(values), horizon)[:, None] - (growth - gains)
    wealth = growth + np.logaddexp(log_wealth, np.logaddexp.accumulate(stakes, axis=0))
    return wealth[-1], logsumexp(wealth, axis=1) - np.log(len(BETS))
