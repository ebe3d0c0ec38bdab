"""Which classes there are, and which of a model's outputs or columns stands for each."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_pacbayes._text import some
from keras_pacbayes.data import classes as spelling
from keras_pacbayes.data.arrays import Batch, without_blanks
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.rows import TRIAL_ROWS
from keras_pacbayes.data.sources import Given, Source, open_source
from keras_pacbayes.guarantees.predictor import History
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ClassLoss, DecisionLoss
from keras_pacbayes.losses.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.resolving import resolve_loss

if TYPE_CHECKING:
    from keras_pacbayes.guarantees.outside import Outside


_NO_AND_YES = (("no", "yes"), ("negative", "positive"), ("neg", "pos"))

# Enough to see which classes a model returns.
_MANY_ROWS = 256
_WORDS = (
    "probability|probabilities|proba|probs|prob|pr|p|scores?|logits?|softmax|prediction|predicted|"
    "pred|confidence|conf|class|y|of"
)
_SCORE_OF = re.compile(rf"(?i)\.?(?:(?:{_WORDS})(?:[\W_]|(?=\d)))*(.+?)(?:[\W_](?:{_WORDS}))*\)?")


def declared_names(form: InputForm, given: Any) -> tuple[str, ...]:
    """The user's `class_names`, or else those that the model records."""
    names, recorded = spelling.checked_names(given), form.classes
    keys = [[spelling.canonical(name) for name in each] for each in (names, recorded)]
    if names and recorded and keys[0] != keys[1]:
        raise ValueError(f"The model's classes are {some(recorded)}, and not {some(names)}.")
    return recorded or names


def names_to_learn(given: Given) -> tuple[str, ...]:
    """Two words in `y`, for an output that has yet to learn them. It may take them in any order."""
    if spelling.order_in(given.y):
        return ()
    source = open_source(given.x, given.y, needs_labels=False)
    if not spelling.is_text(source.first_rows(1).y) or source.labels is None:
        return ()
    names = spelling.names_among(source.labels)
    return names if len(names) == 2 and not spelling.are_counted(names) else ()


def names_for_scores(
    source: Source, trial: Batch, loss: ModelLoss, ordered: Sequence[str]
) -> tuple[str, ...]:
    """Those of a model's scores, where only the labels tell. Empty if they count from 0.

    `trial` are some of the rows, and `ordered` the categories of an ordered Categorical.
    """
    count = class_count(loss)
    if count is None or not spelling.may_be_names(trial.y):
        return ()
    if ordered:
        return () if spelling.are_counted(ordered) else tuple(ordered)
    (part,), is_text = loss.parts(), spelling.is_text(trial.y)
    if not is_text:
        # This spares most datasets a pass over their labels. A few rows miss most of many classes.
        seem_counted = np.isin(trial.y, range(count)).all() and (0 in trial.y or count > trial.size)
        if (seem_counted and not source.fixed) or part.loss.ignore_label is not None:
            return ()
    if (names := _occurring(source)) is None:
        return ()
    if all(spelling.position_of(name, spelling.counted(count)) is not None for name in names):
        return spelling.counted(count) if is_text else ()
    if not is_text and len(names) != count:
        return ()  # The loss names a label that is out of range.
    columns = with_class_axis(loss.shapes[part.position])[-1]
    _check_order_is_known(names, columns, part.loss)
    return names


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
            "This needs a model with one output, which gives each example one class. For one of "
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
    is_many = isinstance(wanted, Iterable) and not isinstance(wanted, str)
    listed = wanted if is_many else [wanted]
    numbers = [spelling.class_number(each, names, count) for each in listed]
    if not numbers or None in numbers:
        known = f"some of {some(names)}" if names else f"numbers from 0 to {count - 1}"
        raise ValueError(f"`classes` must list {known}. Received: {wanted!r}")
    return sorted({number for number in numbers if number is not None})


def match_outputs(
    model: Outside, source: Source, loss: Any, known: Sequence[str]
) -> tuple[str, ...]:
    """Tells `model` how to read its outputs, and returns the classes if they settle those.

    `known` are the classes in an order that was declared. Without them the labels are read.
    """
    model.read_as()
    trial = without_blanks(source.trial_rows(TRIAL_ROWS))
    outputs = model.raw_outputs(trial.x)
    if not isinstance(outputs, np.ndarray) or outputs.ndim != 2:
        return ()
    parts = resolve_loss(loss, ["output_0"], lambda: [False]).parts()
    if not parts or not isinstance(scoring := parts[0].loss, ClassLoss):
        return ()
    has_fractions = outputs.dtype.kind == "f" and (np.nan_to_num(outputs) % 1).any()
    if (outputs.shape[1] > 1 or has_fractions) and not (model.columns or known):
        return ()
    names = tuple(known) or _in_labels(source, trial.y, scoring)
    if outputs.shape[1] > 1:
        return _match_columns(model, names, bool(known), scoring)
    inputs = trial.x if has_fractions else without_blanks(source.trial_rows(_MANY_ROWS)).x
    if _are_classes(model.raw_outputs(inputs), names):
        return _match_classes(model, inputs, names, bool(known), scoring)
    return _match_one_score(model, names, bool(known))


def names_without_labels(model: Outside, x: Any) -> tuple[str, ...]:
    """Those that its columns bear. Classes that it merely returns may not be all."""
    source = open_source(x, None, model.form, needs_labels=False)
    outputs = model.raw_outputs(without_blanks(source.trial_rows(_MANY_ROWS)).x)
    if not isinstance(outputs, np.ndarray) or outputs.ndim != 2:
        return ()
    if outputs.shape[1] > 1:
        names = tuple(_class_of(column, ()) for column in model.columns)
        return names if len({*names}) == len(names) else ()
    values = outputs if spelling.is_text(outputs) else np.nan_to_num(outputs.astype(float))
    if spelling.is_text(values) or not ((values % 1).any() or np.isin(values, (0, 1)).all()):
        raise ValueError(
            "The model returns classes, and the pool has no labels. List all as `class_names=`."
        )
    return ()


def _occurring(source: Source) -> tuple[str, ...] | None:
    """The classes in the labels. None for labels that are one-hot or measurements."""
    labels = source.labels
    if labels is None or (labels.dtype.kind == "f" and (np.nan_to_num(labels) % 1).any()):
        return None
    return spelling.names_among(labels)


def _check_order_is_known(names: Sequence[str], columns: int, loss: BoundedLoss) -> None:
    """For `names` that were only sorted. One score, or a threshold, singles out the second."""
    singles_out = columns == 1 or getattr(loss, "threshold", 0.5) != 0.5
    if len(names) != 2 or not singles_out or spelling.positive_class(names, 2) == 1:
        return
    if (*map(spelling.canonical, names),) in _NO_AND_YES:
        return
    what = "the model's one output" if columns == 1 else "the threshold"
    raise ValueError(
        f"The classes are {names[0]!r} and {names[1]!r}, and nothing says which of them {what} is "
        "for. List both as `class_names=`, with that one second. Or pass the labels as 0 and 1."
    )


def _in_labels(source: Source, trial: Any, loss: BoundedLoss) -> tuple[str, ...]:
    if isinstance(trial, np.ndarray) and not spelling.may_be_names(trial):
        return spelling.counted(trial.shape[-1])  # One-hot rows.
    names = _occurring(source) or ()
    if loss.ignore_label is not None:  # It is no class, and only a position can differ from it.
        numbers = [
            int(name) for name in names if name.isdecimal() and int(name) != loss.ignore_label
        ]
        return spelling.counted(max([*numbers, 1]) + 1) if numbers else names
    is_binary = {*map(spelling.canonical, names)} <= {"0", "1"}
    return spelling.counted(2) if is_binary else names


def _are_classes(outputs: np.ndarray, names: Sequence[str]) -> bool:
    """A float of 0 or 1 decides alike as a class and as a score, and a score allows more."""
    if outputs.dtype.kind != "f":
        return True
    values = np.unique(outputs[~np.isnan(outputs)])
    if len(names) == 2 and not spelling.has_codes(names):
        return False
    are_named = values.size and (spelling.positions_of(values, names) >= 0).all()
    return bool(are_named or (len(names) != 2 and (values == np.round(values)).all()))


def _match_classes(
    model: Outside, x: Any, names: tuple[str, ...], is_known: bool, loss: BoundedLoss
) -> tuple[str, ...]:
    if not isinstance(loss, DecisionLoss) or loss.threshold != 0.5:
        needs = "a threshold" if isinstance(loss, DecisionLoss) else "the loss"
        raise ValueError(
            f"The model returns classes, and {needs} needs probabilities. Return those, as "
            "`predict_proba` does."
        )
    if len(names) < 2:
        raise ValueError(f"The labels hold only {some(names)}. List all classes as `class_names=`.")
    model.read_as(classes=names)
    outputs = model.raw_outputs(x)
    spelt = spelling.spelt_as(outputs, names, "what the model returns")
    places = spelling.positions_of(outputs, spelt)
    returned = some(sorted(spelling.distinct_texts(outputs)[0]))
    if (places < 0).all():
        raise ValueError(
            f"The model returns none of the classes {some(names)}, but {returned}. Give "
            "the labels and the predictions the same names, or return scores as numbers."
        )
    if spelt != names and not is_known:  # The predictions count from 0, and the labels do not.
        if outputs.dtype.kind != "b" and spelling.has_codes(names):
            raise ValueError(
                f"The labels are {some(names)}, and the model returns {returned}. List the classes "
                "as `class_names=`: in the order that it counts them from 0, or with any that has "
                "no rows."
            )
        _check_order_is_known(names, 1, loss)
    model.read_as(classes=spelt)
    return names


def _match_columns(
    model: Outside, names: tuple[str, ...], is_known: bool, loss: BoundedLoss
) -> tuple[str, ...]:
    """Columns that bear the classes' names are put into the classes' order."""
    columns = model.columns
    titles = _titles(columns, names)
    matched = [name for name in names if spelling.position_of(name, titles) is not None]
    if len(matched) < len(names):
        # Words that match no class leave the order open. Numbers count the outputs.
        are_words = not (any(map(_ends_in_a_digit, titles)) or all(map(_ends_in_a_digit, names)))
        is_open = bool(columns) and are_words and not is_known
        if is_open or any(spelling.as_number(name) is None for name in matched):
            raise ValueError(
                f"The columns of scores are {some(columns)}, and none is named after the class "
                f"{next(name for name in names if name not in matched)!r}. Name each after its "
                "class, or list the classes in their order as `class_names=`."
            )
        return ()
    if not is_known:  # A column also declares a class that has no rows.
        others = [title for title in titles if spelling.position_of(title, names) is None]
        names = spelling.in_order([*names, *others])
        _check_order_is_known(names, len(columns), loss)
    places = [spelling.position_of(name, titles) for name in names]
    if sorted(place for place in places if place is not None) != [*range(len(columns))]:
        raise ValueError(
            f"The columns of scores are {some(columns)}, and the classes are {some(names)}. Give "
            "one column for each class."
        )
    model.read_as(columns=[columns[place] for place in places if place is not None])
    return () if spelling.are_counted(names) and not is_known else names


def _match_one_score(model: Outside, names: tuple[str, ...], is_known: bool) -> tuple[str, ...]:
    """One score is the second class's, so a column's name can settle the order of two."""
    if not model.columns or len(names) != 2:
        return ()
    place = spelling.position_of(_class_of(model.columns[0], names), names)
    if place is None or (place == 1 and spelling.are_counted(names)):
        return ()
    if place == 1:
        return names
    if is_known or spelling.are_counted(names):
        raise ValueError(
            f"The column {model.columns[0]!r} is named after {names[0]!r}, and one score is read "
            f"as that of the second class, {names[1]!r}. Give that one's score, under its name."
        )
    return names[::-1]


def _titles(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The columns' names, without as much of their shared start and end as leaves most classes."""
    both_ways = [*columns], [column[::-1] for column in columns]
    start, end = (len(commonprefix(each)) for each in both_ways)  # noqa: RUF071  They are no paths.
    cuts = itertools.product(range(start + 1), range(end + 1))
    readings = [
        [_class_of(column, names) for column in columns],
        *([column[i : len(column) - j] for column in columns] for i, j in cuts),
    ]
    keys = {*map(spelling.canonical, names)}
    return max(readings, key=lambda titles: len(keys & {*map(spelling.canonical, titles)}))


def _ends_in_a_digit(title: str) -> bool:
    return title.rstrip(")]")[-1:].isdecimal()


def _class_of(column: str, names: Sequence[str]) -> str:
    """Of "cat", "p_cat", "P(cat)" or "cat score"."""
    parts = _SCORE_OF.fullmatch(column)
    return parts[1] if parts and spelling.position_of(column, names) is None else column
