"""Labels that are the names of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some


def is_text(values: Nest) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "OSU"


def names_in(labels: Any) -> tuple[str, ...]:
    """Sorted, as Keras and scikit-learn number them. Empty unless the labels are text."""
    if isinstance(labels, dict) or not hasattr(labels, "__len__"):
        return ()
    has_dtype = hasattr(labels, "dtype") or hasattr(labels, "dtypes")
    if not (has_dtype or all(isinstance(label, str | bytes) for label in labels)):
        return ()
    if not is_text(array := np.asarray(labels)):
        return ()
    return tuple(sorted({_name(label) for label in array.flat if isinstance(label, str | bytes)}))


def checked_names(names: Any) -> tuple[str, ...]:
    """A user's `class_names`."""
    if names is None:
        return ()
    listed = list(names) if np.ndim(names) == 1 else []
    if not all(isinstance(name, str) for name in listed) or not 2 <= len({*listed}) == len(listed):
        raise ValueError(
            "`class_names` must list at least two different strings, in the order of the model's "
            f"outputs. Received: {names!r}"
        )
    return tuple(map(str, listed))


def positions_of(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each text's place among `names`, or -1."""
    places = {name: place for place, name in enumerate(names)}
    found = [places.get(_name(value), -1) for value in values.flat]
    return np.array(found, np.int64).reshape(values.shape)


def class_numbers(labels: Nest, names: Sequence[str]) -> Nest:
    """Labels that are numbers already stay as they are."""
    if not (names and is_text(labels)):
        return labels
    numbers = positions_of(labels, names)
    if (numbers < 0).any():
        raise ValueError(
            f"`y` holds the label {_name(labels[numbers < 0][0])!r}, and the model's classes are "
            f"{some(names)}. Spell each label as one of those."
        )
    return numbers


def _name(label: Any) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)
