"""Turning in-memory data, in the forms that users hold it, into NumPy arrays."""

import contextlib
import math
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse

from keras_pacbayes._types import Nest
from keras_pacbayes.data import nests
from keras_pacbayes.data.classes import class_numbers, order_in
from keras_pacbayes.data.forms import UNKNOWN_FORM, InputForm

# A longer list of arrays is read as rows when nothing else decides.
_MOST_INPUTS = 7


class Batch(NamedTuple):
    """Some rows, as NumPy arrays. `y` is None where no labels were given."""

    x: Nest
    y: Nest

    @property
    def size(self) -> int:
        return nests.flatten(self.x)[0].shape[0]

    @property
    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(leaf.shape[1:] for leaf in nests.flatten((*self,)) if leaf is not None)

    def mapped(self, function: Callable[..., Any], *others: "Batch") -> "Batch":
        """Applies `function` to each array, together with those at the same place in `others`."""

        def on_arrays(first: Any, *rest: Any) -> Any:
            return None if first is None else function(first, *rest)

        return Batch(*nests.map_structure(on_arrays, *map(tuple, (self, *others))))

    def take(self, rows: Any) -> "Batch":
        return self.mapped(lambda array: array[rows])

    def slices(self, size: int) -> Iterator["Batch"]:
        return (self.take(slice(start, start + size)) for start in range(0, self.size, size))

    def dense(self) -> "Batch":
        return self.mapped(lambda array: array.toarray() if issparse(array) else array)

    def grouped(self, count: int) -> Nest:
        """The inputs, shaped (count, size / count, ...)."""
        return nests.map_structure(
            lambda a: a.reshape(count, len(a) // count, *a.shape[1:]), self.x
        )


class Doubles(np.ndarray):
    """Inputs that must stay float64. The type marks them through slicing and joining."""

    __array_priority__ = 1.0


def to_batch(x: Any, y: Any, form: InputForm = UNKNOWN_FORM) -> Batch:
    """`as_arrays`, with labels as numbers."""
    batch = as_arrays(x, y, form)
    return batch._replace(y=class_numbers(batch.y, form.classes))


def as_arrays(x: Any, y: Any, form: InputForm) -> Batch:
    """Converts `x` and `y`, and checks that they have the same, positive number of rows.

    Sparse matrices stay sparse, so that they can be made dense a few rows at a time.
    """
    x = form.arranged(x)
    x_as_columns, y_as_columns = read_lists(x, y, form)
    if order_in(y):  # Its values are names, even if they are numbers.
        y = np.asarray(y, object).astype(str)
    batch = Batch(
        _convert(x, "x", x_as_columns, may_mix=not form.takes_tensors),
        None if y is None else _convert(y, "y", y_as_columns, may_mix=True),
    )
    lengths = {
        name: [leaf.shape[0] for leaf in nests.flatten(part)]
        for name, part in zip("xy", batch, strict=True)
        if part is not None
    }
    distinct = {length for part in lengths.values() for length in part}
    if len(distinct) > 1:
        found = " and ".join(
            f"`{name}` has {' and '.join(map(str, part))}" for name, part in lengths.items()
        )
        raise ValueError(f"The numbers of rows differ: {found}. Pass one row of each per example.")
    if not lengths["x"] or distinct == {0}:
        raise ValueError("`x` is empty. Pass at least one example.")
    return batch


def read_lists(x: Any, y: Any, form: InputForm) -> tuple[bool, bool]:
    """Whether `x` and `y`, where they are lists, hold one array per input rather than rows.

    Where the model's inputs do not tell, it is the reading with the most rows that fits.
    """
    x_readings = _possible_lengths(x)
    if len(x_readings) > 1 and form.row_shapes:
        is_per_input = len(x) == len(form.row_shapes) and (
            len(x) > 1 or len(x[0].shape) > len(form.row_shapes[0])
        )
        x_readings = [x_readings[is_per_input]]
    readings = [
        (x_rows, (x_columns, y_columns))
        for x_columns, x_rows in x_readings
        for y_columns, y_rows in ([(False, x_rows)] if y is None else _possible_lengths(y))
        if x_rows == y_rows
    ]
    if y is None and isinstance(x, list) and not form.row_shapes:
        return len(x) <= _MOST_INPUTS and len(readings) > 1, False
    return max(readings)[1] if readings else (_few_arrays(x), _few_arrays(y))


def select_rows(data: Any, rows: np.ndarray, as_columns: bool = False) -> Any:
    """Some rows of `data`, in the kind of container that it came in."""
    if data is None:
        return None
    if isinstance(data, dict):
        return {key: select_rows(part, rows) for key, part in data.items()}
    if _is_tuple_of_arrays(data) or as_columns:
        parts = [select_rows(part, rows) for part in data]
        return parts if as_columns else tuple(parts)
    if isinstance(data, list):
        return [data[row] for row in rows]
    if issparse(data):
        return data.tocsr()[rows]
    return data.iloc[rows] if hasattr(data, "iloc") else np.asarray(data)[rows]


def joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return batches[0].mapped(lambda *parts: np.concatenate(parts), *batches[1:])


def rows_within(size_in_bytes: int, batch: Batch) -> int:
    # Counted from the inputs' shape alone, so that a cast or a label format changes nothing.
    values = sum(math.prod(leaf.shape[1:]) for leaf in nests.flatten(batch.x))
    return int(np.clip(size_in_bytes // (4 * max(values, 1)), 1, 2**17))


def to_array(data: Any, name: str, may_mix: bool = False) -> np.ndarray:
    """One input or label, with all numbers or all text.

    With `may_mix`, dates and text with blanks pass as they are.
    """
    try:
        array = np.asarray(nests.from_torch(data))
    except ValueError as error:
        raise ValueError(
            f"The rows of `{name}` differ in shape. Pad them to one shape, or pass a dataset."
        ) from error
    if array.ndim == 0:
        raise ValueError(
            f"`{name}` must be an array, a list, a pandas object, a dict or tuple of those, a "
            "tf.data.Dataset, a PyDataset or a batched DataLoader. A generator cannot be read "
            f"twice. Received: an object of type {type(data).__name__}"
        )
    # NumPy makes floats of a pandas column of integers with blanks, which rounds large ones.
    is_of_integers = hasattr(data, "iloc") and array.ndim == 1 and data.dtype.kind in ("i", "u")
    if may_mix and is_of_integers and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        return data.to_numpy(object)
    if array.dtype.kind in "biufSU" or (may_mix and array.dtype.kind in "Mm"):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    is_text = [isinstance(item, str | bytes) for item in array.flat] if array.dtype == "O" else []
    if array.dtype == "O" and (all(is_text) or (may_mix and any(is_text))):
        return array
    if array.dtype.kind in "OV":  # Mixed pandas columns, and bfloat16.
        filled = data.to_numpy(object, na_value=np.nan) if hasattr(data, "iloc") else array
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            are_whole = filled.dtype == "O" and all(isinstance(v, Integral) for v in filled.flat)
            return filled.astype(np.int64 if are_whole else np.float64)
    if may_mix and array.dtype == "O" and not any(map(np.ndim, array.flat)):
        return array
    raise ValueError(
        f"`{name}` holds values that are not all numbers or all text (dtype {array.dtype}). Encode "
        'dates as numbers and fill in missing text, as with `fillna("")`, or pass a dict with one '
        "entry per column."
    )


def check_labels(rows: Batch, first_row: int = 0) -> None:
    if blanks := rows_with_blanks(rows.y):
        raise ValueError(
            f"`y` holds NaN or infinity, first in row {first_row + blanks[0]}. Label such rows, "
            "or drop them by a rule that does not look at the model's errors."
        )


def without_blanks(rows: Batch) -> Batch:
    """For a trial before `check_values`, which can name the row."""
    return rows.mapped(lambda a: np.nan_to_num(a, posinf=0, neginf=0) if a.dtype.kind == "f" else a)


def rows_with_blanks(arrays: Nest) -> list[int]:
    """For each column and each kind of blank, the first row that has it."""
    found: set[int] = set()
    for leaf in nests.flatten(arrays):
        if leaf is None or leaf.dtype.kind != "f" or np.isfinite(leaf).all():
            continue
        flat = leaf.reshape(len(leaf), -1)
        for blank in (np.isnan(flat), np.isinf(flat)):
            found.update(blank.argmax(axis=0)[blank.any(axis=0)].tolist())
    return sorted(found)


def _is_tuple_of_arrays(data: Any) -> bool:
    return isinstance(data, tuple) and not any(np.isscalar(part) for part in data)


def _holds_arrays(data: Any) -> bool:
    return isinstance(data, list) and all(len(getattr(part, "shape", ())) for part in data)


def _few_arrays(data: Any) -> bool:
    return _holds_arrays(data) and 0 < len(data) <= _MOST_INPUTS


def _possible_lengths(data: Any) -> list[tuple[bool, int]]:
    if isinstance(data, dict) and data:
        return _possible_lengths(next(iter(data.values())))[:1]
    if _is_tuple_of_arrays(data) and data:
        return _possible_lengths(data[0])[:1]
    if issparse(data):
        return [(False, data.shape[0])]
    if not hasattr(data, "__len__") or getattr(data, "shape", None) == ():
        return []
    if _holds_arrays(data) and len({part.shape[0] for part in data}) == 1:
        return [(False, len(data)), (True, data[0].shape[0])]
    return [(False, len(data))]


def _convert(data: Any, name: str, as_columns: bool, may_mix: bool) -> Nest:
    if isinstance(data, dict):
        return {k: _convert(part, f"{name}[{k!r}]", False, may_mix) for k, part in data.items()}
    if _is_tuple_of_arrays(data) or as_columns:
        return [_convert(part, f"{name}[{i}]", False, may_mix) for i, part in enumerate(data)]
    return csr_array(data) if issparse(data) else to_array(data, name, may_mix)
