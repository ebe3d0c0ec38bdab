"""Counting the failures that metrics follow from, for a model and for its baseline.

An output that is NaN, or no class, counts against the model in each of them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp
from scipy.stats import rankdata

from keras_pacbayes._text import some
from keras_pacbayes.bounds.held_out import BETS, GAFFKE
from keras_pacbayes.certificates.evidence import IN_KERAS, MEAN
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.data import nests
from keras_pacbayes.data.census import reread
from keras_pacbayes.data.classes import are_counted, counted, positions_of
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.guarantees import classes
from keras_pacbayes.guarantees.auditing import Audit, check
from keras_pacbayes.guarantees.predictor import Meter, Predictor
from keras_pacbayes.guarantees.reading import (
    Declared,
    Reading,
    Sample,
    loss_of,
    read_sample,
    trial_inputs,
)
from keras_pacbayes.losses.base import highest_decides
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.model_loss import with_class_axis
from keras_pacbayes.losses.resolving import NO_CLASS, DecisionRule

_SLACK = 1e-9

# In standard deviations. Chance exceeds it about once in 30,000 times.
_BEYOND_CHANCE = 4


class Observations(NamedTuple):
    """What a classifier made of the rows. A random one may make several passes.

    Attributes:
        labels: each row's class.
        predicted: shaped (passes, rows).
        ranks: the same shape: how many classes score at least as high as the true one.
        scores: shaped (rows, classes). Each column orders the rows as its class's probability does.
        baseline: the classes that another model predicted.
        confidence: each row's probability of its predicted class.
    """

    labels: np.ndarray
    predicted: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    baseline: np.ndarray | None = None
    confidence: np.ndarray = np.empty(0)

    def claims(self, label: int) -> np.ndarray:
        return np.isin(self.predicted, (label, NO_CLASS))

    @property
    def is_wrong(self) -> np.ndarray:
        return self.predicted != self.labels

    @property
    def old(self) -> np.ndarray:
        """The baseline's classes. It counts as right where it gave none."""
        assert self.baseline is not None
        return np.where(self.baseline == NO_CLASS, self.labels, self.baseline)

    @property
    def baseline_is_wrong(self) -> np.ndarray:
        return self.old != self.labels

    @property
    def more_wrong(self) -> np.ndarray:
        return paired(self.is_wrong, self.baseline_is_wrong)

    def either_claims(self, label: int) -> np.ndarray:
        return self.claims(label) | (self.old == label)

    def lost_calls(self, label: int) -> np.ndarray:
        return np.where(self.labels == label, self.more_wrong, 0.5)

    def added_wrong_calls(self, label: int) -> np.ndarray:
        old_calls = self.old == label
        return paired(self.claims(label) & self.is_wrong, old_calls & self.baseline_is_wrong)


def paired(new_fails: np.ndarray, old_fails: np.ndarray) -> np.ndarray:
    return (1.0 + new_fails - old_fails) / 2


class Event(NamedTuple):
    """Both functions take what was observed, and the rate's number. The default is all rows."""

    happens: Callable[[Observations, int], np.ndarray]
    among: Callable[[Observations, int], np.ndarray] | None = None


EVENTS = {
    table.ERROR: Event(lambda seen, _: seen.is_wrong),
    table.OUTSIDE_TOP: Event(lambda seen, k: seen.ranks > k),
    table.MISSED: Event(lambda seen, _: seen.is_wrong, among=lambda seen, c: seen.labels == c),
    table.FALSE_ALARM: Event(Observations.claims, among=lambda seen, c: seen.labels != c),
    table.WRONG_CALL: Event(lambda seen, _: seen.is_wrong, among=Observations.claims),
    table.WRONG_CLEAR: Event(
        lambda seen, c: (seen.labels == c) | (seen.predicted == NO_CLASS),
        among=lambda seen, c: seen.predicted != c,
    ),
    table.NO_OVERLAP: Event(
        lambda seen, _: seen.is_wrong, among=lambda seen, c: (seen.labels == c) | seen.claims(c)
    ),
    table.MORE_WRONG: Event(lambda seen, _: seen.more_wrong),
    table.MORE_MISSED: Event(
        lambda seen, _: seen.more_wrong, among=lambda seen, c: seen.labels == c
    ),
    table.MORE_FALSE_ALARMS: Event(
        lambda seen, c: paired(seen.claims(c), seen.old == c),
        among=lambda seen, c: seen.labels != c,
    ),
    table.LOST_CALLS: Event(Observations.lost_calls, Observations.either_claims),
    table.ADDED_WRONG_CALLS: Event(Observations.added_wrong_calls, Observations.either_claims),
    table.OLD_CALL_WRONG: Event(
        lambda seen, c: seen.labels != c, among=lambda seen, c: seen.old == c
    ),
    table.OLD_CALL_RIGHT: Event(
        lambda seen, c: seen.labels == c, among=lambda seen, c: seen.old == c
    ),
    table.CALLED: Event(Observations.claims, Observations.either_claims),
    table.UNCALLED: Event(lambda seen, c: ~seen.claims(c), Observations.either_claims),
    table.ONLY_NEW_WRONG: Event(lambda seen, _: seen.is_wrong & ~seen.baseline_is_wrong),
    table.NOT_ONLY_OLD_WRONG: Event(lambda seen, _: seen.is_wrong | ~seen.baseline_is_wrong),
}


def observe(meter: Meter, predictor: Predictor, passes: int = 1) -> Observations:
    """Rows without labels all get class 0."""
    rule = DecisionRule.of(meter.loss, "`certify_metrics`")
    rows, labels = meter.rows, np.zeros(meter.rows.census.rows, np.int64)
    for chunk, positions in (
        reread(rows.source, rows.census, rows.read_labels) if rows.is_labelled else ()
    ):
        labels[positions] = rows.read_labels(chunk.y)[0]
    predicted, ranks = np.empty((2, passes, len(labels)), np.int32)
    scores, confidence = np.empty((len(labels), 0)), np.empty(len(labels))
    for number, positions, outputs in meter.outputs_by_row(predictor, passes):
        decisions = rule.read(*outputs)
        is_valid = decisions.unmasked & (decisions.classes != NO_CLASS)
        predicted[number, positions] = np.where(is_valid, decisions.classes, NO_CLASS)
        confidence[positions] = decisions.probabilities[range(len(positions)), decisions.classes]

        values = np.asarray(nests.flatten(outputs.values)[rule.position], np.float64)
        values = np.where(is_valid[:, None], values.reshape(len(positions), -1), np.nan)
        if values.shape[1] == 1:
            values = np.concatenate([-values, values], axis=1)
        elif rule.from_logits:
            values = _log_odds(values)
        true = np.take_along_axis(values, labels[positions, None], axis=1)
        ranks[number, positions] = np.sum(~(values < true), axis=1)
        if not scores.size:
            scores = np.empty((len(labels), values.shape[1]))
        scores[positions] = values
    return Observations(labels, predicted, ranks, scores, confidence=confidence)


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """They rise with the probabilities, and do not round to ties as those do near 1."""
    logits = np.clip(logits, -1e300, 1e300)
    is_top = np.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)
    below_top = logsumexp(np.where(is_top, -np.inf, logits), axis=1, keepdims=True)
    total = logsumexp(logits, axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        others = total + np.log1p(-np.exp(logits - total))
    return logits - np.where(is_top, below_top, others)


def tally(
    rate_bound: table.RateBound,
    rate: table.Rate,
    delta: float,
    seen: Observations,
    rows: Rows,
    in_subset: np.ndarray,
) -> table.RateTally:
    """Of the ways to count repeated inputs, the one with the largest bound."""
    count = _by_group if rate_bound.method in (GAFFKE.name, BETS.name) else _by_row
    tallies = (
        bounded(rate_bound, rate, delta, each) for each in count(rate, seen, rows, in_subset)
    )
    return max(tallies, key=lambda each: (each.bound, each.measured, each.n))


class Counted(NamedTuple):
    """The fields of `RateTally`, and the units' own values and exposures if they are groups."""

    measured: float
    n: int
    changed: float = 0.0
    units: tuple[np.ndarray, np.ndarray] | None = None


def bounded(
    rate_bound: table.RateBound, rate: table.Rate, delta: float, found: Counted
) -> table.RateTally:
    measured, n, changed, units = found
    return table.RateTally(
        **rate._asdict(),
        delta=delta,
        bound=rate_bound(rate.event, measured, n, delta, changed, units),
        measured=measured if n else 1.0,
        n=n,
        changed=changed,
    )


def _by_row(
    rate: table.Rate, seen: Observations, rows: Rows, in_subset: np.ndarray
) -> Iterator[Counted]:
    """Identical inputs as chance repeats, then as copies of which one counts."""
    once = [rows.one_of_each & (rows.readings[0].weights > 0)] if rows.has_repeats else []
    for reading in (True, *once):
        weights, changed = (in_subset & reading).astype(np.float64), 0.0
        if rate.event == table.MISORDERED:
            measured, count = _misordered(seen, rate.number, weights)
        else:
            happens, among = _indicators(rate, seen)
            count = weights @ among
            measured = weights @ happens / max(count, _SLACK)
            if rate.event in table.PAIRED:
                changed = float(weights @ (among * (happens != 0.5)) / max(count, _SLACK))
        yield Counted(min(float(measured), 1.0), int(count + _SLACK), changed)


def _by_group(
    rate: table.Rate, seen: Observations, rows: Rows, in_subset: np.ndarray
) -> Iterator[Counted]:
    """A rate is the ratio of two means over groups, each row counting 1 / its group's size."""
    happens, among = _indicators(rate, seen)
    for groups, shares, _ in rows.readings:
        weights = in_subset * shares
        exposures = np.minimum(np.bincount(groups, weights * among), 1.0)
        values = np.minimum(np.bincount(groups, weights * happens), exposures)
        measured = min(float(values.sum() / max(exposures.sum(), _SLACK)), 1.0)
        yield Counted(measured, int(np.count_nonzero(exposures)), units=(values, exposures))


def _indicators(rate: table.Rate, seen: Observations) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the share of passes in which the event happened, and in which it could."""
    event = EVENTS[rate.event]
    every = np.ones(len(seen.labels), bool)
    among = np.atleast_2d(event.among(seen, rate.number) if event.among else every)
    return (event.happens(seen, rate.number) * among).mean(axis=0), among.mean(axis=0)


def _misordered(seen: Observations, label: int, weights: np.ndarray) -> tuple[float, float]:
    """The share of pairs in the wrong order, and the size of the smaller side."""
    is_positive, scores = seen.labels == label, seen.scores[:, label]
    worst = np.where(is_positive, -1, len(scores) + 1)
    ranks = np.where(np.isnan(scores), worst, rankdata(scores, "dense", nan_policy="omit"))
    levels = ranks.astype(np.int64) + 1
    positives = np.bincount(levels, weights * is_positive)
    negatives = np.bincount(levels, weights * ~is_positive)
    wrong_pairs = float(negatives @ (np.cumsum(positives) - positives / 2))
    sizes = positives.sum(), negatives.sum()
    return wrong_pairs / max(math.prod(sizes), _SLACK), min(sizes)


class Baseline(NamedTuple):
    """What its `predict` computes, on rows that are held out from it.

    Attributes:
        places: for each of its classes, the position among the model's.
        has_threshold: whether the user gave one.
    """

    audit: Audit
    rule: DecisionRule
    places: np.ndarray
    has_threshold: bool = False

    def predictions(self) -> np.ndarray:
        """As positions among the model's classes."""
        meter = self.audit.meter()
        own = observe(meter, meter.covered(MEAN)).predicted[0]
        return np.where(own == NO_CLASS, NO_CLASS, self.places[own])

    def error(self, seen: Observations) -> float:
        return round(float(self.audit.rows.shares[0] @ seen.baseline_is_wrong), 12)

    def terms(self, seen: Observations) -> dict[str, float]:
        """Its measured error, and how `verify` is to read it."""
        terms = {"baseline_error": self.error(seen)} if self.audit.rows.is_labelled else {}
        if self.audit.predictor.has_scores:
            terms["baseline_from_logits"] = int(self.rule.from_logits)
        if not highest_decides(_columns(self.audit), self.rule.loss.threshold):
            terms["baseline_threshold"] = self.rule.loss.threshold
        if self.places.tolist() == [1, 0]:
            terms["baseline_reversed"] = 1
        return terms

    def assumption(self) -> str:
        rule = self.rule.loss.definition(_columns(self.audit))
        return f"The baseline was fixed without these rows too. For it: {rule}"

    def check(self, seen: Observations) -> None:
        """Whatever handicaps the baseline flatters the model, so signs of misreading are refused.

        Losing to a constant is honest for a model that seeks a rare class. It then still tells the
        commonest class from the others, and its threshold is known.
        """
        assert seen.baseline is not None
        has_scores, names = self.audit.predictor.has_scores, self.audit.rows.source.form.classes
        if not has_scores and (others := np.sum(seen.baseline == NO_CLASS)):
            raise CertificationError(
                f"For {others:,} rows the baseline returns none of the classes {some(names)}. Give "
                "it the labels' names or numbers. If there are more, list all as `class_names=`."
            )
        is_common = seen.labels == np.bincount(seen.labels).argmax()
        worth = self.audit.rows.n / len(is_common)
        count = len(self.places)
        if has_scores and not are_counted(names) and _fits_another_order(seen, count, worth):
            raise CertificationError(
                "The baseline errs far less with its classes in another order, so it seems to be "
                "misread. Give its classes in the model's order, and one score as that of the "
                "second class."
            )
        extra_errors = seen.baseline_is_wrong.astype(int) - ~is_common
        if not _is_above_zero(extra_errors, worth):
            return
        says_common = seen.baseline == seen.labels[is_common][0]
        agreement = (is_common - is_common.mean()) * (says_common - says_common.mean())
        is_informative = _is_above_zero(agreement, worth)
        if is_informative and (self.has_threshold or not has_scores or count > 2):
            return
        remedy = (
            "Pass the threshold that it is used with as `baseline_threshold=`, even if that is 0.5."
            if is_informative
            else "Give its classes in the model's order, and one score as that of the second class."
        )
        raise CertificationError(
            f"The baseline errs on {seen.baseline_is_wrong.mean():.1%} of the rows, and always "
            f"predicting the commonest class on {1 - is_common.mean():.1%}, so it seems to be "
            f"misread. {remedy}"
        )


def beside_a_baseline(model: Predictor, given: Given, reading: Reading) -> Reading:
    """The model's own. If it shows that it has no logits, `from_logits` is for the baseline."""
    if model.returns_logits(trial_inputs(model, given.x)) is False:
        return reading._replace(from_logits=reading.from_logits and None)
    return reading


def check_without_labels(baseline: Baseline, new: np.ndarray, old: np.ndarray) -> None:
    """`Baseline.check`, as far as the two models' predictions allow it."""
    if (share := np.mean(new != old)) > 0.5:
        raise CertificationError(
            f"The baseline differs from the model on {share:.0%} of the pool, so it seems to be "
            "misread. Give its classes in the model's order, and its `baseline_threshold=`."
        )
    rare = min((0, 1), key=lambda label: np.mean(new == label))
    fewer, more = sorted(float(np.mean(each == rare)) for each in (new, old))
    may_be_cut_wrongly = baseline.audit.predictor.has_scores and not baseline.has_threshold
    if may_be_cut_wrongly and len(baseline.places) == 2 and 1.5 * fewer < more:
        raise CertificationError(
            f"One model predicts class {rare} for {more:.1%} of the pool, and the other for "
            f"{fewer:.1%}. Pass the threshold that the baseline is used with as "
            "`baseline_threshold=`, even if that is 0.5."
        )


class Comparison(NamedTuple):
    """The rows that were `given`, and the `model`'s sample of those that `kept` marks.

    `output_names` are the model's.
    """

    given: Given
    model: Sample
    kept: np.ndarray
    output_names: tuple[str, ...] = ()

    def with_baseline(
        self, baseline: Predictor, reading: Reading, declared: Declared, threshold: float | None
    ) -> Baseline:
        """`reading` is the model's. Its `from_logits` is for whichever does not show that."""
        count = classes.single_label_classes(self.model.loss)
        names = self.model.rows.source.form.classes or counted(count)
        # Where two classes were only sorted, the baseline must show its order by itself.
        singles_out = _columns(self.model) == 1 or reading.loss.threshold != 0.5
        with naming("baseline"):
            if not (reading.class_names or baseline.form.classes or are_counted(names)):
                classes.check_may_be_sorted(baseline.history)
            is_shown = baseline.returns_logits(trial_inputs(baseline, self.given.x)) is not None
        own = Reading(
            loss=ZeroOne(0.5 if threshold is None else threshold),
            from_logits=None if is_shown else reading.from_logits,
            class_names=names if count > 2 or singles_out or reading.class_names else (),
        )
        return self._audited(baseline, own, declared)._replace(has_threshold=threshold is not None)

    def as_recorded(self, baseline: Predictor, claim: CertifiedMetrics) -> Baseline:
        """For `verify`: the baseline, read as it was for `claim`."""
        terms, names = claim.terms, (*claim.class_names,) or counted(claim.class_count)
        from_logits = terms.get("baseline_from_logits")
        own = Reading(
            loss=ZeroOne(terms.get("baseline_threshold", 0.5)),
            from_logits=None if from_logits is None else bool(from_logits),
            class_names=names[::-1] if terms.get("baseline_reversed") else names,
        )
        return self._audited(baseline, own, Declared(held_out=True, prevalence="rows"))

    def _audited(self, baseline: Predictor, reading: Reading, declared: Declared) -> Baseline:
        rows, names = self.model.rows, baseline.form.classes or reading.class_names
        if baseline.kind.name in IN_KERAS and are_counted(names):
            names = ()
        needed = classes.single_label_classes(self.model.loss)
        reading = reading._replace(
            duplicates=rows.duplicates, class_names=names, class_count=needed
        )
        declared = declared._replace(subject="the baseline")
        with naming("baseline"):
            rows.census.require_one_order("The two models are compared row by row")
            unlabelled = "" if rows.is_labelled else "pool"
            own = read_sample(baseline, self.given, reading, declared, unlabelled=unlabelled)
            own = own.part(self.kept)
            loss = loss_of(baseline, own, reading)
            count = classes.single_label_classes(loss)
            if count != needed:
                raise ValueError(f"It has {count} classes, and the model has {needed}.")
            its, ours = own.rows.source.form.classes, rows.source.form.classes
            places = np.arange(count)
            if not (are_counted(its) or are_counted(ours)):
                places = positions_of(np.array(its, object), ours)
            elif (named := baseline.output_names) != self.output_names and {*named} == {
                *self.output_names
            }:
                raise ValueError(
                    f"Its columns are {some(named)}, and the model's are "
                    f"{some(self.output_names)}. List the classes as `class_names=`, so that "
                    "both are read by name."
                )
            if (places < 0).any():
                raise ValueError(f"Its classes are {some(its)}, and the model's are {some(ours)}.")
            rule = DecisionRule.of(loss, "`baseline`")
            return Baseline(replace(check(baseline, own, declared), scoring=loss), rule, places)


def _columns(sample: Sample) -> int:
    return int(with_class_axis(sample.loss.shapes[0])[-1])


def _is_above_zero(values: np.ndarray, worth: float) -> bool:
    """Whether their sum is, beyond chance. A row counts as `worth` independent ones."""
    spread = math.sqrt(np.square(values).sum() / worth)
    return bool(values.sum() > _BEYOND_CHANCE * spread)


def _fits_another_order(seen: Observations, count: int, worth: float) -> bool:
    """Half of the rows choose the order of its classes, and the others test it."""
    assert seen.baseline is not None
    said, labels = (each[seen.baseline != NO_CLASS] for each in (seen.baseline, seen.labels))
    confusion = np.zeros((count, count))
    np.add.at(confusion, (said[::2], labels[::2]), 1)
    _, order = linear_sum_assignment(confusion, maximize=True)
    gains = (order[said] == labels).astype(int) - (said == labels)
    return _is_above_zero(gains[1::2], worth)
