"""Spare columns that say which rows come from one source."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_pacbayes.errors import CertificationError


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})s?"


_SOURCE = _any_of(
    "patient subject subj participant person individual user customer client member account "
    "student employee speaker author writer donor animal household family group cluster session "
    "visit encounter admission case study exam scan series slide lesion specimen recording video "
    "document conversation device machine vehicle"
)
_NUMBERED = _any_of("id identifier uid uuid guid")
_NAMED = _any_of("name no nr num number code key ref hash idx index email")
_ID_NAME = re.compile(
    rf"(.* )?{_SOURCE} ?({_NUMBERED}|{_NAMED})?|(.* )?{_NUMBERED}( \d+| x| y)?|id .*"
    r"|[ps]id|mrn|name|e ?mail|file ?(name|path)?|path|index|level 0|index level 0|unnamed 0"
)
# These sort rows into kinds or measure them, however their values look.
_ORDINARY_NAME = re.compile(
    r"\b"
    + _any_of(
        "age sex gender site hospital clinic centre center region country state city zip zipcode "
        "postal postcode date time timestamp year month week day hour class label category type "
        "diagnosis fold split batch model run version count score price amount"
    )
    + r"\b"
)
_CODE = r"[\w#.:/-]*\d[\w#.:/-]*"
_MEASUREMENT = r"[-+]?\d*[.,]\d+(e[-+]?\d+)?|\d{1,4}[-/.:]\w{1,3}([-/.:t].*)?|[\d.]+[a-z]{1,3}"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?")
_MANY_VALUES = 20


def refuse_repeating_ids(
    spare: Mapping[Any, Any],
    groups: Any = None,
    remedy: str = "Pass it as `groups=`. If such rows are independent, leave the column out.",
) -> None:
    """Rows that share a source are not independent, and a bound that counts each is too low.

    `spare` holds the columns that nothing uses, by name. Repeats within one of `groups` are
    already paid for. `remedy` may hold `{name}`.
    """
    for name, column in spare.items():
        if np.ndim(column) == 0 or np.size(column) != len(column):
            continue
        values = _repeated_values(np.ravel(column), groups)
        if values is not None and _looks_like_an_id(str(name), values):
            raise CertificationError(
                f"The unused column {name!r} looks like an id, and it repeats: {len(values):,} "
                f"rows have {values.nunique():,} values. Rows from one source are not "
                f"independent, so the bound would be too low. {remedy.format(name=name)}"
            )


def _repeated_values(column: np.ndarray, groups: Any) -> pd.Series | None:
    """As text in one spelling, once for each group. None if all differ, or all are the same."""
    codes, distinct = pd.factorize(column)
    texts = pd.Series(
        [each.decode() if isinstance(each, bytes) else str(each) for each in distinct]
    )
    spelt = texts.astype(str).str.strip().str.casefold()
    spelt = spelt.str.replace(r"^0*(\d+)(?:\.0*)?$", r"\1", regex=True)
    rows = pd.DataFrame({"value": np.append(spelt.to_numpy(object), "")[codes]})
    if groups is not None and np.size(groups) == len(rows):
        rows = rows.assign(group=np.ravel(groups)).drop_duplicates()
    values = rows["value"][~rows["value"].isin(_MISSING)]
    return values if 1 < values.nunique() < len(values) else None


def _looks_like_an_id(name: str, values: pd.Series) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
    if _ORDINARY_NAME.search(words) and not re.search(rf"{_SOURCE} ?{_NUMBERED}", words):
        return False
    return bool(_ID_NAME.fullmatch(words)) or _are_ids(values)


def _are_ids(values: pd.Series) -> bool:
    """Many codes, or many whole numbers that repeat as no measurement would."""
    counts = values.value_counts()
    distinct = counts.index.to_series()
    if len(counts) < _MANY_VALUES or len(counts) > 0.8 * len(values):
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
