"""What a model takes, which settles how tables, lists and datasets are to be read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.text import some
from keras_pacbayes.data.reading.preprocessing import Preprocessing

RowShape = tuple[int | None, ...]


@dataclass(frozen=True)
class InputForm:
    """Its fields are empty where nothing is known, as in `split`.

    Attributes:
        names: those of the inputs, if they can be fed by name.
        row_shapes: each input's shape without the batch axis.
        tokenizer: gives rows that hold text as the network takes them.
        preprocessing: what a keras-hub Task does to rows before its network meets them.
        classes: the names that labels may have in place of the class numbers.
        takes_doubles: whether it computes in float64, which `predict` passes on from a dataset.
    """

    names: tuple[str, ...] = ()
    row_shapes: tuple[RowShape, ...] = ()
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] = ()
    takes_doubles: bool = False
    tokenizer: Callable[[Any], Any] | None = None

    @property
    def is_language_model(self) -> bool:
        """Whether texts need no labels, and a dataset's weights mask the padding."""
        return self.preprocessing is not None and self.preprocessing.is_language_model

    @property
    def takes_tensors(self) -> bool:
        """Whether each input must be all numbers or all text. A user's function takes anything."""
        return bool(self.row_shapes or self.preprocessing)

    def spare_columns(self, x: Any) -> dict[Any, Any]:
        """Those that `arranged` drops."""
        if not self._picks_from(x):
            return {}
        return {name: x[name] for name in x if name not in self.names}

    def _picks_from(self, x: Any) -> bool:
        is_by_name = is_table(x) or isinstance(x, dict)
        return is_by_name and bool(self.names) and set(self.names) <= set(x.keys())

    def arranged(self, x: Any) -> Any:
        """Gives a table's columns to the inputs of the same name, or text columns to a dict.

        Entries that the model does not take are dropped: a row number among them would make every
        copy of a row look new.
        """
        if self._picks_from(x):
            return {name: x[name] for name in self.names}
        if not is_table(x) or (self.preprocessing and self.preprocessing.runs_on(x)):
            return x
        if len(self.names) > 1:
            missing = [name for name in self.names if name not in x.columns]
            raise ValueError(
                f"The model has the inputs {some(missing)}, and the table has no columns of those "
                "names. Rename the columns, or pass a dict with an entry for each input."
            )
        text = [str(name) for name, column in x.items() if _holds_text(column)]
        if not 0 < len(text) < len(x.columns):
            return x
        if len(self.row_shapes) == 1:
            raise ValueError(
                f"The model takes one array, and the table has text in {some(text)} beside "
                "numbers. Encode the text as numbers, or give the model a dict of inputs that are "
                "named after the columns."
            )
        return dict(x.items())


UNKNOWN_FORM = InputForm()


def is_table(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def column_names(x: Any) -> tuple[str, ...]:
    """Of the tables in `x`, whose columns a model tells apart by position alone."""
    if is_table(x):
        return tuple(map(str, x.columns))
    parts = trees.flatten(x) if isinstance(x, dict | tuple) else x
    if not isinstance(parts, list):
        return ()
    return tuple(name for part in parts if is_table(part) for name in column_names(part))


def column_problem(found: tuple[str, ...], expected: tuple[str, ...], whose: str) -> str | None:
    """Tables that share no name at all, such as a named and an unnamed one, cannot be compared."""
    if found == expected or set(found).isdisjoint(expected):
        return None
    pairs = zip((*found, "missing"), (*expected, "missing"), strict=False)
    number, (here, there) = next((i, p) for i, p in enumerate(pairs, 1) if p[0] != p[1])
    return (
        f"Column {number} of `x` is {here!r}, but it was {there!r} in {whose}. The model reads "
        "columns by position. Give them the same names and order, as with `x[earlier.columns]`."
    )


def _holds_text(column: Any) -> bool:
    values = np.asarray(column)
    return values.dtype.kind in "OSU" and any(isinstance(value, str | bytes) for value in values)
