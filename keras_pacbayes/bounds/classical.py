"""PAC-Bayes bounds with a fixed prior, for a loss in [0, 1], and the inverses that they need."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, rel_entr

from keras_pacbayes._types import Namespace, Tensor

# Far above float64's error in these formulas, far below anything that is printed.
_RELATIVE_MARGIN = 1e-10
_ABSOLUTE_MARGIN = 1e-15

TOLERANCE = 1e-8
"""How far, as a share, a recorded number may be from the one that is worked out again."""
MINIMUM_ROWS = 8
"""Maurer's constant 2 sqrt(n) is proved from this sample size on."""
TEMPERATURES = tuple(0.01 * 1.25**k for k in range(28))
"""The grid of lambda / n, fixed before any data are seen."""

_MIXED_TEMPERATURES = 128
_MONTE_CARLO_SHARE = 0.2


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


def kl_inverse(q: float, budget: float) -> float:
    """The largest p >= q whose KL divergence kl(q || p) is at most `budget`."""
    if not (0 <= q <= 1 and budget >= 0):
        raise ValueError(f"Expected 0 <= q <= 1 and budget >= 0. Received: q={q}, budget={budget}")

    def is_plausible(p: float) -> bool:
        failures = 0.0 if q == 1 else (1 - q) * (math.log1p(-q) - math.log1p(-p))
        return float(rel_entr(q, p)) + failures <= budget + _ABSOLUTE_MARGIN

    return largest_risk(is_plausible, low=q)


@dataclass(frozen=True)
class Terms:
    """What a PAC-Bayes bound is computed from.

    Attributes:
        risk: the posterior's empirical risk, or an upper bound on it.
        kl: KL(posterior || prior), in nats.
        n: the number of independent examples.
        delta: the failure probability of the PAC-Bayes inequality alone.
        log_priors: log of the number of priors that this one was picked from.
    """

    risk: Tensor
    kl: Tensor
    n: int
    delta: float
    log_priors: float = 0.0

    def confidence_cost(self, events: float) -> float:
        """log(events / delta), for a union over `events` and over the priors."""
        return math.log(events) - math.log(self.delta) + self.log_priors

    def complexity(self, events: float) -> Tensor:
        return (self.kl + self.confidence_cost(events)) / self.n

    @property
    def entry_cost(self) -> float:
        """What Maurer's inequality charges at a KL of 0."""
        return self.confidence_cost(2 * math.sqrt(self.n))

    @property
    def kl_budget(self) -> Tensor:
        """The right side of Maurer's inequality, kl(empirical risk || risk) <= budget."""
        return (self.kl + self.entry_cost) / self.n


def pac_bayes_kl(terms: Terms) -> float:
    return kl_inverse(terms.risk, terms.kl_budget)


def mcallester_formula(terms: Terms, xp: Namespace = np) -> Tensor:
    """PAC-Bayes-kl relaxed by Pinsker's inequality."""
    return terms.risk + xp.sqrt(terms.kl_budget / 2)


def mcallester(terms: Terms) -> float:
    return round_up(mcallester_formula(terms))


def quadratic_formula(terms: Terms, xp: Namespace = np) -> Tensor:
    """PAC-Bayes-kl relaxed by kl(q || p) >= (p - q)^2 / 2p."""
    half = terms.kl_budget / 2
    return (xp.sqrt(terms.risk + half) + xp.sqrt(half)) ** 2


def catoni_formula(
    risk: Tensor, complexity: Tensor, temperature: Tensor, xp: Namespace = np
) -> Tensor:
    """Catoni's bound at lambda = temperature * n. Its infimum over lambda is the kl inverse."""
    return xp.expm1(-(temperature * risk + complexity)) / xp.expm1(-temperature)


def catoni(terms: Terms) -> float:
    complexity = terms.complexity(len(TEMPERATURES))
    return round_up(catoni_formula(terms.risk, complexity, np.array(TEMPERATURES)).min())


def mixture(terms: Terms) -> float:
    """Catoni's inequality averaged over lambda, which costs less than a union."""
    temperatures = np.geomspace(4 / math.sqrt(terms.n), 8, _MIXED_TEMPERATURES)
    budget = terms.kl + terms.confidence_cost(len(temperatures))

    def is_plausible(risk: float) -> bool:
        exponents = -np.log1p(risk * np.expm1(-temperatures)) - temperatures * terms.risk
        return bool(logsumexp(terms.n * exponents) <= budget)

    return largest_risk(is_plausible, low=terms.risk)


class Formula(NamedTuple):
    """`title` is what a certificate prints as its method."""

    title: str
    bound: Callable[[Terms], float]


FORMULAS = {
    "kl": Formula("PAC-Bayes-kl", pac_bayes_kl),
    "mixture": Formula("A mixture of Catoni's bounds", mixture),
    "catoni": Formula("Catoni's bound, on a fixed grid", catoni),
    "mcallester": Formula("McAllester's bound", mcallester),
}


def split_delta(delta: float, **fractions: float) -> dict[str, float]:
    """The Monte Carlo step and any others get their fractions, and the inequality the rest."""
    fractions = {"monte_carlo": _MONTE_CARLO_SHARE, **fractions}
    shares = {name: fraction * delta for name, fraction in fractions.items()}
    return {"pac_bayes": delta - sum(shares.values()), **shares}
