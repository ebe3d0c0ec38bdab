"""Class names and other labels: when two are the same, and which number each stands for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from keras_pacbayes._text import some
from keras_pacbayes._types import Nest
from keras_pacbayes.data import nests

_TRUTH = {"true": "1", "false": "0"}
_MISSING = {"", "nan", "nat", "na", "n/a", "<na>", "none", "null", "?", "\\n", "-", "--", "."}
# In any language: #N/A, #NV, #DIV/0!, #WERT!, #NAME?
_SPREADSHEET_ERROR = re.compile(r"#(n/?[a-z]|[\w/¡¿]+[!?])")
_SAVED_BY_NUMPY = re.compile(r"-?\d\.\d{18}e\+\d\d")
_WHOLE = re.compile(r"([+-]?)(\d+)(?:\.0*)?")
_WITH_EMPTY_DECIMALS = re.compile(r"(-?\d+)\.0*")
_LEADING_ZEROS = re.compile(r"0(?<![\d.,]0)0*(?=\d+$)")  # A literal start is searched faster.
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)")

# No user's label is this by mistake, and float32 holds it exactly. Certificates record it.
PADDING_LABEL = -(2**24)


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


def is_text(values: Nest) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "OSU"


def may_be_names(labels: Nest) -> bool:
    """Whether they are text, or one number for each row."""
    return is_text(labels) or (isinstance(labels, np.ndarray) and labels.size == len(labels))


def checked_names(names: Any) -> tuple[str, ...]:
    """A user's `class_names`."""
    if names is None:
        return ()
    listed = list(names) if np.ndim(names) == 1 else []
    texts = tuple(map(as_text, listed))
    are_names = all(isinstance(name, str | Real | np.bool_) for name in listed) and all(texts)
    if not are_names or not 2 <= len({*texts}) == len(texts):
        raise ValueError(
            "`class_names` must list at least two different strings or numbers, in the order of "
            f"the model's outputs. Received: {names!r}"
        )
    return texts


def order_in(labels: Any) -> tuple[str, ...]:
    """The categories of an ordered pandas Categorical."""
    is_one_column = hasattr(labels, "columns") and len(labels.columns) == 1
    dtype = labels.dtypes.iloc[0] if is_one_column else getattr(labels, "dtype", None)
    if dtype is None or not getattr(dtype, "ordered", False):
        return ()
    return tuple(map(as_text, dtype.categories))


def names_among(labels: np.ndarray) -> tuple[str, ...]:
    """The classes that occur, `in_order`."""
    spelt: dict[str, str] = {}
    for text in sorted(distinct_texts(labels)[0]):
        if is_missing(text):
            if is_text(labels):
                raise _missing(text)
            continue  # The census names the row of a NaN.
        key = canonical(text)
        is_truth = key in ("0", "1") and (text + spelt.get(key, "")).strip("01").isalpha()
        if spelt.setdefault(key, text) != text and not is_truth:
            raise ValueError(
                f"`y` holds both {spelt[key]!r} and {text!r}. List the classes as `class_names=`, "
                "with one of the two if they are the same class, and with both if not."
            )
    return in_order(spelt.values())


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by size, and words as Keras and scikit-learn sort them."""
    numbers = {name: as_number(name) for name in names}
    if None in numbers.values():
        return tuple(sorted(numbers))
    return tuple(sorted(numbers, key=lambda name: numbers[name] or 0.0))


def counted(count: int) -> tuple[str, ...]:
    """The names of classes that are numbered from 0."""
    return tuple(map(str, range(count)))


def are_counted(names: Sequence[str]) -> bool:
    """Whether each class is called by its position, so that the names add nothing."""
    return tuple(map(canonical, names)) == counted(len(names))


def has_codes(names: Sequence[str]) -> bool:
    """Whether a number may be the name of a class at another position."""
    is_number = (canonical(name).lstrip("-").replace(".", "", 1) for name in names)
    return any(text.isdecimal() for text in is_number) and not are_counted(names)


def class_number(value: Any, names: Sequence[str], count: int) -> int | None:
    """The position of a class that a user names. Where no name is a number, that will do."""
    place = position_of(value, names)
    if place is None and not has_codes(names):
        return position_of(value, counted(count))
    return place


def positive_class(names: Sequence[str], count: int) -> int | None:
    """That of 0 and 1, False and True, or -1 and 1. No other names show which one matters."""
    keys = list(map(canonical, names or counted(count)))
    return keys.index("1") if sorted(keys) in (["0", "1"], ["-1", "1"]) else None


def spelt_as(values: np.ndarray, names: Sequence[str], whose: str) -> Sequence[str]:
    """What `values` call the classes: `names`, or their positions."""
    texts = [text for text in distinct_texts(values)[0] if not is_missing(text)]
    positions = counted(len(names))
    if any(position_of(text, positions) is None for text in texts):
        return names
    if any(position_of(text, names) is None for text in texts):
        return positions
    is_shuffled = has_codes(names) and {*map(canonical, names)} == {*positions}
    if is_shuffled and values.dtype.kind in "iuf":
        raise ValueError(
            f"The classes are {some(names)}, so the numbers in {whose} may be their names or "
            "their positions. Give the names as text."
        )
    return names


def positions_of(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each value's place among `names`, or -1."""
    texts, numbers = distinct_texts(values)
    exact = {name: place for place, name in enumerate(names)}
    places = [exact[t] if t in exact else position_of(t, names) for t in texts]
    return np.array([-1 if place is None else place for place in places], np.int64)[numbers]


def class_numbers(labels: Nest, names: Sequence[str], among: np.ndarray | None = None) -> Nest:
    """Labels as positions among `names`. With no names, text that spells numbers becomes those.

    `among` are all the labels of a dataset of which these are a batch.
    """
    if not names:
        return nests.map_structure(_as_numbers, labels)
    if not (is_text(labels) or (may_be_names(labels) and has_codes(names))):
        return labels
    numbers = positions_of(labels, spelt_as(labels if among is None else among, names, "`y`"))
    if (numbers < 0).any():
        unknown = as_text(labels[numbers < 0][0])
        if is_missing(unknown):
            raise _missing(unknown)
        raise ValueError(
            f"`y` holds the label {unknown!r}, and the model's classes are {some(names)}. Spell "
            "each label as one of those."
        )
    return numbers


def label_in_words(label: int) -> str:
    return "padding" if label == PADDING_LABEL else f"the label {label}"


def _as_numbers(labels: Any) -> Any:
    """Text that spells numbers becomes those, and integers if all are whole."""
    if not is_text(labels):
        return labels
    distinct, places = distinct_texts(labels)
    found = [as_number(text) for text in distinct]
    if None in found:
        return labels
    numbers = np.array(found, np.float64)
    is_whole = np.all(np.abs(numbers) < 2**53) and np.all(numbers == np.round(numbers))
    return (numbers.astype(np.int64) if is_whole else numbers)[places]


def _missing(text: str) -> ValueError:
    what = f"holds {text!r}, which stands for a missing label" if text else "has a missing label"
    return ValueError(
        f"`y` {what}. Label such rows, or drop them by a rule that does not look at the model's "
        f"errors.{' If it is a class, list all classes as `class_names=`.' if text else ''}"
    )
