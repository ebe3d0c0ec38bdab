"""Spare columns: those that name slices, and those that say which rows come from one source."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_pacbayes.data import classes
from keras_pacbayes.data.forms import check_indexes, is_table
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError

_MOST_VALUES = 100

Slices = dict[str, np.ndarray]
"""For each name, every row's value as text."""


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})s?"


_PERSON = (
    "patient subject subj participant person individual user customer client student employee "
    "speaker author writer donor"
)
# By themselves these may also name a few kinds, as "device" does for ios and android.
_THING = (
    "member account animal household family group cluster session visit encounter admission case "
    "study exam scan series slide lesion specimen recording video document conversation device "
    "machine vehicle"
)
_SOURCE = _any_of(f"{_PERSON} {_THING}")
_NUMBERED = _any_of("id identifier uid uuid guid")
_NAMED = _any_of("name no nr num number code key ref hash idx index email")
_SOURCE_ID = re.compile(
    rf"(.* )?{_SOURCE} ?({_NUMBERED}|{_NAMED})|id {_SOURCE}|[ps]id|mrn|hospital (no|number)"
)
_OTHER_ID = re.compile(
    rf"(.* )?{_NUMBERED}( \d+| x| y)?|id .*"
    r"|name|e ?mail|file ?(name|path)?|path|index|level 0|index level 0|unnamed 0"
)
# These sort rows into kinds or measure them, however their values look.
_ORDINARY_NAME = re.compile(
    r"\b"
    + _any_of(
        "age sex gender site hospital clinic centre center region country state city zip zipcode "
        "postal postcode date time timestamp year month week day hour class label category type "
        "diagnosis fold split batch model run version count score price amount "
        "n num is has ms sec duration latency length size"
    )
    + r"\b"
)
_CODE = r"[\w#.:/-]*\d[\w#.:/-]*"
_MEASUREMENT = r"[-+]?\d*[.,]\d+(e[-+]?\d+)?|\d{1,4}[-/.:]\w{1,3}([-/.:t].*)?|[\d.]+[a-z]{1,3}"
_MANY_VALUES, _MORE_THAN_KINDS = 20, 10
_REMEDY = (
    "Pass it as `groups=`. If such rows are independent, leave the column out, or drop the index."
)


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
    found = {name: _slice_values(name, slices[name], rows) for name in slices}
    if found:
        rows.census.require_one_order("`slices` are matched to rows by position")
    return found


def refuse_repeating_ids(
    spare: Mapping[Any, Any], groups: Any = None, remedy: str = _REMEDY
) -> None:
    """Rows that share a source are not independent, and a bound that counts each is too low.

    `spare` holds the columns that nothing uses, by name. Repeats within one of `groups` are
    already paid for. `remedy` may hold `{name}`.
    """
    for name, column in spare.items():
        rows = pd.DataFrame({"value": _spelt(column)})
        if groups is not None and np.size(groups) == len(rows):
            rows = rows.assign(group=np.ravel(groups)).drop_duplicates()
        values = _present(rows["value"])
        repeats = 1 < values.nunique() < len(values)
        if repeats and (_has_an_ids_name(name, values) or _are_ids(name, values)):
            raise CertificationError(
                f"The unused column {name!r} looks like an id, and it repeats: {len(values):,} "
                f"rows have {values.nunique():,} values. Rows from one source are not "
                f"independent, so the bound would be too low. {remedy.format(name=name)}"
            )


def refuse_shared_sources(
    spare: Mapping[Any, Any], of_training: Mapping[Any, Any], remedy: str = _REMEDY
) -> None:
    """A patient may be new among these rows and yet known to the model.

    Plain row numbers start again in each file, so only the names of sources count.
    """
    for name in (name for name in spare if name in of_training):
        ours, theirs = (_present(_spelt(side[name])) for side in (spare, of_training))
        if _names_a_source(name, ours) and (shared := ours.isin(theirs).sum()):
            raise CertificationError(
                f"The unused column {name!r} looks like an id, and {shared:,} rows share theirs "
                "with the training rows. The bound would be too low for a new source. Split so "
                f"that each is on one side. {remedy.format(name=name)}"
            )


def named_as_ids(columns: Mapping[Any, Any]) -> dict[Any, Any]:
    """For columns that may have another use, so that their values alone prove nothing."""
    return {name: columns[name] for name in columns if _names_a_source(name, columns[name])}


def is_an_id(name: str, column: Any) -> bool:
    """Whether or not it repeats."""
    values = _spelt(column)
    is_a_serial = values.is_unique and values.str.fullmatch("[0-9]+").all()
    return bool(is_a_serial) or _has_an_ids_name(name, values)


def _slice_values(name: str, column: Any, rows: Rows) -> np.ndarray:
    values = np.asarray(column, None if isinstance(column, np.ndarray) else object)
    if values.shape not in ((rows.census.rows,), (rows.census.rows, 1)):
        raise ValueError(
            f"The slice {name!r} has the shape {values.shape}. Pass one value for each of the "
            f"{rows.census.rows:,} rows."
        )
    texts = classes.unified(values.ravel())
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


def _spelt(column: Any) -> pd.Series:
    """As text in one spelling. Empty unless each row has one value."""
    is_flat = np.ndim(column) and np.size(column) == len(column)
    codes, distinct = pd.factorize(np.ravel(column) if is_flat else np.empty(0))
    texts = ["" if classes.is_missing(each) else classes.canonical(each) for each in distinct]
    return pd.Series(np.array([*texts, ""], object)[codes], dtype=object)


def _present(values: pd.Series) -> pd.Series:
    return values[~values.isin(["", "unknown"])]


def _words(name: Any) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", str(name))).lower()


def _names_a_source(name: Any, column: Any) -> bool:
    words = _words(name)
    last = words.rpartition(" ")[2]
    if _SOURCE_ID.fullmatch(words):
        return bool(re.search(f"{_NUMBERED}$|^hospital", words)) or not _ORDINARY_NAME.search(words)
    if last in _PERSON.split():
        return _spelt(column).nunique() > 2
    is_a_thing = last in _THING.split() and not _ORDINARY_NAME.search(words)
    return is_a_thing and _spelt(column).nunique() >= _MORE_THAN_KINDS


def _has_an_ids_name(name: Any, values: pd.Series) -> bool:
    is_ordinary = _ORDINARY_NAME.search(words := _words(name))
    return _names_a_source(name, values) or bool(_OTHER_ID.fullmatch(words) and not is_ordinary)


def _are_ids(name: Any, values: pd.Series) -> bool:
    """Many codes, or many whole numbers that repeat as no measurement would."""
    counts = values.value_counts()
    distinct = counts.index.to_series()
    if _ORDINARY_NAME.search(_words(name)) or not _MANY_VALUES <= len(counts) <= 0.8 * len(values):
        return False
    if not distinct.str.fullmatch("[0-9]+").all():
        is_code = distinct.str.fullmatch(_CODE) & ~distinct.str.fullmatch(_MEASUREMENT)
        return bool((is_code & ~distinct.str.fullmatch(r"-?\d+")).mean() > 0.9)
    numbers = values.astype(float)
    steps = np.diff(np.unique(numbers))
    is_even = counts.value_counts().iloc[0] >= 0.9 * len(counts) and counts.median() > 1
    is_sorted = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    is_in_blocks = (values != values.shift()).sum() == len(counts) and not is_sorted
    is_a_serial = numbers.min() in (0, 1) and len(counts) > 150 and np.all(steps == 1)
    # Long numbers do not meet by chance, unless they were rounded.
    is_long = numbers.min() >= 10**4 and distinct.str[-1].nunique() > 4 and counts.median() > 1
    return bool(is_even or is_in_blocks or is_a_serial or (is_long and np.median(steps) > 20))
