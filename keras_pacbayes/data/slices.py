"""Reading a user's `slices`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_pacbayes.data import spelling
from keras_pacbayes.data.reading.forms import is_table
from keras_pacbayes.data.reading.indexes import check_indexes
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError

_MOST_VALUES = 100

Slices = dict[str, np.ndarray]
"""For each name, every row's value as text."""


def read_slices(slices: Any, rows: Rows) -> Slices:
    if slices is None:
        return {}
    is_named = isinstance(slices, Mapping) or is_table(slices)
    if not is_named or not all(isinstance(name, str) and name for name in slices):
        raise ValueError(
            "`slices` must be a table, or a dict from names to one value for each row, such as "
            f'`{{"site": site}}`. Received: an object of type {type(slices).__name__}'
        )
    check_indexes({**rows.given._asdict(), "slices": {name: slices[name] for name in slices}})
    found = {name: _values(name, slices[name], rows) for name in slices}
    if found:
        rows.census.require_one_order("`slices` are matched to rows by position")
    return found


def _values(name: str, column: Any, rows: Rows) -> np.ndarray:
    values = np.asarray(column, None if isinstance(column, np.ndarray) else object)
    if values.shape not in ((rows.census.rows,), (rows.census.rows, 1)):
        raise ValueError(
            f"The slice {name!r} has the shape {values.shape}. Pass one value for each of the "
            f"{rows.census.rows:,} rows."
        )
    texts = spelling.unified(values.ravel())
    distinct, numbers = np.unique(texts, return_inverse=True)
    if len(distinct) > _MOST_VALUES:
        raise ValueError(
            f"The slice {name!r} has {len(distinct):,} values, and each would get its own bounds. "
            f"Put them into at most {_MOST_VALUES} ranges, chosen without looking at the results."
        )
    for groups, weights, count in rows.readings if rows.unit == "group" else ():
        if len(np.unique((groups * _MOST_VALUES + numbers)[weights > 0])) > count:
            raise CertificationError(
                f"The slice {name!r} varies within a group, or between groups that share an input. "
                "With `groups`, slice by what is true of a whole group. If groups share inputs by "
                'chance, pass `duplicates="natural"`.'
            )
    return texts
