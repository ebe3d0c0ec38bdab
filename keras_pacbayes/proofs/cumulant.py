"""PAC-Bayes-Chernoff, for the Gibbs predictor and for one draw."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes.auditing.scope import DECLARED_TAILS
from keras_pacbayes.bounds import cramer
from keras_pacbayes.bounds.classical import Terms, pac_bayes_kl
from keras_pacbayes.bounds.inversion import inflate, round_up
from keras_pacbayes.bounds.predictors import single_draw
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.cumulants import (
    Cumulant,
    Custom,
    EmpiricalInputGradient,
    Observed,
    Quadratic,
    SecondMoment,
)
from keras_pacbayes.losses.unbounded import Unbounded
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.measuring.moments import DrawMoments, GibbsMoments
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.base import Bound, Measurement, Proof, Shares
from keras_pacbayes.proofs.options import Options

# A declared second moment is refused if the rows show this many times more.
_CONTRADICTION = 3


class CumulantProof(Proof):
    """Without a `cumulant`, a bounded loss's second moment is itself bounded from the rows."""

    method = name = "chernoff"
    title = "PAC-Bayes-Chernoff"
    takes_cumulant = True
    term_labels: Mapping[str, str] = {
        "clip": "Monte Carlo step clipped at",
        "variance_proxy": "Variance proxy",
        "psi": "Psi at the best lambda",
    }
    share_labels: Mapping[str, str] = {
        "square_pac_bayes": "The inequality for the squared loss",
        "square_monte_carlo": "The Monte Carlo step for its square",
        "gradient_monte_carlo": "The Monte Carlo step for gradients",
    }

    def __init__(self, predictor: type[Predictor]) -> None:
        self.predictor, self._is_gibbs = predictor, predictor is Gibbs

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        if not self._is_gibbs or (cumulant := options.cumulant) is None:
            return
        has_moment = isinstance(cumulant, SecondMoment) or cumulant.second_moment
        if isinstance(options.loss, Unbounded) and not has_moment:
            raise CertificationError(
                "Rare draws could have any loss, so the Monte Carlo step needs its own assumption. "
                'Give the cumulant a `second_moment=`, or use `predictor="draw"`, which needs none.'
            )
        if isinstance(cumulant, EmpiricalInputGradient) and cumulant.largest is None:
            raise CertificationError(
                "Rare draws could have any gradient, so the Monte Carlo step needs its own "
                'assumption. Give the cumulant `largest=`, or use `predictor="draw"`, which needs '
                "none."
            )

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        two_moments = options.cumulant is None and not meter.loss.is_zero_or_one()
        weights = {"pac_bayes": 4.0}
        if two_moments:
            weights["square_pac_bayes"] = 2
        if self._is_gibbs:
            weights["monte_carlo"] = 1
            if two_moments:
                weights["square_monte_carlo"] = 1
            if isinstance(options.cumulant, EmpiricalInputGradient):
                weights["gradient_monte_carlo"] = 1
        return {name: delta * weight / sum(weights.values()) for name, weight in weights.items()}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        loss, cumulant = meter.loss, options.cumulant
        moments = GibbsMoments(meter, shares) if self._is_gibbs else DrawMoments(meter, shares)
        declared = cumulant.value if isinstance(cumulant, SecondMoment) else None
        claims = [f"{cumulant.claim()} The user declares this."] if cumulant else []
        if cumulant and self._is_gibbs and not loss.is_bounded and declared is None:
            declared = cumulant.second_moment
            claims.append(
                "Over posterior draws and these rows, the mean of the squared loss is at most "
                f"{declared:g}. The user declares this."
            )
        terms = moments.losses(None if loss.is_bounded else declared)
        if declared and (seen := terms["square_risk"] * loss.unit**2) > _CONTRADICTION * declared:
            raise CertificationError(
                f"The second moment was declared to be at most {declared:g}, but on these rows it "
                f"is {seen:.3g}. Declare a true one, from knowledge other than these rows."
            )
        if "clip" in terms:  # The proof needs a level that does not depend on the rows.
            claims.append(
                "The second moment and `passes`, which set where the loss is clipped, were fixed "
                "without these rows or the trained posterior. The user declares this."
            )
        risk, terms["log_priors"] = terms.pop("risk"), meter.stochastic.log_priors()
        found = Measurement(
            risk, moments.kl, meter.rows.n, terms, shares, loss.is_bounded, moments.digests
        )
        if cumulant is None:
            return found

        terms["chernoff_events"] = cumulant.events
        observed = Observed(
            moments.weights, lambda: moments.gradient(cumulant), self._budget(found), np
        )
        terms.update(_declared_terms(cumulant, observed, loss.unit))
        proviso = DECLARED_TAILS
        if meter.rows.unit == "group":
            proviso += " for a group's mean loss"
            claims.append(
                "What the user declares is of a group's mean loss, with all groups counting "
                "equally. A constant that holds for a random row need not hold for a random group."
            )
        return replace(found, assumptions=claims, provisos=[proviso])

    def bound(self, found: Measurement) -> Bound:
        steps = {}
        if "clip" in found.terms:
            clip = found.terms["clip"]
            hidden = cramer.clipped_tail(found.terms["second_moment"], clip)
            steps["risk_bound"] = clip * found.terms["clipped_risk_bound"] + hidden
        if "square_pac_bayes" in found.shares:
            steps["variance_proxy"] = self._second_moment_bound(found)
        terms, budget = found.terms | steps, self._budget(found)
        risk = terms["risk_bound"] if self._is_gibbs else found.risk
        if "psi" in terms:
            value = risk + cramer.parametric_gap(terms["psi"], terms["psi_lambda"], budget)
        elif "variance_proxy" in terms:
            tail = terms.get("sub_gamma_scale", 0.0)
            value = risk + cramer.sub_gamma_gap(terms["variance_proxy"], tail, budget, math)
        else:
            value = cramer.langford_seeger(risk, budget)
        return Bound(round_up(value) if found.is_bounded else inflate(value), steps)

    def check_record(self, found: Measurement) -> None:
        if "clip" in found.terms:
            found.check_monte_carlo("clipped_", share="monte_carlo")
        elif self._is_gibbs:
            found.check_monte_carlo()
        if self._is_gibbs and "square_pac_bayes" in found.shares:
            found.check_monte_carlo("square_")

    def unverified(self, terms: Mapping[str, float]) -> list[str]:
        if "chernoff_events" not in terms:
            return []
        return ["The variance proxy or psi, which rest on the user's constants."]

    def _budget(self, found: Measurement) -> float:
        kl = found.kl if self._is_gibbs else found.terms["log_ratio"]
        terms = Terms(0.0, kl, found.n, found.shares["pac_bayes"], found.terms["log_priors"])
        events = found.count("chernoff_events") if "chernoff_events" in found.terms else 1
        return max(0.0, cramer.complexity(terms, events))

    def _second_moment_bound(self, found: Measurement) -> float:
        if self._is_gibbs:
            return pac_bayes_kl(found.pac_bayes_terms("square_"))
        return single_draw(found.draw_terms(found.terms["square_risk"], "square_"))


def _declared_terms(cumulant: Cumulant, observed: Observed, unit: float) -> dict[str, float]:
    if isinstance(cumulant, Quadratic):
        variance = _checked(cumulant.variance_proxy(observed))
        if not math.isfinite(variance):
            raise CertificationError("The cumulant's variance is infinite, so it bounds nothing.")
        return {"variance_proxy": variance / unit**2, "sub_gamma_scale": cumulant.tail / unit}
    assert isinstance(cumulant, Custom)
    weights = observed.weights()

    def psi(lam: float) -> float:
        return _checked(cumulant.expected_psi(weights, lam))

    gap, lam = cramer.inverse_cramer(psi, observed.budget, cumulant.limit or math.inf)
    if gap >= 1e300:
        raise CertificationError("`expected_psi` is infinite for every lambda tried.")
    return {"psi": psi(lam), "psi_lambda": lam * unit}


def _checked(value: Any) -> float:
    number = float(np.asarray(value).item())
    if number < -1e-4:  # Anything less is rounding in a function written for float32.
        raise ValueError(
            f"The cumulant's function gave {number:g}, but a bound on a cumulant is never negative."
        )
    return math.inf if math.isnan(number) else max(number, 0.0)
