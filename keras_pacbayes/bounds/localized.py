"""The localized bound: its proved forms, and the paper's own, which are estimates.

The prior is tilted by exp(-tilt * empirical risk), with tilt = xi * lambda, and Z(tilt) is the
normaliser of that. The proved forms pay for a grid and bound log Z. docs/bounds.md has the proofs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.bounds.classical import TEMPERATURES, Terms, kl_inverse, largest_risk, round_up

TILTS = (4.0, 8.0, 12.0, 16.0)
"""The positive tilts of the grid. Tilt 0, which needs no bound on Z, is always added."""
GRID_SIZE = len(TEMPERATURES) * (len(TILTS) + 1)
PARTITION_SHARE = 0.1
"""The part of delta that pays for the bounds on Z."""

_FIXED_POINT_STEPS = 3
_LEAST_DENOMINATOR = 0.01
_NEGLIGIBLE_LOG_WEIGHT = -1e30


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
    means = {tilt: float(np.mean(np.exp(-tilt * draw_risks))) for tilt in TILTS}
    return {tilt: _log_partition_bound(means[tilt], len(draw_risks), delta) for tilt in TILTS}


def localization_cap(prior_draws: int, delta: float) -> float:
    """The most that `log_partition_bounds` can prove -log Z to be."""
    return -_log_partition_bound(0.0, prior_draws, delta)


def affordable_prior_draws(weights: int) -> int:
    """Prior draws to spend on Z. The gain grows only with the log of their number."""
    return int(np.clip(2e9 / weights, 1_000, 20_000))


def _log_partition_bound(mean: float, prior_draws: int, delta: float) -> float:
    return math.log(kl_inverse(mean, (math.log(len(TILTS)) - math.log(delta)) / prior_draws))


def _numerator(terms: Terms, point: GridPoint, events: int) -> float:
    confidence = (1 + point.tilt / point.lam) * terms.confidence_cost(events)
    return point.lam * terms.risk + terms.kl + point.log_partition + confidence


def _phi(a: float, p: float) -> float:
    return -math.log1p(math.expm1(-a) * p) / a


@dataclass(frozen=True)
class Grid:
    """The paper's geometric grids: ratio `alpha` for xi and ratio `zeta` for lambda."""

    n: int
    alpha: float = 0.9
    zeta: float = 0.95

    @property
    def size(self) -> float:
        lambdas = math.log(2 * self.n) / -math.log(self.zeta) + 1
        return lambdas * (math.log(self.n) / -math.log(self.alpha) + 1)

    def inflation(self, xi: Tensor) -> Tensor:
        return (self.alpha + xi) / (self.alpha - xi)

    def xi_at(self, position: Tensor) -> Tensor:
        """Maps [0, 1] onto the range of xi, [1 / n, alpha / 2]."""
        return 1 / self.n + position * (self.alpha / 2 - 1 / self.n)

    def lambda_at(self, position: Tensor, xi: Tensor) -> Tensor:
        """Maps [0, 1] onto lambdas from 1 up, all of which keep the denominator positive."""
        # Solves inflation * x / (2 - 2x / 3) = room, and that fraction is at least x g(x).
        room = 1 - _LEAST_DENOMINATOR
        largest = self.zeta * self.n * 6 * room / (3 * self.inflation(xi) + 2 * room)
        return 1 + position * (largest - 1)

    def at(self, lambda_position: Tensor, xi_position: Tensor) -> tuple[Tensor, Tensor]:
        xi = self.xi_at(xi_position)
        return self.lambda_at(lambda_position, xi), xi

    def phi_lambda(self, lam: Tensor, xi: Tensor) -> Tensor:
        """The same place as `lam` in the Phi form's range, which no denominator limits."""
        position = (lam - 1) / (self.lambda_at(1.0, xi) - 1)
        return 1 + position * (TEMPERATURES[-1] * self.n - 1)


class Shards(NamedTuple):
    """One batch cut into shards, each with its own posterior draw.

    Attributes:
        risks: each shard's mean loss.
        log_ratios: log prior - log posterior at each shard's draw.
        occupied: whether the shard has any row. Empty ones count for nothing.
    """

    risks: Tensor
    log_ratios: Tensor
    occupied: Tensor


class Breakdown(NamedTuple):
    """The value is (fit + confidence) / denominator."""

    fit: Tensor
    confidence: Tensor
    denominator: Tensor

    @property
    def value(self) -> Tensor:
        return (self.fit + self.confidence) / self.denominator


def equation3(
    terms: Terms,
    log_partition: Tensor,
    lam: Tensor,
    xi: Tensor,
    grid: Grid,
    xp: Namespace = np,
    events: int = 2,
) -> Breakdown:
    fit = (lam * terms.risk + terms.kl + log_partition) / ((1 - xi) * lam)
    return _with_penalties(fit, terms.confidence_cost(events * grid.size), lam, xi, grid, xp)


def equation3_by_sampling(
    terms: Terms, shards: Shards, lam: float, xi: float, grid: Grid
) -> Breakdown:
    """Eq. 3 with the paper's own Monte Carlo steps in place of `terms.kl` and Z."""
    draws = int(np.sum(shards.occupied))
    sampling_term = 2 * math.sqrt(math.log(3 / terms.delta) / (2 * draws))
    sampled_kl = -np.mean(shards.log_ratios[shards.occupied]) + sampling_term
    sampled = replace(terms, kl=sampled_kl)
    return equation3(sampled, log_partition_estimate(shards, xi * lam), lam, xi, grid, events=6)


def algorithm1(
    terms: Terms, shards: Shards, lam: Tensor, xi: Tensor, grid: Grid, xp: Namespace = np
) -> Breakdown:
    """Algorithm 1's objective. It reads neither `terms.kl` nor the level of the log ratios."""
    # Log ratios are near -KL, and float32 would lose the risks beside them.
    level = _largest(_log_weights(shards, 0.0, xp), xp)
    centred = shards._replace(log_ratios=shards.log_ratios - level)
    cool, hot = (log_partition_estimate(centred, tilt, xp) for tilt in (xi * lam, lam))
    fit = (cool - hot) / ((1 - xi) * lam)
    return _with_penalties(fit, terms.confidence_cost(2 * grid.size), lam, xi, grid, xp)


def wide_network_bound(
    linearised_risk: float, n: int, lam: float, xi: float, kl: float, delta: float
) -> float:
    """Theorem 3.2 in its formal version, with `kl` for C_KL / width. Infinite outside its range."""
    penalty = float(bernstein_g(lam / n)) * lam / n / (1 - xi)
    numerator = (1 + penalty) * linearised_risk + (kl + math.log(2 / delta)) / ((1 - xi) * lam)
    return numerator / (1 - penalty) if penalty < 1 else math.inf


def log_partition_estimate(shards: Shards, tilt: Tensor, xp: Namespace = np) -> Tensor:
    """log Z(tilt) by importance sampling. It is biased downwards, which is the unsafe side."""
    log_weights = _log_weights(shards, tilt, xp)
    top = _largest(log_weights, xp)
    draws = xp.sum(xp.where(shards.occupied, xp.ones_like(log_weights), 0.0))
    return top + xp.log(xp.sum(xp.exp(log_weights - top)) / draws)


def effective_sample_size(shards: Shards, tilt: Tensor, xp: Namespace = np) -> Tensor:
    """Between 1 (one draw carries all the importance weight) and the number of shards."""
    log_weights = _log_weights(shards, tilt, xp)
    weights = xp.exp(log_weights - xp.max(log_weights))
    return xp.sum(weights) ** 2 / xp.sum(weights * weights)


def _log_weights(shards: Shards, tilt: Tensor, xp: Namespace) -> Tensor:
    log_weights = shards.log_ratios - tilt * shards.risks
    return xp.where(shards.occupied, log_weights, _NEGLIGIBLE_LOG_WEIGHT)


def _largest(values: Tensor, xp: Namespace) -> Tensor:
    # The gradient of `max` is NaN on JAX whenever XLA computes its argument twice, differently.
    return xp.take(values, xp.argmax(values))


def _with_penalties(
    fit: Tensor, confidence_cost: float, lam: Tensor, xi: Tensor, grid: Grid, xp: Namespace
) -> Breakdown:
    inflation = grid.inflation(xi)
    x = lam / (grid.zeta * grid.n)
    return Breakdown(fit, inflation * confidence_cost / lam, 1 - inflation * bernstein_g(x, xp) * x)
