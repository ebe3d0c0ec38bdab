"""Rows are matched by position, which pandas objects may contradict."""

from collections.abc import Iterator
from typing import Any

import numpy as np

# A longer list holds rows.
_MOST_INPUTS = 64


def check_indexes(arguments: dict[str, Any]) -> None:
    """Refuses pandas objects, among `arguments` or their entries, that label their rows unalike.

    An index of 0, 1, 2 and so on is what `reset_index` or an array leaves. It disagrees only with
    the same numbers in another order.
    """
    found = [each for name, data in arguments.items() for each in _indexes(name, data)]
    if len(found) < 2:
        return
    first_name, first = next((each for each in found if not _is_reset(each[1])), found[0])
    for name, index in found:
        if _disagree(first, index):
            raise ValueError(
                f"The pandas indexes of `{first_name}` and `{name}` differ, and rows are matched "
                "by position. If the indexes say which rows belong together, put them in one "
                "order, as `y.loc[x.index]` does. If the positions do, reset both indexes."
            )


def _indexes(name: str, data: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(data, "iloc"):
        yield name, data.index
    elif isinstance(data, dict):
        for key, part in data.items():
            yield from _indexes(f"{name}[{key!r}]", part)
    elif isinstance(data, list | tuple) and len(data) <= _MOST_INPUTS:
        for number, part in enumerate(data):
            yield from _indexes(f"{name}[{number}]", part)


def _disagree(first: Any, second: Any) -> bool:
    if len(first) != len(second) or first.equals(second):  # Lengths are checked with the rows.
        return False
    return not _is_reset(second) or {*first} == {*second}


def _is_reset(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
