"""Working out a result's bounds again from the numbers that it records."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from keras_pacbayes.bounds.budget import adds_up
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, TOLERANCE
from keras_pacbayes.bounds.held_out import BETS, CHERNOFF, CLOPPER_PEARSON, TRANSFERS
from keras_pacbayes.bounds.pac_bayes import THEOREMS, THEOREMS_AFTER_PREVIOUS
from keras_pacbayes.bounds.theorem import InconsistentError, Measurement, Theorem, expect, proved
from keras_pacbayes.certificates.evidence import (
    DRAW,
    GIBBS,
    IN_KERAS,
    KINDS,
    NETWORK,
    VOTE,
    loss_scale,
)
from keras_pacbayes.certificates.metrics import table

if TYPE_CHECKING:
    from keras_pacbayes.certificates.certificate import Certificate
    from keras_pacbayes.certificates.metrics.result import CertifiedMetrics


MISCOUNTED_ERRORS = 999
"""At this count, stored exact bounds may lie below the measured rate, or be needlessly high."""

WIDEST_MARGIN = 0.1
"""A bound further than this from the measured value has too few rows."""
_FEWEST_TO_JUDGE, _MOST_ROWS = 10, 10**9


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
            "one that this version issues. If you added either, import its module first"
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


def rate_bound_of(claim: CertifiedMetrics) -> table.RateBound:
    return table.RateBound(claim.method, claim.terms, claim.kl, claim.rows)


def tallies_for(claim: CertifiedMetrics, answer: table.Answer) -> list[table.RateTally]:
    return [claim.tally_of[rate] for rate in table.rates_for(answer, claim.class_count)]


def check_metrics(claim: CertifiedMetrics) -> None:
    """Raises `InconsistentError` unless every bound follows from the tallies."""
    if claim.method not in table.NOT_COVERED or claim.predictor not in KINDS:
        raise InconsistentError("its method is not one that this version of keras-pacbayes issues")
    if not adds_up(claim.delta_spent, claim.delta):
        raise InconsistentError("the parts of delta do not add up to delta")
    if reason := unsoundness_of_rates(claim.tallies):
        raise InconsistentError(f"it is unsound, since {reason}")
    try:
        _check_questions(claim)
        _check_tallies(claim)
        for answer in claim.answers:
            again = table.answer(answer, tallies_for(claim, answer))
            for name in ("bound", "measured", "n"):
                expect(f"{answer.metric}.{name}", vars(answer)[name] or 0, vars(again)[name] or 0)
    except InconsistentError:
        raise
    except (KeyError, ValueError, ArithmeticError, TypeError, AssertionError):
        raise InconsistentError("a term is missing, or outside its range") from None


def unsoundness_of_rates(tallies: Iterable[table.RateTally]) -> str | None:
    """Each metric gets worse with each rate, so this covers the answers that follow from them."""
    for tally in tallies:
        if is_below(tally.bound, tally.measured):
            reason = "a bound lies on the wrong side of its measured value"
            return by_scipy(reason, tally.measured * tally.n)
    return None


def _check_questions(claim: CertifiedMetrics) -> None:
    """Each question is answered once in each subset, and each tally serves an answer."""
    count = claim.class_count
    if not claim.answers:
        raise InconsistentError("it has no answers")
    if claim.class_names and len(claim.class_names) != count:
        raise InconsistentError("`class_names` contradicts the number of classes")
    for answer in claim.answers:
        has_classes = table.metric_named(answer.metric).per_class
        if answer.metric == table.BALANCED_ACCURACY:
            fits = answer.classes == list(range(count))
        else:
            fits = bool(answer.classes) == has_classes and {*answer.classes} <= {*range(count)}
        if not fits or (answer.value and not answer.column):
            raise InconsistentError(f"an answer for {answer.metric} has the wrong classes or slice")

    rates = {rate for answer in claim.answers for rate in table.rates_for(answer, count)}
    if len(claim.tallies) != len(rates) or rates != claim.tally_of.keys():
        raise InconsistentError("a tally has no answer, or an answer has no tally")
    given = {(answer.metric, *answer.classes, answer.subset) for answer in claim.answers}
    questions, subsets = {key[:-1] for key in given}, {table.Subset(), *(key[-1] for key in given)}
    if not len(claim.answers) == len(given) == len(questions) * len(subsets):
        raise InconsistentError("an answer is missing for a slice, or is there twice")
    for metric, *classes in questions:
        is_mean = len(classes) > 1 and table.metric_named(str(metric)).per_class
        if is_mean and any((metric, label) not in questions for label in classes):
            raise InconsistentError("an answer is missing for a class")
    if ((table.ERROR_INCREASE,) in questions) != ("baseline" in claim.digests):
        raise InconsistentError("its answers contradict whether it has a baseline")


def _check_tallies(claim: CertifiedMetrics) -> None:
    expect("delta_spent", claim.delta_spent["metrics"], math.fsum(t.delta for t in claim.tallies))
    if claim.terms.get("log_priors", 0) < 0:
        raise InconsistentError("`log_priors` is negative")
    for tally in claim.tallies:
        expected = rate_bound_of(claim)(tally.event, tally.measured, tally.n, tally.delta)
        # The groups' values are not recorded, and a bound that SciPy got too high still holds.
        is_exact = claim.method == CLOPPER_PEARSON.name
        is_miscounted = is_exact and round(tally.measured * tally.n) == MISCOUNTED_ERRORS
        is_higher = (claim.method == BETS.name or is_miscounted) and tally.bound > expected
        follows = is_higher or math.isclose(tally.bound, expected, rel_tol=TOLERANCE)
        if tally.n > claim.rows or tally.event in table.NOT_COVERED[claim.method][0] or not follows:
            event = tally.event[:40]
            raise InconsistentError(f"a bound on {event!r} does not follow from its count")


def rows_for_a_close_bound(claim: CertifiedMetrics, answer: table.Answer) -> int | None:
    """An estimate of the `n` that it would take, or None if the bound is close already."""
    if _is_close(answer):
        return None
    tallies, rate_bound = tallies_for(claim, answer), rate_bound_of(claim)
    if claim.method == BETS.name:  # New groups' values are not known.
        rate_bound = rate_bound._replace(method=CHERNOFF.name)

    def grown(tally: table.RateTally, n: int) -> table.RateTally:
        if tally.n >= n:
            return tally
        # The widest case, where next to nothing is known.
        measured = tally.measured if tally.n >= _FEWEST_TO_JUDGE else 0.5
        bound = rate_bound(tally.event, measured, n, tally.delta)
        return replace(tally, n=n, measured=measured, bound=bound)

    def is_enough(n: int) -> bool:
        return _is_close(table.answer(answer, [grown(tally, n) for tally in tallies]))

    return bisect.bisect_left(range(_MOST_ROWS), True, answer.n + 1, key=is_enough)


def _is_close(answer: table.Answer) -> bool:
    if answer.measured is None or answer.n < _FEWEST_TO_JUDGE:
        return False
    return abs(answer.bound - answer.measured) <= WIDEST_MARGIN
