"""Gaffke's bound on the mean of independent, identically distributed values that are at most 1.

It is a quantile of the mean of the values and one more of 1, under uniform Dirichlet weights.
Whatever is approximated here errs upwards. docs/bounds.md has the proofs.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from keras_pacbayes.bounds.classical import round_up

Histogram = Mapping[str, float]
"""How often each value occurs, by its `repr`."""

MOST_VALUES = 4096
"""With more distinct values than these, a cheaper and looser form is used."""
_NEARLY_ONE = 1 - 1e-12

# Of the integral: its step in units of the integrand's width, and how its terms are summed.
_STEP, _TERMS_AT_ONCE, _MOST_TERMS = 0.2, 64, 2048
_PRECISION = 1e-9


class Units(NamedTuple):
    """Independent units, for a rate that is their mean value over their mean exposure.

    A value is at most its exposure, which is at most 1. `counts` says how often each pair occurs.
    """

    values: np.ndarray
    exposures: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, exposures: np.ndarray) -> "Units":
        distinct, counts = np.unique(values + 1j * exposures, return_counts=True)
        return cls(distinct.real, distinct.imag, counts)

    @classmethod
    def counted_in(cls, histogram: Histogram) -> "Units":
        values, counts = np.array([*map(float, histogram)]), np.array([*histogram.values()])
        if not (len(values) and values.max() <= 1 and values.min() > -math.inf):
            raise ValueError("A histogram must hold finite values that are at most 1.")
        return cls(values, np.ones(len(values)), counts)

    @property
    def rate(self) -> float:
        exposure = self.counts @ self.exposures
        return float(self.counts @ self.values / exposure) if exposure else 1.0


def histogram_of(values: np.ndarray, levels: int = 1000) -> dict[str, int]:
    """Few enough to store: each value is raised to the largest of its neighbours in one bin."""
    distinct, counts = np.unique(np.asarray(values, np.float64), return_counts=True)
    if len(distinct) > levels:
        # Bins that follow the root of the density raise the mean least.
        place = np.cumsum(np.sqrt(np.diff(distinct, prepend=distinct[0])))
        bins = np.ceil(place / place[-1] * (levels - 1))
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        distinct, counts = np.maximum.reduceat(distinct, starts), np.add.reduceat(counts, starts)
    return dict(zip(map(repr, distinct.tolist()), counts.tolist(), strict=True))


def upper_bound(units: Units, delta: float) -> float:
    """Never below 0, nor below the measured rate."""

    @functools.cache
    def excess(rate: float) -> float:
        return _log_tail(units, rate) - math.log(delta)

    low = max(units.rate, 0.0)
    if low >= _NEARLY_ONE or excess(_NEARLY_ONE) > 0:
        return 1.0
    if excess(low) <= 0:
        return round_up(low)
    root, step = brentq(excess, low, _NEARLY_ONE, xtol=1e-18, rtol=1e-12, disp=False), 1e-11
    while excess(bound := min(root * (1 + step), _NEARLY_ONE)) > 0:
        step *= 4
    return round_up(bound)


def lowest_bound(rate: float, count: int, delta: float) -> float:
    """No `count` units with this measured rate get a lower one, by Grünbaum's inequality."""
    margin = max(-math.log(delta) - 1, 0) / count
    return (rate + margin) / (1 + margin)


def p_value(units: Units, rate: float) -> float:
    """Against the hypothesis that the true rate is `rate` or more."""
    return math.exp(_log_tail(units, rate))


def _log_tail(units: Units, rate: float) -> float:
    """Bounds log P(E > sum of E_i gain_i), for independent standard exponentials."""
    gains = (rate * units.exposures - units.values) / (1 - rate)
    if not (gains * units.counts > 0).any():
        return 0.0
    best_bet = _best_bet(gains, units.counts)
    if len(gains) > MOST_VALUES:
        return best_bet
    return min(best_bet, _by_inversion(gains, units.counts))


def _best_bet(gains: np.ndarray, counts: np.ndarray) -> float:
    """Minus the log wealth of the best constant bet, which is a Chernoff bound on the tail."""
    most = min(_NEARLY_ONE, _NEARLY_ONE / max(-gains.min(), 1))

    def slope(bet: float) -> float:
        return float(counts @ (gains / (1 + bet * gains)))

    if slope(0) <= 0:
        return 0.0
    # Any bet gives a bound, so the search need not converge.
    bet = most if slope(most) >= 0 else brentq(slope, 0, most, xtol=1e-15, disp=False)
    return -float(counts @ np.log1p(bet * gains))


def _by_inversion(gains: np.ndarray, counts: np.ndarray) -> float:
    """Inverts the Laplace transform along a line through its saddle point.

    By Poisson's summation formula the trapezoid rule adds only positive terms to the tail.
    """
    slopes, powers = np.append(gains, -1.0), np.append(counts, 1.0)

    def log_slope(t: float) -> float:
        return 1 / t + float(powers @ (slopes / (1 + t * slopes)))

    saddle = brentq(log_slope, 1e-100, _NEARLY_ONE, xtol=1e-100, rtol=1e-12, disp=False)
    log_peak = -math.log(saddle) - float(powers @ np.log1p(saddle * slopes))
    # Along the line, the integrand is its peak over the product of (1 + i s scale) ** power.
    scales, powers = np.append(slopes / (1 + saddle * slopes), 1 / saddle), np.append(powers, 1.0)
    step, total = _STEP / math.sqrt(powers @ scales**2), 0.5
    for first in range(1, _MOST_TERMS, _TERMS_AT_ONCE):
        turns = np.outer(step * np.arange(first, first + _TERMS_AT_ONCE), scales)
        sizes = np.exp(-0.5 * np.log1p(turns**2) @ powers)
        total += sizes @ np.cos(np.arctan(turns) @ powers)
        # From here on the terms shrink at least as fast as this power of their number.
        decay = powers @ (turns[-1] ** 2 / (1 + turns[-1] ** 2))
        rest = sizes[-1] * (first + _TERMS_AT_ONCE) / (decay - 1) if decay > 1 else math.inf
        if rest < _PRECISION * total:
            break
    return log_peak + math.log(step / math.pi * (total + rest)) + _PRECISION
