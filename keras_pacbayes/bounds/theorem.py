"""`Theorem`, and the numbers that go into one and come out."""

import abc
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_pacbayes.bounds import sampling
from keras_pacbayes.bounds.budget import Shares
from keras_pacbayes.bounds.classical import TOLERANCE, Terms


class InconsistentError(ValueError):
    """A certificate's numbers contradict each other."""


@dataclass(frozen=True)
class Measurement:
    """All that a bound follows from, with a bounded loss scaled to [0, 1].

    `certify` gets one from the rows, and `verify` from a certificate.

    Attributes:
        units: each independent unit's value and exposure, where a bound needs more than their mean.
        histogram: the same for units that all count alike, in a form that can be stored.
    """

    risk: float
    kl: float | None
    n: int
    terms: dict[str, float]
    shares: Shares
    is_bounded: bool = True
    units: tuple[np.ndarray, np.ndarray] | None = None
    histogram: Mapping[str, float] = field(default_factory=dict)

    def pac_bayes_terms(self, prefix: str = "") -> Terms:
        """For the mean whose Monte Carlo step and share of delta have that prefix."""
        risk, delta = self.terms[f"{prefix}risk_bound"], self.shares[f"{prefix}pac_bayes"]
        return Terms(risk, self.kl, self.n, delta, self.terms["log_priors"])

    def draw_terms(self, risk: float, prefix: str = "") -> Terms:
        """The same for one draw, whose risk is exact."""
        delta = self.shares[f"{prefix}pac_bayes"]
        return Terms(risk, self.terms["log_ratio"], self.n, delta, self.terms["log_priors"])

    def count(self, name: str) -> int:
        if self.terms[name] < 1 or self.terms[name] != int(self.terms[name]):
            raise ValueError(name)
        return int(self.terms[name])

    def check_monte_carlo(self, prefix: str = "", share: str | None = None) -> None:
        """Checks a recorded Monte Carlo step as far as the record allows."""
        mean = self.terms[f"{prefix}risk"] if prefix else self.risk
        risk_bound, scale = self.terms[f"{prefix}risk_bound"], self.terms[f"{prefix}risk_scale"]
        draws, delta = self.count(f"{prefix}draws"), self.shares[share or f"{prefix}monte_carlo"]
        if scale < 1 - TOLERANCE:
            raise InconsistentError(f"`{prefix}risk_scale` is below 1")
        if self.terms[f"{prefix}draw_per_row"]:
            least = sampling.chernoff_kl(min(1, mean / scale), draws, delta)
            expect(f"{prefix}risk_bound", risk_bound, min(1, scale * least))
        else:  # The draws' values are not recorded. Equal ones would give the lowest bound.
            least = sampling.fixed_bets(np.array([min(1, mean / scale)]), delta, copies=draws)
        if not min(1, scale * least) * (1 - TOLERANCE) <= risk_bound <= 1:
            raise InconsistentError(f"`{prefix}risk_bound` is lower than its draws can prove")


class Bound(NamedTuple):
    """`steps` are the bounds on the way to `value`. A certificate records them among its terms."""

    value: float
    steps: Mapping[str, float] = {}


class Wording(NamedTuple):
    """How a certificate prints a theorem.

    Attributes:
        terms: labels for those of its own terms that are shown.
        shares: labels for its own shares of delta.
        measured: the label of the measured loss.
        unverified: what it rests on that `verify` cannot look at.
    """

    title: str
    terms: Mapping[str, str] = {}
    shares: Mapping[str, str] = {}
    measured: str = "Measured on the rows"
    unverified: str = ""


class Theorem(abc.ABC):
    """Turns measured numbers into a bound. It knows no model and no rows, so `verify` shares it.

    Attributes:
        name: the method that a result records.
    """

    name: str
    wording: Wording

    @abc.abstractmethod
    def shares(self, delta: float) -> Shares:
        """They add up to `delta`, and are fixed before anything is measured."""

    @abc.abstractmethod
    def bound(self, found: Measurement) -> Bound: ...

    def check(self, found: Measurement) -> None:  # noqa: B027
        """Raises `InconsistentError` if no measurement can have given these numbers."""


def proved(theorem: Theorem, found: Measurement) -> Bound:
    """Never below the measured loss, whatever a formula or its library gives."""
    value, steps = theorem.bound(found)
    return Bound(max(value, found.risk), steps)


def worst(theorem: Theorem, readings: Iterable[Measurement]) -> Measurement:
    """Of the ways to count repeated inputs, the one with the largest bound."""
    return max(readings, key=lambda found: theorem.bound(found).value)


def expect(name: str, recorded: float, computed: float) -> None:
    if not math.isclose(recorded, computed, rel_tol=TOLERANCE, abs_tol=1e-14):
        raise InconsistentError(f"`{name}` is {recorded:.8g}, but the terms give {computed:.8g}")
