"""Eq. 3 and Algorithm 1 of the localized-priors paper, as intended. All are estimates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.bounds.classical import TEMPERATURES, Terms
from keras_pacbayes.bounds.localized import bernstein_g

_LEAST_DENOMINATOR = 0.01
_NEGLIGIBLE_LOG_WEIGHT = -1e30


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
    sampled = Terms(terms.risk, sampled_kl, terms.n, terms.delta, terms.log_priors)
    return equation3(sampled, log_partition_estimate(shards, xi * lam), lam, xi, grid, events=6)


def algorithm1(
    terms: Terms, shards: Shards, lam: Tensor, xi: Tensor, grid: Grid, xp: Namespace = np
) -> Breakdown:
    """Algorithm 1's objective. It reads neither `terms.kl` nor the level of the log ratios."""
    centred = _centred(shards, xp)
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


def _centred(shards: Shards, xp: Namespace) -> Shards:
    # Log ratios are near -KL, and float32 would lose the risks beside them.
    return shards._replace(
        log_ratios=shards.log_ratios - _largest(_log_weights(shards, 0.0, xp), xp)
    )


def _with_penalties(
    fit: Tensor, confidence_cost: float, lam: Tensor, xi: Tensor, grid: Grid, xp: Namespace
) -> Breakdown:
    inflation = grid.inflation(xi)
    x = lam / (grid.zeta * grid.n)
    return Breakdown(fit, inflation * confidence_cost / lam, 1 - inflation * bernstein_g(x, xp) * x)
