"""The localized bound in its proved forms: a union over a grid, and a bound on log Z.

The prior is tilted by exp(-tilt * empirical risk), with tilt = xi * lambda. Z(tilt) is the
normaliser of that distribution. docs/bounds.md has the proofs.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.bounds.classical import TEMPERATURES, Terms
from keras_pacbayes.bounds.inversion import kl_inverse, largest_risk, round_up

TILTS = (4.0, 8.0, 12.0, 16.0)
"""The positive tilts of the grid. Tilt 0, which needs no bound on Z, is always added."""

GRID_SIZE = len(TEMPERATURES) * (len(TILTS) + 1)

PARTITION_SHARE = 0.1
"""The part of delta that pays for the bounds on Z."""


_FIXED_POINT_STEPS = 3


class GridPoint(NamedTuple):
    lam: float
    tilt: float
    log_partition: float


Form = Callable[[Terms, GridPoint, int], float]


def bernstein_g(x: Tensor, xp: Namespace = np) -> Tensor:
    """g(x) = (e^x - 1 - x) / x^2 for x >= 0, by its series where the difference cancels."""
    large = xp.maximum(x, 0.03)
    series = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040))))
    return xp.where(x < 0.03, series, (xp.expm1(large) - large) / (large * large))


def bernstein_form(terms: Terms, point: GridPoint, grid_size: int) -> float:
    lam, xi = point.lam, point.tilt / point.lam
    temperature = lam / terms.n
    denominator = lam * (1 - xi - (1 + xi) * float(bernstein_g(temperature)) * temperature)
    numerator = _numerator(terms, point, events=2 * grid_size)
    if denominator <= 0 or numerator < 0:
        return 1.0
    return round_up(numerator / denominator)


def phi_form(terms: Terms, point: GridPoint, grid_size: int) -> float:
    temperature = point.lam / terms.n
    allowed = _numerator(terms, point, events=grid_size)
    if allowed < 0:
        return 1.0

    def is_plausible(p: float) -> bool:
        return point.lam * _phi(temperature, p) - point.tilt * _phi(-temperature, p) <= allowed

    return largest_risk(is_plausible)


def phi_estimate(terms: Terms, point: GridPoint, xp: Namespace = np) -> Tensor:
    """`phi_form` between the grid's points, by a few steps that approach it from above."""
    temperature, risk = point.lam / terms.n, 1.0
    allowed = _numerator(terms, point, events=GRID_SIZE)
    for _ in range(_FIXED_POINT_STEPS):
        tilted = xp.log1p(xp.expm1(temperature) * risk) / temperature
        phi = (allowed + point.tilt * tilted) / point.lam
        risk = xp.expm1(-temperature * phi) / xp.expm1(-temperature)
    return risk


def best_on_grid(
    form: Form, terms: Terms, log_partitions: Mapping[float, float]
) -> tuple[float, GridPoint]:
    """The least bound over the grid, given an upper bound on log Z for each of `TILTS`."""
    points = [
        GridPoint(temperature * terms.n, tilt, log_partitions[tilt] if tilt else 0.0)
        for temperature in TEMPERATURES
        for tilt in (0.0, *TILTS)
        if tilt < temperature * terms.n
    ]
    return min((form(terms, point, GRID_SIZE), point) for point in points)


def log_partition_bounds(draw_risks: np.ndarray, delta: float) -> dict[float, float]:
    """Upper bounds on log Z at all of `TILTS`, which hold together with probability 1 - delta.

    Args:
        draw_risks: one non-negative risk per independent prior draw, that draw being shared by
            all the rows of its minibatch. For fixed weights the minibatches' risks must
            average to the risk on the whole sample.
    """
    budget = _partition_budget(len(draw_risks), delta)
    return {
        tilt: math.log(kl_inverse(float(np.mean(np.exp(-tilt * draw_risks))), budget))
        for tilt in TILTS
    }


def localization_cap(prior_draws: int, delta: float) -> float:
    """The most that `log_partition_bounds` can prove -log Z to be."""
    return -math.log(kl_inverse(0.0, _partition_budget(prior_draws, delta)))


def affordable_prior_draws(weights: int) -> int:
    """Prior draws to spend on Z. The gain grows only with the log of their number."""
    return int(np.clip(2e9 / weights, 1_000, 20_000))


def _partition_budget(prior_draws: int, delta: float) -> float:
    return (math.log(len(TILTS)) - math.log(delta)) / prior_draws


def _numerator(terms: Terms, point: GridPoint, events: int) -> float:
    confidence = (1 + point.tilt / point.lam) * terms.confidence_cost(events)
    return point.lam * terms.risk + terms.kl + point.log_partition + confidence


def _phi(a: float, p: float) -> float:
    return -math.log1p(math.expm1(-a) * p) / a
