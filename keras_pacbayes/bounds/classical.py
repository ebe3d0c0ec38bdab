"""PAC-Bayes bounds with a fixed prior, for a loss in [0, 1]."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.bounds.inversion import kl_inverse, largest_risk, round_up

MINIMUM_ROWS = 8
"""Maurer's constant 2 sqrt(n) is proved from this sample size on."""

TEMPERATURES = tuple(0.01 * 1.25**k for k in range(28))
"""The grid of lambda / n, fixed before any data are seen."""

_MIXED_TEMPERATURES = 128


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
