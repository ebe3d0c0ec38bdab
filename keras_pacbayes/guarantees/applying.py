"""`ThresholdRule` and `PredictionSets`: a certified rule at work, on its own model alone."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from keras_pacbayes import _files as files
from keras_pacbayes._text import some
from keras_pacbayes._types import Nest
from keras_pacbayes.certificates import rules
from keras_pacbayes.certificates.evidence import FUNCTION, kind_named
from keras_pacbayes.certificates.rules import CertifiedRule
from keras_pacbayes.data import classes as spelling
from keras_pacbayes.data.arrays import without_blanks
from keras_pacbayes.data.forms import check_indexes, column_problem, is_table
from keras_pacbayes.data.sources import Given, Source, open_source
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import cutting
from keras_pacbayes.guarantees.cutting import Scoring
from keras_pacbayes.guarantees.outside import Outside, open_predictor
from keras_pacbayes.guarantees.predictor import Predictor
from keras_pacbayes.guarantees.verifying import verify

_BATCH_SIZE, _MADE_UP_ROWS, _MOST_COLUMNS = 256, 16, 256


class _Rule:
    """A model with the `guarantee` that says how to cut its scores."""

    _metrics: ClassVar[Sequence[str]]

    def __init__(
        self, guarantee: CertifiedRule, model: Any, trial: Callable[[], Any] | None = None
    ) -> None:
        # A function has no digest, so `trial` runs it on some of the rows that made the rule.
        self._guarantee, self._model, self._trial = guarantee, model, trial
        self._digest, self._tried = open_predictor(model).digest, trial() if trial else []
        self._scoring: Scoring | None = None

    def __str__(self) -> str:
        return str(self._guarantee)

    @property
    def guarantee(self) -> CertifiedRule:
        """What is proved about this rule. `verify` and `write_report` take it."""
        return self._guarantee

    def save(self, path: files.FilePath) -> None:
        """Writes the rule and its guarantee as JSON, atomically. The model is saved separately.

        Args:
            path: the file.
        """
        self._guarantee.save(path)

    @classmethod
    def load(cls, path: files.FilePath, model: Any) -> Self:
        """Reads a file written by `save`, and refuses another model.

        Args:
            path: the file.
            model: the one that it was made with. A function is known by what it returns for a few
                made-up rows. If it takes text, it cannot be checked, and you get a warning.
        """
        c = CertifiedRule.load(path)
        if c.metric not in cls._metrics:
            other = "ThresholdRule" if c.metric in rules.THRESHOLDS else "PredictionSets"
            raise ValueError(f"This file holds another kind of rule. Use `{other}.load`.")
        if problems := verify(c, model).problems:
            raise CertificationError(problems)
        if c.predictor == FUNCTION.name and len({*c.signature}) < 2:
            warnings.warn("Nothing shows whether this is the rule's own function.", stacklevel=2)
        rule = cls(c, model)
        rule._check_unchanged(open_predictor(model))
        return rule

    def _check_unchanged(self, predictor: Predictor) -> None:
        c = self._guarantee
        is_same = predictor.digest == self._digest
        if self._trial:
            is_same = np.allclose(self._trial(), self._tried, 1e-4, 0, equal_nan=True)
        elif c.predictor == FUNCTION.name and c.signature:
            now = made_up_outputs(self._model, c)
            is_same = len(now) == len(c.signature) and np.allclose(now, c.signature, 1e-4, 1e-30)
        if not is_same or ("draws" in c.terms and not predictor.history.is_stochastic):
            raise CertificationError(
                "The model is not the one that this rule was made for, or it has changed since. "
                "Use that one, or make a new rule on fresh rows."
            )

    def _scores(self, x: Any, slices: Any) -> np.ndarray:
        check_indexes({"x": x, "slices": slices})
        c, x = self._guarantee, Given.of(x).x
        predictor = open_predictor(self._model, x)
        self._check_unchanged(predictor)
        form = replace(predictor.form, classes=(*c.class_names,))
        source = open_source(x, None, form, needs_labels=False)
        if isinstance(predictor, Outside):  # Nothing may be inferred from the rows to predict.
            predictor.read_as(columns=c.output_columns)
        predictor.trial(without_blanks(source.trial_rows(2)).x)
        if self._scoring is None or c.predictor == FUNCTION.name:  # A network is compiled once.
            self._scoring = cutting.scoring_of(
                c, predictor, predictor.of_kind(kind_named(c.predictor))
            )
        parts, rows = list[np.ndarray](), 0
        for chunk in source.prepared().chunks():
            if problem := column_problem(
                ordered_columns(predictor, x, source), (*c.input_columns,), "the rule's rows"
            ):
                raise CertificationError(problem)
            predictor.check_values(chunk := chunk._replace(y=None), rows)
            parts += map(self._scoring, chunk.slices(_BATCH_SIZE))
            rows += chunk.size
        return np.concatenate(parts)

    def _thresholds(self, slices: Any, rows: int, endless: float) -> np.ndarray:
        """For each row, its own or one for each class. `endless` leaves nothing out."""
        c, by_value = self._guarantee, dict[str, list[float]]()
        for cut in c.cuts:
            by_value.setdefault(cut.value, []).append(
                endless if cut.threshold is None else cut.threshold
            )
        table = np.array([*by_value.values()])
        if not c.column:
            if slices is not None:
                raise ValueError("This rule is the same for all rows. Leave `slices` out.")
            return table[np.zeros(rows, int)]
        has_column = (isinstance(slices, Mapping) or is_table(slices)) and c.column in slices
        values = np.asarray(slices[c.column], object).ravel() if has_column else np.empty(0)
        if len(values) != rows:
            raise ValueError(
                f"This rule depends on {c.column!r}. Pass `slices={{{c.column!r}: values}}`, with "
                "one value for each row."
            )
        if ((places := spelling.positions_of(values, [*by_value])) < 0).any():
            raise ValueError(
                f"The rule does not cover rows where {c.column} is {values[places < 0][0]!r}. It "
                f"covers {some([*by_value])}. Leave the others out, or make a rule that has them."
            )
        return table[places]


class ThresholdRule(_Rule):
    """The result of `choose_threshold`. Printing it gives its guarantee."""

    _metrics = rules.THRESHOLDS

    @property
    def threshold(self) -> Any:
        """The score above which a row is flagged. With a slice, a dict by its values, as text."""
        found = {cut.value: cut.threshold for cut in self._guarantee.cuts}
        return found if self._guarantee.column else found[""]

    def predict(self, x: Any, slices: Any = None) -> np.ndarray:
        """For each row, whether it is flagged as being of the class.

        Args:
            x: inputs or a dataset.
            slices: their values of the slice, if the rule has one.
        """
        scores = self._scores(x, slices)[:, self._guarantee.label]
        return scores > self._thresholds(slices, len(scores), -np.inf)[:, 0]


class PredictionSets(_Rule):
    """The result of `prediction_sets`. Printing it gives its guarantee."""

    _metrics = (rules.SETS, rules.INTERVALS)

    @property
    def class_names(self) -> list[str]:
        """Those of the columns that `predict` returns for sets."""
        c = self._guarantee
        return c.class_names or [*spelling.counted(int(c.terms.get("classes", 0)))]

    def predict(self, x: Any, slices: Any = None) -> np.ndarray:
        """Booleans shaped (rows, classes), or each row's lower and upper limit.

        Args:
            x: inputs or a dataset.
            slices: their values of the slice, if the sets have one.
        """
        scores = self._scores(x, slices)
        if self._guarantee.metric == rules.SETS:
            thresholds = self._thresholds(slices, len(scores), -np.inf)
            return (scores > thresholds) | np.isneginf(thresholds)
        widths = self._thresholds(slices, len(scores), np.inf)
        limits = scores[:, :1] + scores[:, 1:] * widths * [-1, 1]
        return np.where(np.isinf(widths), [-np.inf, np.inf], limits)


def ordered_columns(predictor: Predictor, x: Any, source: Source) -> tuple[str, ...]:
    """Those whose order matters. A function may read any table by position."""
    return (*map(str, x.columns),) if predictor.kind is FUNCTION and is_table(x) else source.columns


def numbers_in(x: Nest) -> tuple[list[int], list[list[float]]]:
    """The shape of a row and its rough quartiles, if it holds only numbers."""
    leaves = [*x.values()] if isinstance(x, dict) else [x]
    if not all(isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" for leaf in leaves):
        return [], []
    values = np.nan_to_num(np.column_stack(leaves) if isinstance(x, dict) else x).astype(float)
    columns = values.reshape(-1, values[0].size if values[0].size <= _MOST_COLUMNS else 1)
    quartiles = np.quantile(columns, [0.25, 0.75], axis=0)
    return [*values.shape[1:]], [[float(f"{value:.3g}") for value in row] for row in quartiles]


def made_up_outputs(function: Any, c: CertifiedRule) -> list[float]:
    """They tell a stored rule's function from another. Empty if it takes no such rows."""
    if not c.input_range:
        return []
    low, high = np.array(c.input_range)
    turns = np.arange(_MADE_UP_ROWS * math.prod(c.input_shape)).reshape(_MADE_UP_ROWS, -1)
    x = (low + (high - low) * (0.5 + np.sin(turns**2))).reshape(-1, *c.input_shape)
    try:
        rows = pd.DataFrame(x, columns=c.input_columns) if c.input_columns else x.astype("float32")
        return np.nan_to_num(np.asarray(function(rows), np.float32)).ravel()[:256].tolist()
    except Exception:  # A user's code can fail in any way.
        return []
