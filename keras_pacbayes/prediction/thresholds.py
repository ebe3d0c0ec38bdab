"""Choosing a threshold on held-out rows, from a grid fixed in advance and paid for in delta."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_pacbayes._text import rounded_up
from keras_pacbayes.bounds import sampling
from keras_pacbayes.certification.rows import Rows
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.decisions import DecisionRule, share_per_row
from keras_pacbayes.prediction.ensemble import Scored

_REJECTION_SHARE = 0.1

# Fine where thresholds usually land, and reaching down to very confident networks.
_CONTINUOUS_GRID = np.concatenate(
    [
        np.geomspace(1e-12, 1e-2, 40, endpoint=False),
        np.geomspace(1e-2, 0.5, 40, endpoint=False),
        np.linspace(0.5, 1, 21),
    ]
)


class Choice(NamedTuple):
    threshold: float
    rejection_rate: float
    error: float | None


class Tally(NamedTuple):
    """Shares of each row's positions, shaped (rows, thresholds). The last two need labels.

    Attributes:
        whole_rows: whether the network makes one prediction per row.
    """

    rows: Rows
    thresholds: np.ndarray
    whole_rows: bool
    rejected: np.ndarray
    accepted: np.ndarray
    wrong: np.ndarray

    def rejection_bound(self, index: int, delta: float) -> float:
        return self._bound(self.rejected[:, index], np.ones(len(self.rejected)), delta)

    def error_bound(self, index: int, delta: float) -> float:
        return self._bound(self.wrong[:, index], self.accepted[:, index], delta)

    def _bound(self, values: np.ndarray, exposures: np.ndarray, delta: float) -> float:
        bounds = []
        for units in self.rows.readings:
            sizes = np.bincount(units)
            top, bottom = (np.bincount(units, a) / sizes for a in (values, exposures))
            binary = self.whole_rows and self.rows.census.groups is None and sizes.max() == 1
            bounds.append(sampling.ratio_bound(top, bottom, delta / len(self.thresholds), binary))
        return max(bounds)


def grid(score: str, draws: int) -> np.ndarray:
    if score == "vote":  # Halfway between the possible values, where rounding decides nothing.
        return (np.arange(draws) + 0.5) / draws
    return _CONTINUOUS_GRID


def tally(
    rows: Rows, thresholds: np.ndarray, rule: DecisionRule, run: Callable[[Batch], Scored]
) -> Tally:
    rejected, accepted, wrong = np.zeros((3, rows.census.rows, len(thresholds)))
    whole_rows = True
    for chunk, positions in rows.chunks():
        scored, labels = run(chunk), rows.read_labels(chunk)
        whole_rows &= scored.risk.ndim == 1
        counted, errs = scored.unmasked, None
        if labels is not None:
            counted = counted & (labels[0] != rule.loss.ignore_label)
            errs = (scored.classes != labels[0]) | ~scored.probabilities.any(axis=-1)
        for index, threshold in enumerate(thresholds):
            keeps = scored.risk <= threshold
            rejected[positions, index] = share_per_row(~keeps, scored.unmasked)
            if errs is not None:
                accepted[positions, index] = share_per_row(keeps, counted)
                wrong[positions, index] = share_per_row(keeps & errs, counted)
    return Tally(rows, thresholds, whole_rows, rejected, accepted, wrong)


def for_error(counts: Tally, target: float, delta: float) -> Choice:
    """The highest threshold, and so the largest coverage, that certifies `target`."""
    spare, best = _REJECTION_SHARE * delta, 1.0
    for index in reversed(range(len(counts.thresholds))):
        error = counts.error_bound(index, delta - spare)
        if error <= target:
            rejection_rate = counts.rejection_bound(index, spare)
            return Choice(float(counts.thresholds[index]), rejection_rate, error)
        best = min(best, error)
    raise CertificationError(
        f"No threshold certifies an error of {target:g} among accepted inputs. The lowest that "
        f"these {counts.rows.n:,} {counts.rows.unit}s certify is {rounded_up(best)}. Raise "
        "`error`, add held-out rows, or improve the model."
    )


def for_rejection_rate(counts: Tally, rate: float, delta: float) -> Choice:
    """The lowest threshold that is proved to withhold at most `rate`."""
    # The risk of a prediction is below 1, so a rule with the last threshold would never abstain.
    for index in range(len(counts.thresholds) - 1):
        if counts.rejected[:, index].mean() > 2 * rate:
            continue
        if (bound := counts.rejection_bound(index, delta)) <= rate:
            return Choice(float(counts.thresholds[index]), bound, None)
    raise CertificationError(
        f"These {counts.rows.n:,} {counts.rows.unit}s cannot prove a rejection rate of {rate:g} "
        "for any threshold. Add rows, or raise `rejection_rate`."
    )
