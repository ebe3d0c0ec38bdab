"""When two classes, slice values or group ids are the same, and when a value is missing."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

_TRUTH = {"true": "1", "false": "0"}
_MISSING = {"", "nan", "nat", "na", "n/a", "<na>", "none", "null", "?", "\\n", "-", "--", "."}
# In any language: #N/A, #NV, #DIV/0!, #WERT!, #NAME?
_SPREADSHEET_ERROR = re.compile(r"#(n/?[a-z]|[\w/¡¿]+[!?])")
_SAVED_BY_NUMPY = re.compile(r"-?\d\.\d{18}e\+\d\d")
_WHOLE = re.compile(r"([+-]?)(\d+)(?:\.0*)?")
_WITH_EMPTY_DECIMALS = re.compile(r"(-?\d+)\.0*")
_LEADING_ZEROS = re.compile(r"0(?<![\d.,]0)0*(?=\d+$)")  # A literal start is searched faster.
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)")


def as_text(value: Any) -> str:
    """As it is shown: the same for 1, 1.0 and " 1.0", and empty for None and NaN."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    if isinstance(value, str) and _SAVED_BY_NUMPY.fullmatch(value):
        value = float(value)
    if isinstance(value, str):
        text = value.strip()
        return whole[1] if (whole := _WITH_EMPTY_DECIMALS.fullmatch(text)) else text
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(int(value) if float(value).is_integer() else value)
    is_blank = value is None or type(value).__name__ in ("NAType", "NaTType")  # Those of pandas.
    return "" if is_blank else str(value)


def canonical(value: Any) -> str:
    """The same for spellings that differ in case, spaces or leading zeros, and for True and 1.

    "1.10" is not "1.1": such texts are often versions or codes.
    """
    text = " ".join(unicodedata.normalize("NFC", as_text(value)).casefold().split())
    if whole := _WHOLE.fullmatch(text):
        digits = whole[2].lstrip("0") or "0"
        return f"-{digits}" if whole[1] == "-" and digits != "0" else digits
    return _TRUTH.get(text) or _LEADING_ZEROS.sub("", text)


def is_missing(value: Any) -> bool:
    """Whether it is blank, or what a spreadsheet, R, SQL or pandas writes for a blank."""
    text = as_text(value).casefold()
    return text in _MISSING or bool(_SPREADSHEET_ERROR.fullmatch(text))


def as_number(value: Any) -> float | None:
    """NaN if it is missing, and None if it is a word."""
    if is_missing(value):
        return np.nan
    text = canonical(value)
    return float(text) if _NUMBER.fullmatch(text) else None


def as_numbers(values: np.ndarray) -> np.ndarray | None:
    """Cells of text as numbers, which are integers if all are whole. None if any is a word."""
    distinct, places = distinct_texts(values)
    found = [as_number(text) for text in distinct]
    if None in found:
        return None
    numbers = np.array(found, np.float64)
    is_whole = np.all(np.abs(numbers) < 2**53) and np.all(numbers == np.round(numbers))
    return (numbers.astype(np.int64) if is_whole else numbers)[places]


def position_of(value: Any, names: Sequence[str]) -> int | None:
    """Of the name that is spelt as `value` is, or else of the only one that means the same."""
    if (text := as_text(value)) in names:
        return names.index(text)
    key = canonical(text)
    alike = [place for place, name in enumerate(names) if canonical(name) == key]
    return alike[0] if len(alike) == 1 else None


def distinct_texts(values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Each `as_text` that occurs, and for every value its place among those."""
    if values.dtype.kind != "O":
        distinct, places = np.unique(values, return_inverse=True)
        texts, merged = distinct_texts(np.array(list(distinct), object))
        return texts, merged[places].reshape(values.shape)
    found: dict[str, int] = {}
    numbers = [found.setdefault(as_text(value), len(found)) for value in values.flat]
    return list(found), np.array(numbers, np.int64).reshape(values.shape)


def unified(values: np.ndarray) -> np.ndarray:
    """Each value as text, in one spelling for all that mean the same: the commonest."""
    texts, places = distinct_texts(values)
    counts = np.bincount(places.ravel(), minlength=len(texts))
    chosen: dict[str, str] = {}
    for _, text in sorted(zip(-counts, texts, strict=True)):
        chosen.setdefault(canonical(text), text)
    return np.array([chosen[canonical(text)] for text in texts], object)[places]
