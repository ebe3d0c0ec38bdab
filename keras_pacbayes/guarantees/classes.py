"""Which classes there are, and which of a model's outputs stands for each."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_pacbayes._support.text import some
from keras_pacbayes.data import spelling
from keras_pacbayes.data.reading import class_names
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given, Source, open_source
from keras_pacbayes.guarantees.predictor import History
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.classification import ClassLoss

_NO_AND_YES = (("no", "yes"), ("negative", "positive"), ("neg", "pos"))


def declared_names(form: InputForm, given: Any) -> tuple[str, ...]:
    """The user's `class_names`, or else those that the model records."""
    names, recorded = class_names.checked_names(given), form.classes
    keys = [[spelling.canonical(name) for name in each] for each in (names, recorded)]
    if names and recorded and keys[0] != keys[1]:
        raise ValueError(f"The model's classes are {some(recorded)}, and not {some(names)}.")
    return recorded or names


def names_to_learn(given: Given) -> tuple[str, ...]:
    """Two words in `y`, for an output that has yet to learn them. It may take them in any order."""
    if class_names.order_in(given.y):
        return ()
    source = open_source(given.x, given.y, needs_labels=False)
    if not class_names.is_text(source.first_rows(1).y) or source.labels is None:
        return ()
    names = class_names.names_among(source.labels)
    return names if len(names) == 2 and not class_names.are_counted(names) else ()


def names_for_scores(
    source: Source, trial: Batch, loss: ModelLoss, ordered: Sequence[str]
) -> tuple[str, ...]:
    """Those of a model's scores, where only the labels tell. Empty if they count from 0.

    `trial` are some of the rows, and `ordered` the categories of an ordered Categorical.
    """
    count = class_count(loss)
    if count is None or not class_names.may_be_names(trial.y):
        return ()
    if ordered:
        return () if class_names.are_counted(ordered) else tuple(ordered)
    (part,), is_text = loss.parts(), class_names.is_text(trial.y)
    if not is_text:
        # This spares most datasets a pass over their labels. A few rows miss most of many classes.
        seem_counted = np.isin(trial.y, range(count)).all() and (0 in trial.y or count > trial.size)
        if (seem_counted and not source.fixed) or part.loss.ignore_label is not None:
            return ()
    if (names := occurring(source)) is None:
        return ()
    if all(spelling.position_of(name, class_names.counted(count)) is not None for name in names):
        return class_names.counted(count) if is_text else ()
    if not is_text and len(names) != count:
        return ()  # The loss names a label that is out of range.
    columns = with_class_axis(loss.shapes[part.position])[-1]
    check_order_is_known(names, columns, part.loss)
    return names


def occurring(source: Source) -> tuple[str, ...] | None:
    """The classes in the labels. None for labels that are one-hot or measurements."""
    labels = source.labels
    if labels is None or (labels.dtype.kind == "f" and (np.nan_to_num(labels) % 1).any()):
        return None
    return class_names.names_among(labels)


def check_order_is_known(names: Sequence[str], columns: int, loss: BoundedLoss) -> None:
    """For `names` that were only sorted. One score, or a threshold, singles out the second."""
    singles_out = columns == 1 or getattr(loss, "threshold", 0.5) != 0.5
    if len(names) != 2 or not singles_out or class_names.positive_class(names, 2) == 1:
        return
    if (*map(spelling.canonical, names),) in _NO_AND_YES:
        return
    what = "the model's one output" if columns == 1 else "the threshold"
    raise ValueError(
        f"The classes are {names[0]!r} and {names[1]!r}, and nothing says which of them {what} is "
        "for. List both as `class_names=`, with that one second. Or pass the labels as 0 and 1."
    )


def check_may_be_sorted(history: History) -> None:
    """For a model whose classes were neither declared nor recorded."""
    if history.has_unsorted_classes:
        raise ValueError(
            "The model was exported with its classes in an order of their own, which its file does "
            "not hold. Pass them as `class_names=`. Its certificate lists them."
        )


def class_count(loss: ModelLoss) -> int | None:
    """None unless the loss scores one output that chooses a class."""
    parts = loss.parts()
    if len(parts) != 1 or not isinstance(parts[0].loss, ClassLoss):
        return None
    return max(with_class_axis(loss.shapes[parts[0].position])[-1], 2)


def single_label_classes(loss: ModelLoss) -> int:
    if (count := class_count(loss)) is None or len(loss.shapes[0]) > 2:
        raise ValueError(
            "Metrics need a model with one output, which gives each example one class. For one of "
            "several outputs, pass a function that returns it. For pixels or tokens, use "
            "`holdout_bound` or `certify` with a loss."
        )
    return count


def check_names(names: Sequence[str], loss: ModelLoss) -> None:
    if (count := class_count(loss)) is None:
        raise ValueError(
            f"The classes have names, and the loss {loss.name!r} does not score one output that "
            "chooses a class. Pass the labels as numbers."
        )
    if count != len(names):
        raise ValueError(
            f"The model has {count} classes, and the labels name {len(names)}: {some(names)}. "
            "Correct any that is misspelt. If one has no rows here, list them all in the order of "
            "the model's outputs, as `class_names=`, or pass the labels as numbers."
        )


def class_numbers(wanted: Any, names: Sequence[str], count: int) -> list[int]:
    """A user's `classes`, as sorted positions."""
    listed = (
        list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    )
    numbers = [class_names.class_number(each, names, count) for each in listed]
    if not numbers or None in numbers:
        known = f"some of {some(names)}" if names else f"numbers from 0 to {count - 1}"
        raise ValueError(f"`classes` must list {known}. Received: {wanted!r}")
    return sorted({number for number in numbers if number is not None})
