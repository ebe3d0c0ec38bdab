"""Counting the failures that metrics follow from.

An output that is NaN, or no class, counts against the model in each of them.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from scipy.stats import rankdata

from keras_pacbayes.bounds.held_out import BETS
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.data import nests
from keras_pacbayes.data.census import reread
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.predictor import Meter, Predictor
from keras_pacbayes.losses.resolving import NO_CLASS, DecisionRule

_SLACK = 1e-9


class Observations(NamedTuple):
    """What a classifier made of the rows. A random one may make several passes.

    Attributes:
        labels: each row's class.
        predicted: shaped (passes, rows).
        ranks: the same shape: how many classes score at least as high as the true one.
        scores: shaped (rows, classes). Each column orders the rows as its class's probability does.
        baseline: the classes that another model predicted.
    """

    labels: np.ndarray
    predicted: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    baseline: np.ndarray | None = None

    def claims(self, label: int) -> np.ndarray:
        return np.isin(self.predicted, (label, NO_CLASS))

    @property
    def is_wrong(self) -> np.ndarray:
        return self.predicted != self.labels

    @property
    def baseline_is_wrong(self) -> np.ndarray:
        assert self.baseline is not None
        return (self.baseline != self.labels) & (self.baseline != NO_CLASS)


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
    table.ONLY_NEW_WRONG: Event(lambda seen, _: seen.is_wrong & ~seen.baseline_is_wrong),
    table.NOT_ONLY_OLD_WRONG: Event(lambda seen, _: seen.is_wrong | ~seen.baseline_is_wrong),
}


def observe(meter: Meter, predictor: Predictor, passes: int = 1) -> Observations:
    rule = DecisionRule.of(meter.loss, "`certify_metrics`")
    rows, labels = meter.rows, np.empty(meter.rows.census.rows, np.int64)
    for chunk, positions in reread(rows.source, rows.census, rows.read_labels):
        labels[positions] = rows.read_labels(chunk.y)[0]
    predicted, ranks = np.empty((2, passes, len(labels)), np.int32)
    scores = np.empty((len(labels), 0))
    for number, positions, outputs in meter.outputs_by_row(predictor, passes):
        decisions = rule.read(*outputs)
        is_valid = decisions.unmasked & (decisions.classes != NO_CLASS)
        predicted[number, positions] = np.where(is_valid, decisions.classes, NO_CLASS)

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
    return Observations(labels, predicted, ranks, scores)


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
    count = _by_group if rate_bound.method == BETS.name else _by_row
    bound, measured, n = max(
        (rate_bound(rate.event, measured, n, delta, units), measured if n else 1.0, n)
        for measured, n, units in count(rate, seen, rows, in_subset)
    )
    place = {"event": rate.event, "number": rate.number, **rate.subset._asdict()}
    return table.RateTally(**place, delta=delta, bound=bound, measured=measured, n=n)


_Counted = tuple[float, int, tuple[np.ndarray, np.ndarray] | None]
"""A measured rate, its number of independent units, and their own values if they are groups."""


def _by_row(
    rate: table.Rate, seen: Observations, rows: Rows, in_subset: np.ndarray
) -> Iterator[_Counted]:
    """Identical inputs as chance repeats, then as copies of which one counts."""
    once = [rows.one_of_each & (rows.readings[0].weights > 0)] if rows.has_repeats else []
    for counted in (True, *once):
        weights = (in_subset & counted).astype(np.float64)
        if rate.event == table.MISORDERED:
            measured, count = _misordered(seen, rate.number, weights)
        else:
            happens, among = _indicators(rate, seen)
            count = weights @ among
            measured = weights @ happens / max(count, _SLACK)
        yield min(float(measured), 1.0), int(count + _SLACK), None


def _by_group(
    rate: table.Rate, seen: Observations, rows: Rows, in_subset: np.ndarray
) -> Iterator[_Counted]:
    """A rate is the ratio of two means over groups, each row counting 1 / its group's size."""
    happens, among = _indicators(rate, seen)
    for groups, shares, _ in rows.readings:
        weights = in_subset * shares
        exposures = np.minimum(np.bincount(groups, weights * among), 1.0)
        values = np.minimum(np.bincount(groups, weights * happens), exposures)
        measured = min(float(values.sum() / max(exposures.sum(), _SLACK)), 1.0)
        yield measured, int(np.count_nonzero(exposures)), (values, exposures)


def _indicators(rate: table.Rate, seen: Observations) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the share of passes in which the event happened, and in which it could."""
    event = EVENTS[rate.event]
    every = np.ones(len(seen.labels), bool)
    among = np.atleast_2d(event.among(seen, rate.number) if event.among else every)
    return (event.happens(seen, rate.number) & among).mean(axis=0), among.mean(axis=0)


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
