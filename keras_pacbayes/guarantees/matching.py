"""Whether a function, a file or a table gives classes or scores, and which column is whose."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_pacbayes._support.text import some
from keras_pacbayes.data import spelling
from keras_pacbayes.data.blanks import without_blanks
from keras_pacbayes.data.reading import class_names
from keras_pacbayes.data.reading.sources import Source
from keras_pacbayes.data.rows import TRIAL_ROWS
from keras_pacbayes.guarantees import classes
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.resolving import resolve_loss
from keras_pacbayes.losses.classification import ClassLoss, DecisionLoss

if TYPE_CHECKING:
    from keras_pacbayes.guarantees.outside import Outside

# Enough to see which classes a model returns.
_MANY_ROWS = 256
_WORDS = (
    "probability|probabilities|proba|probs|prob|pr|p|scores?|logits?|softmax|prediction|predicted|"
    "pred|confidence|conf|class|y|of"
)
_SCORE_OF = re.compile(rf"(?i)\.?(?:(?:{_WORDS})(?:[\W_]|(?=\d)))*(.+?)(?:[\W_](?:{_WORDS}))*\)?")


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


def _in_labels(source: Source, trial: Any, loss: BoundedLoss) -> tuple[str, ...]:
    if isinstance(trial, np.ndarray) and not class_names.may_be_names(trial):
        return class_names.counted(trial.shape[-1])  # One-hot rows.
    names = classes.occurring(source) or ()
    if loss.ignore_label is not None:  # It is no class, and only a position can differ from it.
        numbers = [
            int(name) for name in names if name.isdecimal() and int(name) != loss.ignore_label
        ]
        return class_names.counted(max([*numbers, 1]) + 1) if numbers else names
    is_binary = {*map(spelling.canonical, names)} <= {"0", "1"}
    return class_names.counted(2) if is_binary else names


def _are_classes(outputs: np.ndarray, names: Sequence[str]) -> bool:
    """A float of 0 or 1 decides alike as a class and as a score, and a score allows more."""
    if outputs.dtype.kind != "f":
        return True
    values = np.unique(outputs[~np.isnan(outputs)])
    if len(names) == 2 and not class_names.has_codes(names):
        return False
    are_named = values.size and (class_names.positions_of(values, names) >= 0).all()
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
    spelt = class_names.spelt_as(outputs, names, "what the model returns")
    places = class_names.positions_of(outputs, spelt)
    returned = some(sorted(spelling.distinct_texts(outputs)[0]))
    if (places < 0).all():
        raise ValueError(
            f"The model returns none of the classes {some(names)}, but {returned}. Give "
            "the labels and the predictions the same names, or return scores as numbers."
        )
    if spelt != names and not is_known:
        _check_positions(names, outputs, loss)
    model.read_as(classes=spelt)
    return names


def _check_positions(names: Sequence[str], outputs: np.ndarray, loss: BoundedLoss) -> None:
    """For predictions that count from 0, and labels that do not."""
    if outputs.dtype.kind == "b" or not class_names.has_codes(names):
        classes.check_order_is_known(names, 1, loss)
    else:
        raise ValueError(
            f"The labels are {some(names)}, and the model returns "
            f"{some(sorted(spelling.distinct_texts(outputs)[0]))}. List the classes as "
            "`class_names=`: in the order that it counts them from 0, or with any that has no rows."
        )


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
        names = class_names.in_order([*names, *others])
        classes.check_order_is_known(names, len(columns), loss)
    places = [spelling.position_of(name, titles) for name in names]
    if sorted(place for place in places if place is not None) != [*range(len(columns))]:
        raise ValueError(
            f"The columns of scores are {some(columns)}, and the classes are {some(names)}. Give "
            "one column for each class."
        )
    model.read_as(columns=[columns[place] for place in places if place is not None])
    return () if class_names.are_counted(names) and not is_known else names


def _match_one_score(model: Outside, names: tuple[str, ...], is_known: bool) -> tuple[str, ...]:
    """One score is the second class's, so a column's name can settle the order of two."""
    if not model.columns or len(names) != 2:
        return ()
    place = spelling.position_of(_class_of(model.columns[0], names), names)
    if place is None or (place == 1 and class_names.are_counted(names)):
        return ()
    if place == 1:
        return names
    if is_known or class_names.are_counted(names):
        raise ValueError(
            f"The column {model.columns[0]!r} is named after {names[0]!r}, and one score is read "
            f"as that of the second class, {names[1]!r}. Give that one's score, under its name."
        )
    return names[::-1]


def _titles(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The columns' names, without as much of their shared start and end as leaves most classes."""
    start, end = _shared_start(columns), _shared_start([column[::-1] for column in columns])
    cuts = itertools.product(range(start + 1), range(end + 1))
    readings = [
        [_class_of(column, names) for column in columns],
        *([column[i : len(column) - j] for column in columns] for i, j in cuts),
    ]
    keys = {*map(spelling.canonical, names)}
    return max(readings, key=lambda titles: len(keys & {*map(spelling.canonical, titles)}))


def _shared_start(texts: Sequence[str]) -> int:
    letters = zip(*texts, strict=False)
    return len(list(itertools.takewhile(lambda each: len({*each}) == 1, letters)))


def _ends_in_a_digit(title: str) -> bool:
    return title.rstrip(")]")[-1:].isdecimal()


def _class_of(column: str, names: Sequence[str]) -> str:
    """Of "cat", "p_cat", "P(cat)" or "cat score"."""
    parts = _SCORE_OF.fullmatch(column)
    return parts[1] if parts and spelling.position_of(column, names) is None else column
