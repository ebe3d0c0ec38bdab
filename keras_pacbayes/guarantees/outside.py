"""Opening a user's `model`, and those outside Keras: any function, or stored predictions."""

import abc
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from keras_pacbayes._files import digest
from keras_pacbayes._text import first_cause, printable, some
from keras_pacbayes._types import Nest
from keras_pacbayes.certificates.evidence import FUNCTION, KINDS, PREDICTIONS, Evidence
from keras_pacbayes.certificates.verification import OTHER_KIND, Verification
from keras_pacbayes.data import nests
from keras_pacbayes.data.arrays import to_array, without_blanks
from keras_pacbayes.data.classes import as_text, class_numbers, is_text, positions_of
from keras_pacbayes.data.columns import named_as_ids
from keras_pacbayes.data.forms import UNKNOWN_FORM, InputForm, is_table
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.data.sources import Source
from keras_pacbayes.guarantees import predictor as base
from keras_pacbayes.guarantees.classes import match_outputs
from keras_pacbayes.guarantees.probing import BatchProbe
from keras_pacbayes.guarantees.reading import check_is_not_squashed_twice, reads_the_size
from keras_pacbayes.losses.classification import DecisionLoss
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.losses.resolving import resolve_loss

_ROWS_TO_SWAP = 256
# A linear output that was trained towards 0 and 1 overshoots by less.
_FAR_FROM_PROBABILITIES = 2


class Outside(base.Predictor):
    """Maps NumPy rows to NumPy outputs. A subclass with a `kind` is offered by `open_predictor`.

    Attributes:
        not_checked: the checks of a Keras model that it does not allow, in words.
        columns: the names of its output's columns, if it has run and they have any.
    """

    not_checked: ClassVar[str]
    subclasses: ClassVar[list[type["Outside"]]] = []

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            if KINDS.setdefault(cls.kind.name, cls.kind) != cls.kind:
                raise ValueError(f"A kind of model is called {cls.kind.name!r} already.")
            Outside.subclasses.append(cls)

    def __init__(self, form: InputForm = UNKNOWN_FORM) -> None:
        self._form = form
        self.columns: tuple[str, ...] = ()
        self.read_as()

    @property
    def form(self) -> InputForm:
        return self._form

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._wanted_columns or self.columns

    @classmethod
    def open(cls, model: Any, x: Any) -> "Outside | None":
        """None unless a user's `model=` is of its kind. `x` are the rows that it will get."""
        return None

    @abc.abstractmethod
    def run(self, x: Nest) -> Nest:
        """One array, or a dict of them."""

    @abc.abstractmethod
    def assumptions(self) -> list[str]: ...

    def digests(self) -> dict[str, str]:
        """Whatever identifies it, as a certificate records it."""
        return {}

    def read_as(self, classes: Sequence[str] = (), columns: Sequence[str] = ()) -> None:
        """From here on, `outputs_for` gives one of `classes` as a one-hot row, or `columns`."""
        self._classes, self._wanted_columns = tuple(classes), tuple(columns)
        self.has_scores = not classes

    def outputs_for(self, x: Nest) -> Nest:
        """Floats, with at least two axes."""
        outputs = self.raw_outputs(x)
        if self._classes:  # An unknown class gives NaN, which counts as an error.
            places = positions_of(outputs[:, 0], self._classes)
            one_hot = places[:, None] == np.arange(len(self._classes))
            return np.where(one_hot.any(axis=1, keepdims=True), one_hot, np.nan)
        if self._wanted_columns:
            outputs = outputs[:, [self.columns.index(name) for name in self._wanted_columns]]
        if any(map(is_text, nests.flatten(outputs))):
            raise ValueError(
                f"The {self.kind.name} returns text, and the loss needs numbers. Return scores, or "
                "certify the error rate."
            )
        # A threshold is compared in the outputs' own precision, as it is in use.
        return nests.map_structure(
            lambda a: a if a.dtype == "float32" else a.astype(float), outputs
        )

    def raw_outputs(self, x: Nest) -> Nest:
        """As it returns them, with at least two axes."""
        rows = len(nests.flatten(x)[0])
        try:
            outputs = self.run(x)
        except Exception as error:  # A user's code can fail in any way.
            shapes = nests.map_structure(lambda leaf: str(leaf.shape[1:]), x)
            raise ValueError(
                f"The {self.kind.name} cannot run on rows of shape {shapes}: "
                f"{first_cause(error)} Pass the rows in the form that it takes."
            ) from error
        shapes = [leaf.shape for leaf in nests.flatten(outputs)]
        if any(shape[:1] != (rows,) for shape in shapes):
            raise ValueError(
                f"The {self.kind.name} must return one array with a row for each example, or a "
                f"dict of those, but {rows} examples gave the shapes {shapes}."
            )
        return nests.map_structure(lambda a: a[:, None] if a.ndim == 1 else a, outputs)

    def trial(self, x: Nest, argument: str = "x") -> base.Outputs:
        return base.Outputs(self.outputs_for(x), {})

    def resolve(
        self, loss: Any, from_logits: bool | None, x: Nest, tried: base.Outputs
    ) -> ModelLoss:
        """Outputs are probabilities, unless the user says otherwise or only their order matters."""
        declared = from_logits if self.has_scores else False
        names = sorted(tried.values) if isinstance(tried.values, dict) else ["output_0"]
        scores, flags = nests.flatten(tried.values), [bool(declared)] * len(names)
        for part in resolve_loss(loss, names, lambda: [*flags]).parts():
            values = scores[part.position]
            if _look_like_probabilities(values):
                check_is_not_squashed_twice(part, values.shape)
            elif reads_the_size(part.loss, values.shape):
                if np.nanmin(values) >= 0 and (top := np.nanmax(values)) > _FAR_FROM_PROBABILITIES:
                    raise ValueError(
                        f"The scores reach {top:.3g} and none is negative, so they seem to be "
                        "neither probabilities nor logits. Give them as probabilities: divide "
                        "percentages by 100."
                    )
            elif declared is None:
                flags[part.position] = isinstance(part.loss, DecisionLoss)
        resolved = resolve_loss(loss, names, lambda: flags)
        resolved.cuts_any_score = from_logits is False
        return resolved

    def returns_logits(self, x: Nest) -> bool | None:
        floats = [each for each in nests.flatten(self.raw_outputs(x)) if each.dtype.kind == "f"]
        return False if all(map(_look_like_probabilities, floats)) else None

    def match_classes(
        self, source: Source, loss: Any, known: Sequence[str], ordered: Sequence[str] = ()
    ) -> tuple[str, ...]:
        names = match_outputs(self, source, loss, known or ordered) or tuple(known)
        trial = without_blanks(source.trial_rows(TRIAL_ROWS))
        _require_names(self.outputs_for(trial.x), y=trial.y, loss=loss)
        return names

    def review(
        self, rows: Rows | None, loss: ModelLoss | None, role: base.Role, has_trained_on: bool
    ) -> base.Review:
        found = base.Review() if rows is None else self.tried_on(rows)
        return found._replace(assumptions=self.assumptions(), not_checked=[self.not_checked])

    def tried_on(self, rows: Rows) -> base.Review:
        checks = [
            "The rows are one finite set, the same on every pass, with valid labels.",
            "On rows from across the data, no output depended on batch mates or earlier calls.",
        ]
        return base.Review(self._problems(rows), checks=checks)

    def meter(self, rows: Rows, loss: ModelLoss, effort: base.Effort) -> base.Meter:
        if effort.attack is not None:
            raise ValueError("An attack needs the gradients of a Keras model. Leave `attack` out.")
        return base.Meter(self, rows, loss, effort, base.noise_for(self, rows, effort.seed))

    @property
    def digest(self) -> str:
        return digest([self.kind.name, *self.digests().values()])

    def identity(self, rows: Rows) -> base.Identity:
        return base.Identity(self.digests())

    def check_identity(self, result: Evidence, found: Verification) -> base.Predictor:
        if result.predictor != (name := self.kind.name):
            found.problems.append(OTHER_KIND)
        elif digests := self.digests():
            found.note(
                digests.items() <= result.digests.items(),
                f"The SHA-256 of the {name} is as recorded.",
                f"The SHA-256 of the {name} is not the one that was certified.",
            )
        else:
            found.not_checked.append(f"Whether this is the certified {name}: it has no digest.")
        return self

    def _problems(self, rows: Rows) -> list[str]:
        if not rows.census.one_shape and rows.source.has_batch_mates:
            return [
                "The batches are padded to different lengths, and whether that changes a row's "
                "result cannot be checked outside Keras. Pad all rows to one fixed length, or pass "
                "batches of one row."
            ]
        name = self.kind.name
        probe = BatchProbe(name, lambda x: (nests.flatten(self.outputs_for(x)), []), rows.probe.x)
        if probe.randomness():
            return [
                f"The {name} gives the same rows other outputs on a second call, so it is random "
                "or keeps state. Put it into inference mode, as with `eval()` in PyTorch."
            ]
        block, _ = next(rows.blocks(base.guessed_batch_size(rows)))
        if probe.batch_dependence(is_random=False) or probe.differs_alone(block.x):
            return [
                f"What the {name} gives one example depends on the rest of its batch, or on its "
                "place there, so examples are not scored independently. Fix any scaler beforehand, "
                "and put the model into inference mode."
            ]
        return []


class UsersFunction(Outside):
    """It is given arrays of the rows' own dtypes, or tables where `x` is one."""

    kind = FUNCTION
    not_checked = (
        "A function has no digest, so nothing ties this result to a file. Its weights, its "
        "handling of blanks and padding, and which columns it reads could not be inspected."
    )

    def __init__(self, function: Callable[[Any], Any], x: Any) -> None:
        super().__init__(InputForm(tuple(x.columns)) if is_table(x) else InputForm())
        self._empty_table = x.iloc[:0] if is_table(x) else None
        self._function = function
        self._classes_of_owner = getattr(getattr(function, "__self__", None), "classes_", ())
        self._title = printable(getattr(function, "__qualname__", type(function).__name__))

    def spare_columns(self, x: Any) -> dict[Any, Any]:
        """It is given every column, so those that name a source are tried."""
        if not is_table(x):
            return {}
        return {name: x[name] for name in named_as_ids(x) if not self._reads(x, name)}

    def run(self, x: Nest) -> Nest:
        batch = nests.map_structure(np.copy, x)  # The function may write to it.
        if (table := self._empty_table) is not None:
            # Left to itself, pandas would infer a type for objects, and so change their blanks.
            cells = {name: pd.Series(batch[name], dtype=batch[name].dtype) for name in table}
            batch = pd.DataFrame({name: cells[name].astype(table[name].dtype) for name in table})
        outputs = self._function(batch)
        if isinstance(outputs, dict):
            return {str(name): _copied(each) for name, each in outputs.items()}
        is_single = isinstance(outputs, list | tuple) and len(outputs) == 1
        if is_single and len(getattr(outputs[0], "shape", ())):
            (outputs,) = outputs  # As ONNX Runtime returns it.
        values = _copied(outputs)
        self.columns = tuple(map(as_text, self._column_names(outputs, values)))
        return values

    def _reads(self, table: Any, column: Any) -> bool:
        """Whether its outputs change when some rows swap their values of `column`."""
        rows = table.iloc[:: max(1, len(table) // _ROWS_TO_SWAP)]
        x = {name: to_array(rows[name], "x", may_mix=True) for name in rows}
        swapped = {**x, column: np.roll(x[column], len(rows) // 2)}
        before, after = (nests.flatten(self.raw_outputs(each)) for each in (x, swapped))
        return any(((a != b) & (a == a)).any() for a, b in zip(before, after, strict=True))

    def _column_names(self, outputs: Any, values: np.ndarray) -> Iterable[Any]:
        if is_table(outputs):
            return () if isinstance(outputs.columns, pd.RangeIndex) else outputs.columns
        if isinstance(outputs, pd.Series):
            return [outputs.name] if isinstance(outputs.name, str) else ()
        # Those of scikit-learn's `predict_proba`.
        classes = self._classes_of_owner
        return classes if values.shape[1:] == getattr(classes, "shape", None) else ()

    def assumptions(self) -> list[str]:
        return [
            f"The deployed model computes what the function {self._title!r} did here, from each "
            "row alone."
        ]


class StoredPredictions(Outside):
    """Classes or scores, as numbers or text, in an array or a table. It takes `row_numbers`."""

    kind = PREDICTIONS
    history = base.History(is_vouched_for=True)
    not_checked = (
        "Only labels and predictions were given. Nothing about the model was checked, and neither "
        "copied rows nor rows that it trained on could be detected."
    )

    def __init__(self, predictions: Any) -> None:
        super().__init__()
        if is_table(predictions):
            self.columns = tuple(map(as_text, predictions.columns))
        self._cells = to_array(predictions, "predictions", may_mix=True)
        self._predictions = class_numbers(self._cells, ())

    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self._predictions))[:, None]

    def run(self, x: Nest) -> Nest:
        return (self._predictions if self.has_scores else self._cells)[x[:, 0]]

    def digests(self) -> dict[str, str]:
        """The same for a class that was read as a number or as its name."""
        values = self._predictions
        parts = [values] if values.dtype.kind == "f" else list(map(as_text, values.flat))
        return {"predictions": digest(parts)}

    def tried_on(self, rows: Rows) -> base.Review:
        return base.Review(checks=["The labels are valid."])

    def assumptions(self) -> list[str]:
        return ["One fixed model made each prediction from that row's input alone."]


def open_predictor(model: Any, x: Any = None, argument: str = "model") -> base.Predictor:
    """The only test of a model's kind. `x` are the rows that it will get."""
    if isinstance(model, base.Predictor):
        return model
    keras = sys.modules.get("keras")  # Nobody has a Keras model without it.
    if keras and isinstance(model, keras.Model):
        from keras_pacbayes.models.predictors import keras_predictor

        return keras_predictor(model)
    if keras and isinstance(owner := getattr(model, "__self__", None), keras.Model):
        raise ValueError(
            f"`{argument}` is a method of the Keras model {owner.name!r}. Pass the model itself, "
            "so that it can be audited."
        )
    from keras_pacbayes.guarantees import tflite  # noqa: F401  It offers itself as a kind.

    for kind in Outside.subclasses:
        if opened := kind.open(model, x):
            return opened
    if isinstance(model, str | os.PathLike):
        raise ValueError(
            f"`{argument}` must be a Keras model, or the path of a .tflite file. Open any other "
            f"file yourself, and pass the model or a function. Received: {model!r}"
        )
    if callable(model) and not isinstance(model, (type, keras.Layer) if keras else type):
        return UsersFunction(model, x)
    raise ValueError(
        f"`{argument}` must be a Keras model, the path of a .tflite file, or a function from a "
        f"batch to outputs, such as `estimator.predict`. Received: {type(model).__name__}"
    )


def _look_like_probabilities(values: np.ndarray) -> bool:
    return bool(np.all(np.abs(np.nan_to_num(values) - 0.5) <= 0.5))


def _require_names(outputs: Nest, **arguments: Any) -> None:
    """Refuses a list with an entry for each output, unless the names say which is which."""
    if not isinstance(outputs, dict) or len(outputs) < 2:
        return
    if sorted(outputs) == [f"output_{number}" for number in range(len(outputs))]:
        return  # Keras 3 numbers a list of outputs so.
    for argument, given in arguments.items():
        if isinstance(given, list | tuple):
            raise ValueError(
                f"The model's outputs come by name and in no order, so `{argument}` must be a "
                f"dict with the entries {some(sorted(outputs))}."
            )


def _copied(outputs: Any) -> np.ndarray:
    """The function may reuse its buffer."""
    array = np.asarray(outputs)
    if array.ndim and array.dtype.kind in "OV":
        array = to_array(outputs, "its output", may_mix=True)
    return np.array(array)
