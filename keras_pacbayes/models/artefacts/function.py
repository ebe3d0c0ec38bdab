"""A user's function from a batch to outputs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import printable
from keras_pacbayes.data.reading.forms import InputForm, is_table
from keras_pacbayes.models.artefacts.base import Artefact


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
        self._title = printable(getattr(function, "__qualname__", type(function).__name__))

    def run(self, x: Nest) -> Nest:
        batch = keras.tree.map_structure(np.copy, x)  # The function may write to it.
        if (table := self._empty_table) is not None:
            batch = type(table)({name: batch[name] for name in table}).astype(table.dtypes)
        outputs = self._function(batch)
        if isinstance(outputs, dict):
            return {str(name): np.array(each) for name, each in outputs.items()}
        if isinstance(outputs, list | tuple) and len(outputs) == 1 and _is_array(outputs[0]):
            (outputs,) = outputs  # As ONNX Runtime returns it.
        return np.array(np.asarray(outputs))  # A copy: it may reuse its buffer.

    def assumptions(self) -> list[str]:
        return [
            f"The deployed model computes what the function {self._title!r} did here, from each "
            "row alone."
        ]


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0
