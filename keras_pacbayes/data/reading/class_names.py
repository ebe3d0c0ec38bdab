"""Labels that are the names of classes: words, or numbers that do not count from 0."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some
from keras_pacbayes.data import spelling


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
    texts = tuple(map(spelling.as_text, listed))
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
    return tuple(map(spelling.as_text, dtype.categories))


def names_among(labels: np.ndarray) -> tuple[str, ...]:
    """The classes that occur, `in_order`."""
    spelt: dict[str, str] = {}
    for text in sorted(spelling.distinct_texts(labels)[0]):
        if spelling.is_missing(text):
            if is_text(labels):
                raise _missing(text)
            continue  # The census names the row of a NaN.
        key = spelling.canonical(text)
        is_truth = key in ("0", "1") and (text + spelt.get(key, "")).strip("01").isalpha()
        if spelt.setdefault(key, text) != text and not is_truth:
            raise ValueError(
                f"`y` holds both {spelt[key]!r} and {text!r}. List the classes as `class_names=`, "
                "with one of the two if they are the same class, and with both if not."
            )
    return in_order(spelt.values())


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by size, and words as Keras and scikit-learn sort them."""
    numbers = {name: spelling.as_number(name) for name in names}
    if None in numbers.values():
        return tuple(sorted(numbers))
    return tuple(sorted(numbers, key=lambda name: numbers[name] or 0.0))


def counted(count: int) -> tuple[str, ...]:
    """The names of classes that are numbered from 0."""
    return tuple(map(str, range(count)))


def are_counted(names: Sequence[str]) -> bool:
    """Whether each class is called by its position, so that the names add nothing."""
    return tuple(map(spelling.canonical, names)) == counted(len(names))


def has_codes(names: Sequence[str]) -> bool:
    """Whether a number may be the name of a class at another position."""
    is_number = (spelling.canonical(name).lstrip("-").replace(".", "", 1) for name in names)
    return any(text.isdecimal() for text in is_number) and not are_counted(names)


def class_number(value: Any, names: Sequence[str], count: int) -> int | None:
    """The position of a class that a user names. Where no name is a number, that will do."""
    place = spelling.position_of(value, names)
    if place is None and not has_codes(names):
        return spelling.position_of(value, counted(count))
    return place


def positive_class(names: Sequence[str], count: int) -> int | None:
    """That of 0 and 1, False and True, or -1 and 1. No other names show which one matters."""
    keys = list(map(spelling.canonical, names or counted(count)))
    return keys.index("1") if sorted(keys) in (["0", "1"], ["-1", "1"]) else None


def spelt_as(values: np.ndarray, names: Sequence[str], whose: str) -> Sequence[str]:
    """What `values` call the classes: `names`, or their positions."""
    texts = [text for text in spelling.distinct_texts(values)[0] if not spelling.is_missing(text)]
    positions = counted(len(names))
    if any(spelling.position_of(text, positions) is None for text in texts):
        return names
    if any(spelling.position_of(text, names) is None for text in texts):
        return positions
    is_shuffled = has_codes(names) and {*map(spelling.canonical, names)} == {*positions}
    if is_shuffled and values.dtype.kind in "iuf":
        raise ValueError(
            f"The classes are {some(names)}, so the numbers in {whose} may be their names or "
            "their positions. Give the names as text."
        )
    return names


def positions_of(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each value's place among `names`, or -1."""
    texts, numbers = spelling.distinct_texts(values)
    exact = {name: place for place, name in enumerate(names)}
    places = [exact[t] if t in exact else spelling.position_of(t, names) for t in texts]
    return np.array([-1 if place is None else place for place in places], np.int64)[numbers]


def class_numbers(labels: Nest, names: Sequence[str], among: np.ndarray | None = None) -> Nest:
    """Labels as positions among `names`. With no names, text that spells numbers becomes those.

    `among` are all the labels of a dataset of which these are a batch.
    """
    if not names:
        return trees.map_structure(_as_numbers, labels)
    if not (is_text(labels) or (may_be_names(labels) and has_codes(names))):
        return labels
    numbers = positions_of(labels, spelt_as(labels if among is None else among, names, "`y`"))
    if (numbers < 0).any():
        unknown = spelling.as_text(labels[numbers < 0][0])
        if spelling.is_missing(unknown):
            raise _missing(unknown)
        raise ValueError(
            f"`y` holds the label {unknown!r}, and the model's classes are {some(names)}. Spell "
            "each label as one of those."
        )
    return numbers


def _as_numbers(labels: np.ndarray | None) -> np.ndarray | None:
    numbers = spelling.as_numbers(labels) if labels is not None and is_text(labels) else None
    return labels if numbers is None else numbers


def _missing(text: str) -> ValueError:
    what = f"holds {text!r}, which stands for a missing label" if text else "has a missing label"
    return ValueError(
        f"`y` {what}. Label such rows, or drop them by a rule that does not look at the model's "
        f"errors.{' If it is a class, list all classes as `class_names=`.' if text else ''}"
    )
