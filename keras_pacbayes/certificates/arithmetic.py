"""Working out a certificate's bound again from the numbers that it records."""

import math

from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.proofs.base import (
    TOLERANCE,
    InconsistentError,
    Measurement,
    Proof,
    Shares,
    expect,
)
from keras_pacbayes.proofs.claim import Claim, loss_scale
from keras_pacbayes.proofs.table import recorded_proof

MISCOUNTED_ERRORS = 999
"""At this count, stored exact bounds may lie below the measured rate, or be needlessly high."""


def check_arithmetic(claim: Claim) -> Proof:
    """Returns its proof, or raises `InconsistentError` unless its bound follows by that."""
    _check_ranges(claim)
    if reason := unsoundness(claim):
        raise InconsistentError(f"it is unsound, since {reason}")
    if (proof := recorded_proof(claim)) is None:
        raise InconsistentError(
            f"the method {claim.method[:40]!r} for the predictor {claim.predictor[:40]!r} is not "
            "one that this version of keras-pacbayes issues"
        )
    try:
        found = recorded_measurement(claim)
        proof.check_record(found)
        bound = proof.final_bound(found)
        if round(_exact_errors(claim)) == MISCOUNTED_ERRORS and claim.bound >= bound.value:
            return proof
        for name, value in bound.steps.items():
            expect(name, claim.terms[name], value)
    except KeyError as error:
        raise InconsistentError(f"the entry {error} is missing") from None
    except InconsistentError:
        raise
    except (ValueError, ArithmeticError, TypeError):
        raise InconsistentError("a term is outside its range") from None
    expect("bound", claim.bound, loss_scale(claim) * bound.value)
    return proof


def unsoundness(c: Claim) -> str | None:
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


def _exact_errors(c: Claim) -> float:
    """The count behind a Clopper-Pearson bound, or 0 for any other."""
    rates = {"clopper-pearson": c.empirical_risk, "transfer": c.terms.get("distance", 0)}
    return min(rates.get(c.method, 0), 1) * c.n


def recorded_measurement(claim: Claim) -> Measurement:
    risk, is_bounded = claim.empirical_risk / loss_scale(claim), "unbounded" not in claim.terms
    return Measurement(risk, claim.kl, claim.n, claim.terms, claim.delta_spent, is_bounded)


def adds_up(shares: Shares, delta: float) -> bool:
    parts = shares.values()
    return min(parts, default=0) > 0 and math.isclose(math.fsum(parts), delta, rel_tol=1e-9)


def _check_ranges(c: Claim) -> None:
    if not adds_up(c.delta_spent, c.delta):
        raise InconsistentError("the parts of delta do not add up to delta")
    signed = ("log_ratio", "log_partition")
    if negative := [name for name, value in c.terms.items() if value < 0 and name not in signed]:
        raise InconsistentError(f"`{negative[0][:40]}` is negative")
    if "pac_bayes" in c.delta_spent and c.n < MINIMUM_ROWS:
        raise InconsistentError("`n` is too small for a PAC-Bayes bound")
    if c.attack and any(value for name, value in c.terms.items() if name.endswith("draw_per_row")):
        raise InconsistentError("an attack is recorded, but the draws were made without one")
