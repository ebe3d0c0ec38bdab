"""Working out the bounds on metrics again from the numbers that a result records."""

import bisect
import math
from dataclasses import replace

from keras_pacbayes.certificates.arithmetic import adds_up
from keras_pacbayes.proofs.base import InconsistentError, expect
from keras_pacbayes.proofs.metrics import table
from keras_pacbayes.proofs.metrics.claim import Answer, MetricsClaim, RateTally
from keras_pacbayes.proofs.metrics.theorems import THEOREMS, Theorem
from keras_pacbayes.proofs.table import PREDICTORS

WIDEST_MARGIN = 0.1
"""A bound further than this from the measured value has too few rows."""

_FEWEST_TO_JUDGE, _MOST_ROWS = 10, 10**9


def theorem_of(claim: MetricsClaim) -> Theorem:
    return THEOREMS[claim.method](claim.terms, claim.kl, claim.rows)


def tallies_for(claim: MetricsClaim, answer: Answer) -> list[RateTally]:
    return [claim.tally_of[rate] for rate in table.rates_for(answer, claim.class_count)]


def check_metrics(claim: MetricsClaim) -> None:
    """Raises `InconsistentError` unless every bound follows from the tallies."""
    if claim.method not in THEOREMS or claim.predictor not in PREDICTORS:
        raise InconsistentError("its method is not one that this version of keras-pacbayes issues")
    if not adds_up(claim.delta_spent, claim.delta):
        raise InconsistentError("the parts of delta do not add up to delta")
    try:
        _check_tallies(claim)
        for answer in claim.answers:
            again = table.answer(answer, tallies_for(claim, answer))
            for name in ("bound", "measured", "n"):
                expect(f"{answer.metric}.{name}", vars(answer)[name] or 0, vars(again)[name] or 0)
    except InconsistentError:
        raise
    except (KeyError, ValueError, ArithmeticError, TypeError, AssertionError):
        raise InconsistentError("a term is missing, or outside its range") from None


def _check_tallies(claim: MetricsClaim) -> None:
    theorem = theorem_of(claim)
    expect("delta_spent", claim.delta_spent["metrics"], math.fsum(t.delta for t in claim.tallies))
    if claim.terms.get("log_priors", 0) < 0:
        raise InconsistentError("`log_priors` is negative")
    for tally in claim.tallies:
        if tally.n > claim.rows or tally.event in theorem.not_covered or not theorem.follows(tally):
            raise InconsistentError(
                f"a bound on {tally.event[:40]!r} does not follow from its count"
            )


def rows_for_a_close_bound(claim: MetricsClaim, answer: Answer) -> int | None:
    """An estimate of the `n` that it would take, or None if the bound is close already."""
    if _is_close(answer):
        return None
    theorem, tallies = theorem_of(claim), tallies_for(claim, answer)

    def grown(tally: RateTally, n: int) -> RateTally:
        if tally.n >= n:
            return tally
        # The widest case, where next to nothing is known.
        measured = tally.measured if tally.n >= _FEWEST_TO_JUDGE else 0.5
        bound = theorem.bound(tally.event, measured, n, tally.delta)
        return replace(tally, n=n, measured=measured, bound=bound)

    def is_enough(n: int) -> bool:
        return _is_close(table.answer(answer, [grown(tally, n) for tally in tallies]))

    return bisect.bisect_left(range(_MOST_ROWS), True, answer.n + 1, key=is_enough)


def _is_close(answer: Answer) -> bool:
    if answer.measured is None or answer.n < _FEWEST_TO_JUDGE:
        return False
    return abs(answer.bound - answer.measured) <= WIDEST_MARGIN
