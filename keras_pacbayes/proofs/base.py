"""`Proof`, and the numbers that pass between its steps."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.bounds import sampling
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.proofs.options import Options

TOLERANCE = 1e-8

Shares = dict[str, float]
"""The parts of delta, by what they pay for."""


class InconsistentError(ValueError):
    """A certificate's numbers contradict each other."""


@dataclass(frozen=True)
class Measurement:
    """All that a bound follows from, with a bounded loss scaled to [0, 1].

    `certify` gets one from the rows, and `verify` from a certificate. The fields after `is_bounded`
    only go into the certificate.
    """

    risk: float
    kl: float | None
    n: int
    terms: dict[str, float]
    shares: Shares
    is_bounded: bool = True
    digests: Mapping[str, str] = field(default_factory=dict)
    assumptions: Sequence[str] = ()
    provisos: Sequence[str] = ()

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


class Proof(abc.ABC):
    """One theorem for one predictor.

    Attributes:
        method: the `method=` that asks for it.
        name: the method that its certificates record.
        title: that in words.
        takes_previous: whether it is the one for a call with `previous=`.
        takes_cumulant: whether it allows `cumulant=`, and with it an unbounded loss.
        takes_unlabelled: whether it needs `unlabelled=`.
        term_labels: words for those of its own terms that a certificate prints.
        share_labels: words for its own shares of delta.
        measured_label: words for `empirical_risk`.
    """

    method: str
    name: str
    title: str
    predictor: type[Predictor]
    takes_previous = False
    takes_cumulant = False
    takes_unlabelled = False
    term_labels: Mapping[str, str] = {}
    share_labels: Mapping[str, str] = {}
    measured_label = "Measured on the rows"

    def spent_before(self, options: Options) -> Shares:
        """What all attempts share, so that only the rest of delta is divided between them."""
        return {}

    @abc.abstractmethod
    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        """Before anything is measured. The shares must add up to `delta`."""

    @abc.abstractmethod
    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement: ...

    @abc.abstractmethod
    def bound(self, found: Measurement) -> Bound:
        """The formula, which `certify` and `verify` share. It reads nothing but `found`."""

    def final_bound(self, found: Measurement) -> Bound:
        """`bound`, but never below the measured loss, whatever a formula or its library gives."""
        value, steps = self.bound(found)
        return Bound(max(value, found.risk), steps)

    def check_options(self, options: Options) -> None:
        """Refuses the arguments that it does not cover."""
        if not (self.takes_cumulant and options.cumulant):
            require_bounded(options.loss)
        if options.cumulant and not self.takes_cumulant:
            raise ValueError('`cumulant` needs `method="chernoff"`.')
        if self.takes_unlabelled != (options.unlabelled is not None):
            raise ValueError(
                '`predictor="mean"` and `unlabelled=` go together: the mean is compared with draws '
                'on inputs that nothing was trained on. `predictor="draw"` needs none.'
            )
        if options.attack and not self.predictor.can_be_attacked:
            raise ValueError(
                f"An attack on the {self.predictor.name} depends on the posterior, which no "
                'PAC-Bayes bound allows. Use `predictor="draw"`, or `holdout_bound` with `attack`.'
            )

    def check_rows(self, audit: Audit, loss: ModelLoss, options: Options) -> None:  # noqa: B027
        """Refuses the rows and losses that it does not cover."""

    def check_record(self, found: Measurement) -> None:  # noqa: B027
        """For `verify`: raises `InconsistentError` if `measure` cannot have given these numbers."""

    def unverified(self, terms: Mapping[str, float]) -> list[str]:
        """What it rests on that `verify` cannot look at."""
        return []


def expect(name: str, recorded: float, computed: float) -> None:
    if not math.isclose(recorded, computed, rel_tol=TOLERANCE, abs_tol=1e-14):
        raise InconsistentError(f"`{name}` is {recorded:.8g}, but the terms give {computed:.8g}")
