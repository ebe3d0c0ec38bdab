"""Solving for a risk, with every rounding on the safe side."""

import math
from collections.abc import Callable

from scipy.special import rel_entr

# Far above float64's error in these formulas, far below anything that is printed.
_RELATIVE_MARGIN = 1e-10
_ABSOLUTE_MARGIN = 1e-15


def inflate(bound: float) -> float:
    """Covers floating-point error in an upper bound."""
    return float(bound) * (1 + _RELATIVE_MARGIN) + _ABSOLUTE_MARGIN


def round_up(risk: float) -> float:
    """`inflate` for a risk, which is capped at 1."""
    return 1.0 if math.isnan(risk) else min(1.0, inflate(risk))


def largest_risk(is_plausible: Callable[[float], bool], low: float = 0.0) -> float:
    """The upper end of an interval of plausible risks that starts at `low`."""
    high = 1.0
    while low < (middle := (low + high) / 2) < high and high - low > _ABSOLUTE_MARGIN:
        if is_plausible(middle):
            low = middle
        else:
            high = middle
    return round_up(high)


def binary_kl(q: float, p: float) -> float:
    """KL divergence from Bernoulli(p) to Bernoulli(q), for p < 1."""
    failures = 0.0 if q == 1 else (1 - q) * (math.log1p(-q) - math.log1p(-p))
    return float(rel_entr(q, p)) + failures


def kl_inverse(q: float, budget: float) -> float:
    """The largest p >= q with `binary_kl(q, p) <= budget`."""
    if not (0 <= q <= 1 and budget >= 0):
        raise ValueError(f"Expected 0 <= q <= 1 and budget >= 0. Received: q={q}, budget={budget}")
    return largest_risk(lambda p: binary_kl(q, p) <= budget + _ABSOLUTE_MARGIN, low=q)
