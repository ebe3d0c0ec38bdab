"""`LabelPlan`, which turns the labels of the rows that it chose into a certificate."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_pacbayes import _files as files
from keras_pacbayes._files import Finite
from keras_pacbayes._text import some
from keras_pacbayes.bounds import gaffke
from keras_pacbayes.bounds.held_out import IN_ROUNDS, PLANNED
from keras_pacbayes.bounds.theorem import Measurement, proved
from keras_pacbayes.certificates import evidence
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.requirements import with_requirements
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.data import classes as spelling

KIND, FORMAT_VERSION = "plan", 1

AFTER = "bound_after_"
"""With a number of labels, the term that holds the bound at that point, for the report's plot."""

_SKIPPED = -2
_STOPS = 12


def index_digests(index: Iterable[Any]) -> list[str]:
    return [files.digest([str(each)])[:8] for each in index]


@dataclass(frozen=True)
class Design:
    """The rows to label, in order, with all that turns a label into a score.

    Attributes:
        predicted: the model's classes, and -1 for none.
        baseline: the same for a baseline. Empty without one.
        if_right: without a baseline, each row's score if the model is right, divided by the cap.
        if_wrong: the same if it is wrong.
        target: the requirement, if labels may come in rounds.
        index: `index_digests` of the rows, to know a pandas column of labels by.
    """

    rows: list[table.Natural]
    predicted: list[int]
    baseline: list[int]
    if_right: list[Finite]
    if_wrong: list[Finite]
    target: list[str]
    index: list[str]

    @property
    def digest(self) -> str:
        content = vars(self) | {k: [*map(float, vars(self)[k])] for k in ("if_right", "if_wrong")}
        return files.digest([json.dumps(content)])

    def scores(self, labels: np.ndarray) -> np.ndarray:
        """Of the first rows. With no label the model counts as wrong, and a baseline as right."""
        first = slice(len(labels))
        is_wrong = np.array(self.predicted[first]) != labels
        if not self.baseline:
            return np.where(is_wrong, self.if_wrong[first], self.if_right[first])
        old = np.array(self.baseline[first])
        return (1.0 + is_wrong - ((old != labels) & (old >= 0) & (labels >= 0))) / 2


class LabelPlan:
    """The result of `plan_labels`. It needs the model no more."""

    def __init__(self, design: Design, blank: Certificate | CertifiedMetrics) -> None:
        # All that the audit found is in a result that has no labels yet.
        self._design, self._blank = design, blank

    def __repr__(self) -> str:
        return f"LabelPlan({len(self.rows):,} of {self._blank.rows:,} rows)"

    @property
    def rows(self) -> np.ndarray:
        """The positions in the pool to label, from 0. Label them in this order."""
        return np.array(self._design.rows, np.int64)

    @property
    def class_names(self) -> list[str]:
        """What a label may be."""
        return self._blank.class_names or [*spelling.counted(int(self._blank.terms["classes"]))]

    def certify(self, labels: Any) -> Certificate | CertifiedMetrics:
        """Bounds the error rate, or with a baseline its increase. Either result has a `bound`.

        Args:
            labels: one for each of `rows`, in that order. With a `target`, those so far. None, NaN
                or "" is a skipped label, which counts as an error.
        """
        found = self._read(labels)
        scores = self._design.scores(found)
        stops = np.unique(np.linspace(0, len(scores), _STOPS + 1).astype(int))[1:]
        terms = {f"{AFTER}{stop}": self._result(scores[:stop]).bound for stop in stops}
        cautions = []
        if skipped := int(np.sum(found == _SKIPPED)):
            cautions = [
                f"{skipped:,} of the {len(found):,} labels were skipped, and count as errors."
            ]
        result = self._result(scores)
        result = replace(
            result,
            terms=result.terms | terms,
            cautions=[*result.cautions, *cautions],
            date=evidence.today(),
            checksum="",
        )
        return with_requirements(result, self._design.target)

    def verdict(self, labels: Any) -> str:
        """For a plan with a `target`: "pass", "go on", or "fail" once all labels are spent.

        Args:
            labels: as for `certify`.
        """
        if not self._design.target:
            raise ValueError("A verdict needs a plan with a `target`. Use `certify`.")
        result = self.certify(labels)
        if all(result.requirements.values()):
            return "pass"
        return "go on" if result.terms["labels"] < len(self.rows) else "fail"

    def save(self, path: files.FilePath) -> None:
        """Writes JSON, atomically. Do so before you look at any label.

        Args:
            path: the file.
        """
        content = {"design": vars(self._design), "result": evidence.content_of(self._blank, "date")}
        files.write_json(path, KIND, FORMAT_VERSION, content)

    @classmethod
    def load(cls, path: files.FilePath) -> "LabelPlan":
        """Reads a file written by `save`, and refuses one that was edited.

        Args:
            path: the file.
        """
        content, _ = files.read_json(path, KIND, FORMAT_VERSION)
        design, stored = (
            files.checked_record(Design, content.get("design"), path),
            content.get("result"),
        )
        kind = CertifiedMetrics if isinstance(stored, dict) and "answers" in stored else Certificate
        blank: Any = evidence.loaded(kind, stored, path)
        if (
            blank.checksum != evidence.checksum_of(blank)
            or blank.digests.get("plan") != design.digest
        ):
            raise ValueError(f"The plan in {str(path)!r} was edited. Use the file as it was saved.")
        return cls(design, blank)

    def _read(self, labels: Any) -> np.ndarray:
        """As class numbers. Blanks after the last label are rows that are still to come."""
        cells, count = np.array(labels, object), len(self.rows)
        cells = cells[:, 0] if cells.shape[1:] == (1,) else cells
        if (
            cells.ndim != 1
            or len(cells) > count
            or not (self._design.target or len(cells) == count)
        ):
            raise ValueError(
                f"`labels` must hold one class for each of the plan's {count:,} rows, in the order "
                "of `plan.rows`, with None for any that was skipped. They may come in rounds only "
                f"if the plan has a `target`. Received: shape {cells.shape}"
            )
        index = [*labels.index] if hasattr(labels, "iloc") else []
        if (
            index != [*range(len(index))]
            and index_digests(index) != self._design.index[: len(index)]
        ):
            raise ValueError(
                "The pandas index of `labels` is not that of the plan's rows, in their order. Take "
                "them as `y.iloc[plan.rows]`, or if you are sure of the order, pass an array."
            )
        names = self.class_names
        numbers = spelling.positions_of(cells, spelling.spelt_as(cells, names, "`labels`"))
        is_blank = (numbers < 0) & np.array([*map(spelling.is_missing, cells)], bool)
        if (unknown := np.flatnonzero((numbers < 0) & ~is_blank)).size:
            raise ValueError(
                f"The label in row {unknown[0]:,} is {cells[unknown[0]]!r}, and the classes are "
                f"{some(names)}. Spell it as one of those."
            )
        if count and is_blank.all():
            raise ValueError("No row has a label yet. Label the plan's rows first.")
        last = np.flatnonzero(~is_blank).max(initial=-1) + 1 if self._design.target else count
        return np.where(is_blank, _SKIPPED, numbers)[:last]

    def _result(self, scores: np.ndarray) -> Certificate | CertifiedMetrics:
        c = self._blank
        terms = {**c.terms, "labels": len(scores)}
        if isinstance(c, CertifiedMetrics):
            *of_the_pool, paired = c.tallies
            measured, changed = (
                float(np.mean(a)) if len(a) else 1.0 for a in (scores, scores != 0.5)
            )
            bound = table.RateBound.of(c)(
                paired.event, measured, len(scores), paired.delta, changed
            )
            paired = replace(paired, n=len(scores), measured=measured, changed=changed, bound=bound)
            tallies = [*of_the_pool, paired]
            return replace(
                c, terms=terms, tallies=tallies, answers=[table.answer(c.answers[0], tallies)]
            )
        risk = float(np.clip(terms["cap"] * scores.mean(), 0, 1))
        counts = gaffke.histogram_of(scores, gaffke.MOST_VALUES)  # They spread far below 0.
        found = Measurement(risk, None, c.n, terms, c.delta_spent, histogram=counts)
        bound = proved(IN_ROUNDS if self._design.target else PLANNED, found).value
        return replace(c, terms=terms, bound=bound, empirical_risk=risk, loss_counts=counts)


def amended(plan: LabelPlan, change: Callable[[Any], Any]) -> LabelPlan:
    """With a `change` to what each of its results will say."""
    return LabelPlan(plan._design, change(plan._blank))
