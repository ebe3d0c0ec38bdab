"""The theorems that bound a rate within a subset of the rows."""

import abc
import math
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.stats import rankdata

from keras_pacbayes.bounds import methods, metrics, sampling
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.proofs.metrics import events
from keras_pacbayes.proofs.metrics.claim import Rate, RateTally
from keras_pacbayes.proofs.metrics.events import EVENTS, MISORDERED, Observations

_SLACK = 1e-9


class Finding(NamedTuple):
    """For one way of counting identical inputs. The order makes the largest the worst."""

    bound: float
    measured: float
    n: int


_NO_ROWS = Finding(1.0, 1.0, 0)


class Theorem(abc.ABC):
    """
    Attributes:
        name: the method that a result records.
        title: that in words.
        not_covered: the events that it has no bound for.
        remedy: what a user can do about those.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    not_covered: ClassVar[frozenset[str]] = frozenset()
    remedy: ClassVar[str] = ""

    def __init__(self, terms: Mapping[str, float], kl: float | None, rows: int) -> None:
        """The arguments are the result's fields of those names."""
        self._terms, self._kl, self._rows = terms, kl, rows

    @abc.abstractmethod
    def bound(self, event: str, measured: float, n: int, delta: float) -> float:
        """For an `n` of at least 1."""

    def follows(self, tally: RateTally) -> bool:
        """Whether a recorded bound is the one that its numbers give."""
        expected = self._finding(tally.event, tally.measured, tally.n, tally.delta).bound
        return math.isclose(tally.bound, expected, rel_tol=1e-8)

    def tally(
        self, rate: Rate, delta: float, seen: Observations, rows: Rows, in_subset: np.ndarray
    ) -> RateTally:
        worst = max(self._findings(rate, delta, seen, rows, in_subset))
        place = {"event": rate.event, "number": rate.number, **rate.subset._asdict()}
        return RateTally(**place, delta=delta, **worst._asdict())

    def _findings(
        self, rate: Rate, delta: float, seen: Observations, rows: Rows, in_subset: np.ndarray
    ) -> Iterator[Finding]:
        for weights in _row_weights(rows):
            weights = weights * in_subset
            if rate.event == MISORDERED:
                measured, count = _misordered(seen, rate.number, weights)
            else:
                happens, among = _indicators(rate, seen)
                count = weights @ among
                measured = weights @ happens / max(count, _SLACK)
            yield self._finding(rate.event, min(float(measured), 1.0), int(count + _SLACK), delta)

    def _finding(self, event: str, measured: float, n: int, delta: float) -> Finding:
        return Finding(self.bound(event, measured, n, delta), measured, n) if n else _NO_ROWS


class HeldOutExamples(Theorem):
    """Given which rows are in a subset, they are independent draws from it."""

    name = "clopper-pearson"
    title = "Hold-out bounds (Clopper-Pearson)"

    def bound(self, event: str, measured: float, n: int, delta: float) -> float:
        if event == MISORDERED:
            return sampling.chernoff_kl(measured, n, delta)
        return sampling.clopper_pearson(math.ceil(measured * n * (1 - 1e-12)), n, delta)


class HeldOutGroups(Theorem):
    """A rate is the ratio of two means over groups, each row counting 1 / its group's size."""

    name = "bets"
    title = "Hold-out bounds over groups (fixed bets)"
    not_covered = frozenset({MISORDERED})
    remedy = "It has no bound for rows in groups. Leave it out, or keep one random row per group."

    def bound(self, event: str, measured: float, n: int, delta: float) -> float:
        """For planning only: the real one needs each group's values."""
        return sampling.chernoff_kl(measured, n, delta)

    def follows(self, tally: RateTally) -> bool:
        """The groups' values are not recorded. Equal ones would give the lowest bound."""
        if not tally.n:
            return tally.bound == 1
        least = sampling.fixed_bets(np.array([tally.measured]), tally.delta, copies=tally.n)
        return tally.bound >= least * (1 - 1e-8)

    def _findings(
        self, rate: Rate, delta: float, seen: Observations, rows: Rows, in_subset: np.ndarray
    ) -> Iterator[Finding]:
        happens, among = _indicators(rate, seen)
        for groups, shares, _ in rows.readings:
            weights = in_subset * shares
            exposures = np.minimum(np.bincount(groups, weights * among), 1.0)
            values = np.minimum(np.bincount(groups, weights * happens), exposures)
            if n := int(np.count_nonzero(exposures)):
                measured = min(float(values.sum() / exposures.sum()), 1.0)
                yield Finding(sampling.fixed_bets(values, delta, exposures), measured, n)
            else:
                yield _NO_ROWS


class TrainedDraw(Theorem):
    name = "single-draw"
    title = "PAC-Bayes-kl for a single draw, within each subset"
    not_covered = frozenset({MISORDERED, *events.NEED_A_BASELINE})
    remedy = (
        "It has no bound for a posterior that trained on the rows. Leave it out, or pass rows that "
        'are new to the model, with `predictor="mean"`.'
    )

    def bound(self, event: str, measured: float, n: int, delta: float) -> float:
        complexity = self._terms["log_ratio"] + self._terms["log_priors"]
        return metrics.within_subset(measured, n, max(self._rows, n), complexity, delta)


class TrainedGibbs(Theorem):
    name = "kl"
    title = "PAC-Bayes-kl within each subset"
    not_covered = frozenset({*TrainedDraw.not_covered, *events.AMONG_PREDICTIONS})
    remedy = (
        "It has no bound for new draws from a posterior that trained on the rows. "
        '`predictor="draw"` covers all but the AUC and a baseline. `predictor="mean"` covers all, '
        "on rows that are new to the model."
    )

    def bound(self, event: str, measured: float, n: int, delta: float) -> float:
        assert self._kl is not None
        shares, draws = methods.split_delta(delta), n * int(self._terms["passes"])
        rate = sampling.chernoff_kl(measured, draws, shares["monte_carlo"])
        complexity = self._kl + self._terms["log_priors"]
        return metrics.within_subset(rate, n, n, complexity, shares["pac_bayes"])


THEOREMS: dict[str, type[Theorem]] = {
    kind.name: kind for kind in (HeldOutExamples, HeldOutGroups, TrainedDraw, TrainedGibbs)
}


def _indicators(rate: Rate, seen: Observations) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the share of passes in which the event happened, and in which it could."""
    event = EVENTS[rate.event]
    among = np.atleast_2d(event.among(seen, rate.number))
    return (event.happens(seen, rate.number) & among).mean(axis=0), among.mean(axis=0)


def _row_weights(rows: Rows) -> Iterator[np.ndarray]:
    """Identical inputs as chance repeats, then as copies of which one counts."""
    yield np.ones(rows.census.rows)
    if rows.has_repeats:
        yield (rows.one_of_each & (rows.readings[0].weights > 0)).astype(np.float64)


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
