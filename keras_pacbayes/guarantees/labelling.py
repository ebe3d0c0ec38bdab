"""`plan_labels`."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes.bounds import labelling
from keras_pacbayes.bounds.budget import Budget, divided
from keras_pacbayes.bounds.held_out import CLOPPER_PEARSON, IN_ROUNDS, PLANNED
from keras_pacbayes.bounds.theorem import Measurement
from keras_pacbayes.certificates.evidence import MEAN
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.requirements import max_risk
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.certificates.plans import Design, LabelPlan, index_digests
from keras_pacbayes.data.census import UNKNOWN
from keras_pacbayes.data.forms import check_indexes
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import classes
from keras_pacbayes.guarantees.auditing import Audit, check
from keras_pacbayes.guarantees.counting import (
    Baseline,
    Comparison,
    Counted,
    beside_a_baseline,
    bounded,
    check_without_labels,
    observe,
)
from keras_pacbayes.guarantees.issuing import Finding, Method, evidence, issue
from keras_pacbayes.guarantees.outside import Outside, open_predictor
from keras_pacbayes.guarantees.predictor import Effort, Meter
from keras_pacbayes.guarantees.reading import Declared, Reading, loss_of, read_sample
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.resolving import NO_CLASS

_IF_CLEARED, _IF_FLAGGED = 0.02, 0.7
_SUREST, _LEAST_SURE = 1e-4, 0.9

_ASSUMED = [
    "The plan was made before any label of the pool was seen, and each label is the true class of "
    "its row. The labelled rows are no fair sample for anything else.",
    "Any guess at a row's error was made from that row alone.",
]


def plan_labels(
    model: Any,
    pool: Any,
    budget: int,
    *,
    guess: Any = None,
    baseline: Any = None,
    target: float | None = None,
    seed: int | None = None,
    trained_on: Any = None,
    held_out: bool = False,
    delta: float = 0.05,
    class_names: Any = None,
    threshold: float = 0.5,
    baseline_threshold: float | None = None,
    groups: Any = None,
    attempts: int = 1,
    duplicates: str | None = None,
    from_logits: bool | None = None,
) -> LabelPlan:
    """Chooses the rows to label, so that few labels bound a classifier's error rate tightly.

    Rows on which the model is likelier to err are drawn more often, and then count for less. A
    poor guess at those makes the bound looser, and never false.

    Args:
        model: as for `holdout_bound`. A stochastic model's predictions are those of `predict`.
        pool: unlabelled inputs, drawn like new data. Ten times `budget` or more works best.
        budget: how many of them to label.
        guess: for each row of the pool, True where a cheap judge thinks that the model is wrong, or
            the chance that it is. The default is one minus the model's own confidence.
        baseline: another model. Then only rows where the two disagree are labelled, and the bound
            is on the increase in error.
        target: the bound to reach. Labels may then come in rounds, and you may stop at any time.
        seed: gives another draw of the rows.
        trained_on: as for `certify_metrics`.
        held_out: as for `certify_metrics`.
        delta: the whole probability that the bound is false.
        class_names: in the order of the model's outputs, if the labels will be names or the model
            returns classes.
        threshold: as for `certify_metrics`.
        baseline_threshold: as for `certify_metrics`.
        groups: as for `certify`. At most one row of each is labelled.
        attempts: how many plans you may label, and then choose among.
        duplicates: as for `certify`. It is needed if inputs repeat.
        from_logits: as for `certify_metrics`.

    Example:

    >>> pool = np.random.default_rng(0).random((10_000, 1))
    >>> plan = plan_labels(lambda rows: rows, pool, budget=300, held_out=True)
    >>> plan.certify(pool[plan.rows, 0] > 0.52).bound < 0.05
    True
    """
    count, spending = checks.integer("budget", budget), Budget.of(delta)
    if baseline is None and baseline_threshold is not None:
        raise ValueError("`baseline_threshold` needs a `baseline`.")
    if baseline is not None and guess is not None:
        raise ValueError(
            "With a `baseline`, the rows are those where the two differ. Leave `guess` out."
        )
    required = [] if target is None else [_requirement(target, baseline is not None)]
    given, declared = (
        Given.of(Given.of(pool).x, None, groups),
        Declared(trained_on, held_out, None, attempts),
    )
    opened = open_predictor(model, given.x)
    names = classes.declared_names(opened.form, class_names)
    if not names and isinstance(opened, Outside):
        names = classes.names_without_labels(opened, given.x)
    reading = Reading(ZeroOne(threshold), duplicates, from_logits, names)
    own = reading if baseline is None else beside_a_baseline(opened, given, reading)
    sample = read_sample(opened, given, own, declared, unlabelled="pool")
    audit = replace(check(opened, sample, declared), scoring=loss_of(opened, sample, own))
    audit.rows.census.require_one_order("The plan names rows by position")
    classes.single_label_classes(audit.loss)
    if names:
        classes.check_names(names, audit.loss)
    other = None
    if baseline is not None:
        comparison = Comparison(
            given, audit, np.ones(audit.rows.census.rows, bool), opened.output_names
        )
        old = open_predictor(baseline, given.x, "baseline")
        other = comparison.with_baseline(old, reading, declared, baseline_threshold)
        audit = audit.joined(other.audit)
    spending = spending.among(attempts=audit.attempts, candidates=audit.candidates)
    meter = audit.meter(Effort(checks.optional_integer("seed", seed, minimum=0)))
    if other is None:
        return _by_guess(audit, meter, guess, count, required, spending)
    return _by_disagreement(audit, meter, other, count, required, spending)


def _by_guess(
    audit: Audit, meter: Meter, guess: Any, count: int, required: list[str], budget: Budget
) -> LabelPlan:
    pool, covered = _independent_rows(audit.rows, meter.noise), meter.covered(MEAN)
    if count > len(pool):
        raise ValueError(
            f"`budget` is {count:,}, and the pool has only {len(pool):,} {audit.rows.unit}s."
        )
    seen = observe(meter, covered)
    guesses = 1 - seen.confidence if guess is None else _guesses(guess, audit.rows)
    # With nothing to choose by, or from, it is a plain random sample.
    has_choice = len(pool) >= 2 * count and (guess is not None or covered.has_scores)
    cap = labelling.cap_for(count) if has_choice else 1.0
    drawn = labelling.draw(np.clip(guesses[pool], _SUREST, _LEAST_SURE), count, cap, meter.noise)
    rows = pool[drawn.rows]
    right, wrong = (drawn.if_right / cap).tolist(), (drawn.if_wrong / cap).tolist()
    design = Design(
        rows.tolist(),
        seen.predicted[0, rows].tolist(),
        [],
        right,
        wrong,
        required,
        _index(audit, rows),
    )

    def unlabelled(meter: Meter, shares: dict[str, float]) -> Finding:
        terms = {"labels": count, "cap": cap, "classes": seen.scores.shape[1]}
        numbers = Measurement(1.0, None, len(pool), terms, shares, histogram={"1.0": count})
        return Finding(covered, numbers, {"plan": design.digest}, _ASSUMED)

    method = Method(IN_ROUNDS if required else PLANNED, unlabelled)
    return LabelPlan(design, issue(method, audit, meter, budget))


def _by_disagreement(
    audit: Audit, meter: Meter, baseline: Baseline, count: int, required: list[str], budget: Budget
) -> LabelPlan:
    pool, covered = _independent_rows(audit.rows, meter.noise), meter.covered(MEAN)
    seen, old = observe(meter, covered), baseline.predictions()
    new = seen.predicted[0]
    differing = pool[((new != old) | (new == NO_CLASS))[pool]]
    check_without_labels(baseline, new[pool], old[pool])
    share = len(differing) / len(pool)
    rows = meter.noise.permutation(differing)[:count]
    design = Design(
        rows.tolist(), new[rows].tolist(), old[rows].tolist(), [], [], required, _index(audit, rows)
    )

    terms = {
        "classes": seen.scores.shape[1],
        **baseline.terms(seen),
        **({"in_rounds": 1} if required else {}),
    }
    counts = {
        table.DIFFERENT: Counted(share, len(pool)),
        table.ALIKE: Counted(1 - share, len(pool)),
        table.MORE_WRONG_IF_DIFFERENT: Counted(1.0, 0),
    }
    shares = divided(budget.left, **dict(zip(counts, (1, 1, 8), strict=True)))
    rate_bound = table.RateBound(CLOPPER_PEARSON.name, terms, None, len(pool))
    tallies = [bounded(rate_bound, table.Rate(e, 0), shares[e], each) for e, each in counts.items()]
    answer = table.answer(table.Question(metric=table.ERROR_INCREASE, classes=[]), tallies)
    digests = {"plan": design.digest, "baseline": baseline.audit.predictor.digest}
    numbers = Measurement(0, None, len(pool), {**terms, "labels": 0}, {})
    found = Finding(covered, numbers, digests, [_ASSUMED[0], baseline.assumption()])
    fields = evidence(audit, meter, found, budget, budget.spent_on({"metrics": budget.left}))
    blank = CertifiedMetrics(
        answers=[answer], tallies=tallies, method=CLOPPER_PEARSON.name, **fields
    )
    return LabelPlan(design, blank)


def _index(audit: Audit, rows: np.ndarray) -> list[str]:
    pool = audit.rows.given.x
    return index_digests(pool.index[rows] if hasattr(pool, "iloc") else rows)


def _requirement(target: Any, has_baseline: bool) -> str:
    if not has_baseline:
        return max_risk(checks.fraction("target", target, 0.05))
    if isinstance(target, bool) or not isinstance(target, int | float) or not -1 < target < 1:
        raise ValueError(
            f"`target` must be an increase in error, such as 0.01. Received: {target!r}"
        )
    return f"{table.ERROR_INCREASE}<={float(target)!r}"


def _independent_rows(rows: Rows, noise: np.random.Generator) -> np.ndarray:
    """The positions of one random row from each independent unit."""
    if rows.has_repeats and rows.duplicates == UNKNOWN:
        raise CertificationError(
            "Some inputs of the pool repeat, or were seen in training, and a plan must know why. "
            "If they are independent examples, which new data repeat too, pass "
            '`duplicates="natural"`. If they are copies, pass `duplicates="copies"`.'
        )
    units, weights, _ = rows.readings[0]
    shuffled = noise.permutation(np.flatnonzero(weights))
    return shuffled[np.unique(units[shuffled], return_index=True)[1]]


def _guesses(guess: Any, rows: Rows) -> np.ndarray:
    check_indexes({"pool": rows.given.x, "guess": guess})
    values = np.asarray(guess).ravel()
    is_valid = values.dtype.kind in "biuf" and ((values >= 0) & (values <= 1)).all()
    if not is_valid or len(values) != rows.census.rows or values.mean() > 0.5:
        raise ValueError(
            f"`guess` must hold, for each of the pool's {rows.census.rows:,} rows, True where the "
            "model seems to be wrong, or the chance that it is. So most are False, or below 0.5. "
            "For a judge that names classes, pass `guess=judged != predicted`."
        )
    return np.where(values, _IF_FLAGGED, _IF_CLEARED) if np.isin(values, (0, 1)).all() else values
