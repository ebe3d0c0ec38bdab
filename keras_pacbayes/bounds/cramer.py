"""PAC-Bayes-Chernoff, for a non-negative loss whose cumulant function is at most psi.

The risk exceeds the empirical risk by at most inf over lambda of (C + psi(lambda)) / lambda, for
all posteriors and all lambdas at once. docs/bounds.md has the corrections to the published forms.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.bounds.classical import Terms

Psi = Callable[[float], float]

_LOG_LAMBDA_RANGE = 70.0
_HUGE = 1e300


def complexity(terms: Terms, events: int = 1) -> Tensor:
    """C. For one draw, `terms.kl` is its log posterior - log prior."""
    return (terms.kl + terms.confidence_cost(events * terms.n)) / (terms.n - 1)


def parametric_gap(psi_value: Tensor, lam: Tensor, budget: Tensor) -> Tensor:
    return (budget + psi_value) / lam


def inverse_cramer(psi: Psi, budget: float, limit: float = math.inf) -> tuple[float, float]:
    """The gap at complexity `budget`, and the lambda below `limit` that gives it."""
    return _least(lambda lam: parametric_gap(psi(lam), lam, budget), limit)


def cramer(psi: Psi, gap: float, limit: float = math.inf) -> float:
    """The rate sup over lambda of lambda * gap - psi(lambda)."""
    return max(0.0, -_least(lambda lam: psi(lam) - lam * gap, limit)[0])


def sub_gamma_psi(variance: Tensor, scale: float, lam: Tensor) -> Tensor:
    """For lambda below 1 / scale. With a scale of 0 it is sub-Gaussian."""
    return lam * lam * variance / (2 * (1 - scale * lam))


def sub_gamma_gap(variance: Tensor, scale: float, budget: Tensor, xp: Namespace = np) -> Tensor:
    """`inverse_cramer` of `sub_gamma_psi`, in closed form."""
    return xp.sqrt(2 * variance * budget) + scale * budget


def clip_level(second_moment: float, draws: int, delta: float) -> float:
    """Where to clip an unbounded loss, to balance the Monte Carlo error against `clipped_tail`."""
    return math.sqrt(second_moment) * max(1.0, draws / (-8 * math.log(delta))) ** (1 / 3)


def clipped_tail(second_moment: float, level: float) -> float:
    """What clipping can hide, as (loss - level)+ <= loss^2 / (4 level)."""
    return second_moment / (4 * level)


def empirical_cumulant(losses: np.ndarray, lam: float) -> float:
    """log mean exp(lambda (mean - loss)) along each row of `losses`, averaged over the rows."""
    centred = lam * (losses.mean(axis=1, keepdims=True) - losses)
    if centred.max() < 1:
        return max(0.0, float(np.log1p(np.mean(np.expm1(centred) - centred, axis=1)).mean()))
    return float(np.mean(logsumexp(centred, axis=1) - math.log(losses.shape[1])))


def _least(function: Callable[[float], float], limit: float) -> tuple[float, float]:
    """The minimum of a function of lambda > 0 with one valley, and where it lies."""

    def at(log_lambda: float) -> float:
        try:
            value = function(math.exp(log_lambda))
        except (OverflowError, ZeroDivisionError):
            return _HUGE
        return value if value < _HUGE else _HUGE

    # The scan only brackets the valley, whose floor is then found exactly.
    top = min(_LOG_LAMBDA_RANGE, math.log(limit) - 1e-12)
    points = np.linspace(top - 2 * _LOG_LAMBDA_RANGE, top, 71)
    with np.errstate(all="ignore"):
        best = int(np.argmin([at(point) for point in points]))
        bracket = (points[max(best - 1, 0)], points[min(best + 1, len(points) - 1)])
        found = minimize_scalar(at, bounds=bracket, method="bounded", options={"xatol": 1e-11}).x
        value, log_lambda = min((at(point), point) for point in (found, points[best]))
    return value, math.exp(log_lambda)
