"""Working out a certificate's bound again from the numbers that it records."""

from __future__ import annotations

from typing import TYPE_CHECKING

from keras_pacbayes.bounds.budget import adds_up
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, TOLERANCE
from keras_pacbayes.bounds.held_out import CHERNOFF, CLOPPER_PEARSON, TRANSFERS
from keras_pacbayes.bounds.pac_bayes import THEOREMS, THEOREMS_AFTER_PREVIOUS
from keras_pacbayes.bounds.theorem import InconsistentError, Measurement, Theorem, expect, proved
from keras_pacbayes.certificates.evidence import loss_scale
from keras_pacbayes.certificates.scope import DRAW, GIBBS, IN_KERAS, KINDS, NETWORK, VOTE

if TYPE_CHECKING:
    from keras_pacbayes.certificates.certificate import Certificate

MISCOUNTED_ERRORS = 999
"""At this count, stored exact bounds may lie below the measured rate, or be needlessly high."""


def recorded_theorem(claim: Certificate) -> Theorem | None:
    """None for a certificate of a later version, or one that was edited."""
    offered = [
        *THEOREMS.get(claim.predictor, {}).values(),
        *THEOREMS_AFTER_PREVIOUS.get(claim.predictor, {}).values(),
    ]
    if claim.predictor in KINDS and claim.predictor != VOTE.name:
        offered += [CHERNOFF, CLOPPER_PEARSON]
        if claim.predictor == NETWORK.name or claim.predictor not in IN_KERAS:
            offered += TRANSFERS.values()
    return next((each for each in offered if each.name == claim.method), None)


def check_arithmetic(claim: Certificate) -> Theorem:
    """Returns its theorem, or raises `InconsistentError` unless its bound follows by that."""
    _check_ranges(claim)
    if reason := unsoundness(claim):
        raise InconsistentError(f"it is unsound, since {reason}")
    if (theorem := recorded_theorem(claim)) is None:
        raise InconsistentError(
            f"the method {claim.method[:40]!r} for the predictor {claim.predictor[:40]!r} is not "
            "one that this version of keras-pacbayes issues"
        )
    try:
        found = recorded_measurement(claim)
        theorem.check(found)
        bound = proved(theorem, found)
        if round(_exact_errors(claim)) == MISCOUNTED_ERRORS and claim.bound >= bound.value:
            return theorem
        for name, value in bound.steps.items():
            expect(name, claim.terms[name], value)
    except KeyError as error:
        raise InconsistentError(f"the entry {error} is missing") from None
    except InconsistentError:
        raise
    except (ValueError, ArithmeticError, TypeError):
        raise InconsistentError("a term is outside its range") from None
    expect("bound", claim.bound, loss_scale(claim) * bound.value)
    return theorem


def unsoundness(c: Certificate) -> str | None:
    """Why its bound is on the wrong side of what was measured, if it is."""
    if is_below(c.bound, c.empirical_risk):
        return by_scipy("its bound lies below its measured loss", _exact_errors(c))
    if is_below(c.terms.get("distance_bound", 0), c.terms.get("distance", 0)):
        return by_scipy("its bound on the distance lies below the measured one", _exact_errors(c))
    if is_below(c.terms.get("previous_bound", 0), c.terms.get("previous_risk", 0)):
        return "the earlier certificate's bound lies below its measured loss"
    return None


def is_below(bound: float, measured: float) -> bool:
    return bound < measured * (1 - TOLERANCE)


def by_scipy(reason: str, errors: float) -> str:
    """Adds the known cause, where it applies."""
    if round(errors) != MISCOUNTED_ERRORS:
        return reason
    return f"{reason} (earlier releases relied on a SciPy function that is wrong at 999 errors)"


def _exact_errors(c: Certificate) -> float:
    """The count behind a Clopper-Pearson bound, or 0 for any other."""
    rates = {"clopper-pearson": c.empirical_risk, "transfer": c.terms.get("distance", 0)}
    return min(rates.get(c.method, 0), 1) * c.n


def recorded_measurement(claim: Certificate) -> Measurement:
    risk, is_bounded = claim.empirical_risk / loss_scale(claim), "unbounded" not in claim.terms
    return Measurement(risk, claim.kl, claim.n, claim.terms, claim.delta_spent, is_bounded)


def _check_ranges(c: Certificate) -> None:
    if not adds_up(c.delta_spent, c.delta):
        raise InconsistentError("the parts of delta do not add up to delta")
    if "previous_bound" in c.terms and "previous" not in c.delta_spent:
        raise InconsistentError("the earlier certificate's delta is not counted")
    signed = ("log_ratio", "log_partition")
    if negative := [name for name, value in c.terms.items() if value < 0 and name not in signed]:
        raise InconsistentError(f"`{negative[0][:40]}` is negative")
    if "pac_bayes" in c.delta_spent and c.n < MINIMUM_ROWS:
        raise InconsistentError("`n` is too small for a PAC-Bayes bound")
    has_its_kl = c.kl == (0 if c.predictor == GIBBS.name else None)
    has_its_ratio = ("log_ratio" in c.terms) == (c.predictor == DRAW.name)
    if "holdout" in c.delta_spent and not (has_its_kl and has_its_ratio):
        raise InconsistentError("its terms are not those of a hold-out bound on its predictor")
    if c.attack and any(value for name, value in c.terms.items() if name.endswith("draw_per_row")):
        raise InconsistentError("an attack is recorded, but the draws were made without one")
