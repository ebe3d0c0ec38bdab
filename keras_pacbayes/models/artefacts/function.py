"""A user's function from a batch to outputs."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import printable
from keras_pacbayes.data import spelling
from keras_pacbayes.data.reading.arrays import to_array
from keras_pacbayes.data.reading.forms import InputForm, is_table
from keras_pacbayes.models.artefacts.base import Artefact

_ROWS_TO_SWAP = 256


class UsersFunction(Artefact):
    """It is given arrays of the rows' own dtypes, or tables where `x` is one."""

    kind = "function"
    not_checked = (
        "A function has no digest, so nothing ties this result to a file. Its weights, its "
        "handling of blanks and padding, and which columns it reads could not "
        "be inspected."
    )

    def __init__(self, function: Callable[[Any], Any], x: Any) -> None:
        super().__init__(InputForm(tuple(x.columns)) if is_table(x) else InputForm())
        self._empty_table = x.iloc[:0] if is_table(x) else None
        # Keras would adopt a layer or a model that was set as an attribute.
        self._function = lambda batch: function(batch)
        self._classes_of_owner = getattr(getattr(function, "__self__", None), "classes_", ())
        self._title = printable(getattr(function, "__qualname__", type(function).__name__))

    def run(self, x: Nest) -> Nest:
        batch = keras.tree.map_structure(np.copy, x)  # The function may write to it.
        if (table := self._empty_table) is not None:
            batch = pd.DataFrame({name: _column(batch[name], table[name].dtype) for name in table})
        outputs = self._function(batch)
        if isinstance(outputs, dict):
            return {str(name): _copied(each) for name, each in outputs.items()}
        if isinstance(outputs, list | tuple) and len(outputs) == 1 and _is_array(outputs[0]):
            (outputs,) = outputs  # As ONNX Runtime returns it.
        values = _copied(outputs)
        self.columns = tuple(map(spelling.as_text, self._column_names(outputs, values)))
        return values

    def reads(self, table: Any, column: Any) -> bool:
        """Whether its outputs change when some rows swap their values of `column`."""
        rows = table.iloc[:: max(1, len(table) // _ROWS_TO_SWAP)]
        x = {name: to_array(rows[name], "x", may_mix=True) for name in rows}
        swapped = {**x, column: np.roll(x[column], len(rows) // 2)}
        before, after = (keras.tree.flatten(self.raw_outputs(each)) for each in (x, swapped))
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


def _column(values: np.ndarray, dtype: Any) -> pd.Series:
    """Left to itself, pandas would infer a type for objects, and so change their blanks."""
    return pd.Series(values, dtype=values.dtype).astype(dtype)


def _copied(outputs: Any) -> np.ndarray:
    """The function may reuse its buffer."""
    array = np.asarray(outputs)
    if array.ndim and array.dtype.kind in "OV":
        array = to_array(outputs, "its output", may_mix=True)
    return np.array(array)


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0
