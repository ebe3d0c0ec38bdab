"""Choosing a threshold on held-out rows, from a grid fixed in advance and paid for in delta."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_pacbayes._text import rounded_up
from keras_pacbayes.bounds.budget import Budget, divided
from keras_pacbayes.bounds.held_out import BETS, CLOPPER_PEARSON
from keras_pacbayes.bounds.theorem import Measurement
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.resolving import DecisionRule

# Fine where thresholds usually land, and reaching down to very confident networks.
_CONTINUOUS_GRID = np.concatenate(
    [
        np.geomspace(1e-12, 1e-2, 40, endpoint=False),
        np.geomspace(1e-2, 0.5, 40, endpoint=False),
        np.linspace(0.5, 1, 21),
    ]
)


class Scored(NamedTuple):
    """The fields are those of `Predictions`."""

    classes: np.ndarray
    risk: np.ndarray
    probabilities: np.ndarray
    unmasked: np.ndarray


class Choice(NamedTuple):
    threshold: float
    rejection_rate: float
    error: float | None


class Positions(NamedTuple):
    """Some of each row's positions, by the lowest threshold that accepts them.

    Attributes:
        by_threshold: sparse, and shaped (rows, thresholds + 1).
        totals: what each row's count is a share of.
    """

    by_threshold: sparse.csc_array
    totals: np.ndarray

    def accepted_share(self, index: int) -> np.ndarray:
        return self.by_threshold[:, : index + 1].sum(axis=1) / np.maximum(self.totals, 1)

    def rejected_share(self, index: int) -> np.ndarray:
        return self.by_threshold[:, index + 1 :].sum(axis=1) / np.maximum(self.totals, 1)


class Tally(NamedTuple):
    """`labelled` and `wrong` are empty without labels.

    Attributes:
        whole_rows: whether the network makes one prediction per row.
    """

    rows: Rows
    thresholds: np.ndarray
    whole_rows: bool
    unmasked: Positions
    labelled: Positions
    wrong: Positions

    def rejection_bound(self, index: int, delta: float) -> float:
        rejected = self.unmasked.rejected_share(index)
        return self._bound(rejected, np.ones(len(rejected)), delta)

    def error_bound(self, index: int, delta: float) -> float:
        wrong, accepted = self.wrong.accepted_share(index), self.labelled.accepted_share(index)
        return self._bound(wrong, accepted, delta)

    def _bound(self, values: np.ndarray, exposures: np.ndarray, delta: float) -> float:
        bounds = []
        for reading in self.rows.readings:
            is_whole = self.rows.census.groups is None and np.isin(reading.weights, (0, 1)).all()
            theorem = CLOPPER_PEARSON if self.whole_rows and is_whole else BETS
            units = reading.means(values), reading.means(exposures)
            n = round(units[1].sum())
            found = Measurement(
                units[0].sum() / max(n, 1), None, n, {}, theorem.shares(delta), units=units
            )
            bounds.append(theorem.bound(found).value)
        return max(bounds)


class _PositionCounter:
    """Builds `Positions` without ever holding a number for each row and threshold."""

    def __init__(self, rows: int, thresholds: int) -> None:
        self._shape, self._totals = (rows, thresholds + 1), np.zeros(rows)
        self._entries = [np.zeros((3, 0), np.int64)]

    def add(
        self, positions: np.ndarray, levels: np.ndarray, chosen: np.ndarray, among: np.ndarray
    ) -> None:
        self._totals[positions] = among.reshape(len(among), -1).sum(axis=1)
        cells = positions[np.nonzero(chosen)[0]] * self._shape[1] + levels[chosen]
        cells, counts = np.unique(cells, return_counts=True)
        self._entries.append(np.stack([counts, *np.divmod(cells, self._shape[1])]))

    def counts(self) -> Positions:
        counts, rows, levels = np.concatenate(self._entries, axis=1)
        return Positions(sparse.csc_array((counts, (rows, levels)), self._shape), self._totals)


def grid(score: str, draws: int, highest_risk: float) -> np.ndarray:
    """It depends on the model's form alone, and never on the rows.

    Of the thresholds that nothing can exceed it has one, which is the last.
    """
    if score == "vote":  # Halfway between the possible values, where rounding decides nothing.
        halfway = (np.arange(draws) + 0.5) / draws
        return np.append(halfway[halfway < highest_risk], halfway[-1])
    useful = _CONTINUOUS_GRID[highest_risk - 1e-9 > _CONTINUOUS_GRID]
    # The others move to just below the highest risk.
    spare = len(_CONTINUOUS_GRID) - len(useful) - 1
    moved = np.linspace(useful[-1], highest_risk, spare + 2)[1:-1]
    return np.concatenate([useful, moved, [1.0]])


def tally(
    rows: Rows, thresholds: np.ndarray, rule: DecisionRule, run: Callable[[Batch], Iterable[Scored]]
) -> Tally:
    """`run` scores a batch in consecutive pieces."""
    unmasked, labelled, wrong = (
        _PositionCounter(rows.census.rows, len(thresholds)) for _ in range(3)
    )
    whole_rows = True
    for chunk, positions in rows.chunks():
        labels, start = rows.read_labels(chunk.y), 0
        for scored in run(chunk):
            piece = slice(start, start + len(scored.risk))
            start = piece.stop
            whole_rows &= scored.risk.ndim == 1
            levels = np.searchsorted(thresholds, scored.risk)
            unmasked.add(positions[piece], levels, scored.unmasked, scored.unmasked)
            if labels is not None:
                truth = labels[0][piece]
                counted = scored.unmasked & (truth != rule.loss.ignore_label)
                errs = (scored.classes != truth) | ~scored.probabilities.any(axis=-1)
                labelled.add(positions[piece], levels, counted, counted)
                wrong.add(positions[piece], levels, counted & errs, counted)
    return Tally(rows, thresholds, whole_rows, unmasked.counts(), labelled.counts(), wrong.counts())


def for_error(counts: Tally, target: float, budget: Budget) -> Choice:
    """The highest threshold, and so the largest coverage, that certifies `target`."""
    each = budget.among(thresholds=len(counts.thresholds)).left
    shares, best = divided(each, error=9, rejection=1), 1.0
    for index in reversed(range(len(counts.thresholds))):
        error = counts.error_bound(index, shares["error"])
        if error <= target:
            rejection_rate = counts.rejection_bound(index, shares["rejection"])
            return Choice(float(counts.thresholds[index]), rejection_rate, error)
        best = min(best, error)
    raise CertificationError(
        f"No threshold certifies an error of {target:g} among accepted inputs. The lowest that "
        f"these {counts.rows.n:,} {counts.rows.unit}s certify is {rounded_up(best)}. Raise "
        "`error`, add held-out rows, or improve the model."
    )


def for_rejection_rate(counts: Tally, rate: float, budget: Budget) -> Choice:
    """The lowest threshold that is proved to withhold at most `rate`."""
    if len(counts.thresholds) == 1:
        raise CertificationError(
            "A vote of one draw is always unanimous, so no rule would withhold anything. Raise "
            '`draws`, or use `score="confidence"`.'
        )
    delta = budget.among(thresholds=len(counts.thresholds)).left
    # The risk of a prediction is below 1, so a rule with the last threshold would never abstain.
    for index in range(len(counts.thresholds) - 1):
        if counts.unmasked.rejected_share(index).mean() > 2 * rate:
            continue
        if (bound := counts.rejection_bound(index, delta)) <= rate:
            return Choice(float(counts.thresholds[index]), bound, None)
    highest = len(counts.thresholds) - 2
    if (unsure := counts.unmasked.rejected_share(highest).mean()) > rate:
        raise CertificationError(
            f"The model gives {unsure:.0%} of its predictions a risk above the highest threshold, "
            f"{counts.thresholds[highest]:g}, so no rule withholds only {rate:g} of them. Train it "
            "further, or raise `rejection_rate`."
        )
    raise CertificationError(
        f"These {counts.rows.n:,} {counts.rows.unit}s cannot prove a rejection rate of {rate:g} "
        "for any threshold. Add rows, or raise `rejection_rate`."
    )
