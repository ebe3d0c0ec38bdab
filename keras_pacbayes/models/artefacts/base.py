"""`Artefact`."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import keras
import numpy as np

from keras_pacbayes._backend import bases
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import first_cause
from keras_pacbayes.data.reading import class_names
from keras_pacbayes.data.reading.forms import UNKNOWN_FORM, InputForm


class Artefact(bases.Model, abc.ABC):
    """Maps NumPy rows to NumPy outputs.

    It is a Keras model without layers, so that whatever asks a model for its weights, its record
    or its preprocessor finds none.

    Attributes:
        kind: the predictor that its certificates record.
        not_checked: the checks of a Keras model that it does not allow, in words.
        columns: the names of its output's columns, if it has run and they have any.
    """

    kind: ClassVar[str]
    not_checked: ClassVar[str]

    def __init__(self, form: InputForm = UNKNOWN_FORM) -> None:
        super().__init__(name=self.kind)
        self.form = form
        self.columns: tuple[str, ...] = ()
        self._classes: Sequence[str] = ()
        self._wanted_columns: Sequence[str] = ()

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

    @property
    def has_scores(self) -> bool:
        return not self._classes

    def outputs_for(self, x: Nest) -> Nest:
        """Floats, with at least two axes."""
        outputs = self.raw_outputs(x)
        if self._classes:
            return self._one_hot(outputs[:, 0])
        if self._wanted_columns:
            outputs = outputs[:, [self.columns.index(name) for name in self._wanted_columns]]
        if any(map(class_names.is_text, keras.tree.flatten(outputs))):
            raise ValueError(
                f"The {self.kind} returns text, and the loss needs numbers. Return scores, or "
                "certify the error rate."
            )
        return keras.tree.map_structure(_as_floats, outputs)

    def raw_outputs(self, x: Nest) -> Nest:
        """As it returns them, with at least two axes."""
        rows = len(keras.tree.flatten(x)[0])
        try:
            outputs = self.run(x)
        except Exception as error:  # A user's code can fail in any way.
            shapes = keras.tree.map_structure(lambda leaf: str(leaf.shape[1:]), x)
            raise ValueError(
                f"The {self.kind} cannot run on rows of shape {shapes}: {first_cause(error)} Pass "
                "the rows in the form that it takes."
            ) from error
        shapes = [leaf.shape for leaf in keras.tree.flatten(outputs)]
        if any(shape[:1] != (rows,) for shape in shapes):
            raise ValueError(
                f"The {self.kind} must return one array with a row for each example, or a dict of "
                f"those, but {rows} examples gave the shapes {shapes}."
            )
        return keras.tree.map_structure(lambda a: a[:, None] if a.ndim == 1 else a, outputs)

    def _one_hot(self, classes: np.ndarray) -> np.ndarray:
        """An unknown class gives NaN, which counts as an error."""
        places = class_names.positions_of(classes, self._classes)
        one_hot = places[:, None] == np.arange(len(self._classes))
        return np.where(one_hot.any(axis=1, keepdims=True), one_hot, np.nan)


def _as_floats(values: np.ndarray) -> np.ndarray:
    """A threshold is compared in the outputs' own precision, as it is in use."""
    return values if values.dtype == np.float32 else values.astype(np.float64)
