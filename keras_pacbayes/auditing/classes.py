"""Matching the names of classes to a model's outputs."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support.text import some
from keras_pacbayes.data import label_counts
from keras_pacbayes.data.reading import class_names
from keras_pacbayes.data.reading.sources import Source
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.binding.resolving import resolve_loss
from keras_pacbayes.losses.classification import ClassLoss, DecisionLoss
from keras_pacbayes.models.any_model import form_of
from keras_pacbayes.models.artefacts.base import Artefact


def names_for(model: keras.Model, y: Any, given: Any = None) -> tuple[str, ...]:
    """The user's `class_names`, or else those that the model records, or else those in `y`."""
    names, recorded = class_names.checked_names(given), form_of(model).classes
    if names and recorded and names != recorded:
        raise ValueError(f"The model's classes are {some(recorded)}, and not {some(names)}.")
    return names or recorded or class_names.names_in(y)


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
            f"`y` holds text or the classes have names, and the loss {loss.name!r} does not score "
            "one output that chooses a class. Pass the labels as numbers."
        )
    if count != len(names):
        raise ValueError(
            f"The model has {count} classes, and the labels name {len(names)}: {some(names)}. "
            "Correct any that is misspelt. If one has no rows here, list them all in the order of "
            "the model's outputs, as `class_names=`, or pass the labels as numbers."
        )


def class_numbers(wanted: Any, names: Sequence[str], count: int) -> list[int]:
    """A user's `classes`, which are numbers or names, as sorted numbers."""
    listed = (
        list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    )
    numbers = [names.index(each) if each in names else each for each in listed]
    if not numbers or not all(isinstance(n, Integral) and 0 <= int(n) < count for n in numbers):
        known = f" or the names {some(names)}" if names else ""
        raise ValueError(
            f"`classes` must list numbers from 0 to {count - 1}{known}. Received: {wanted!r}"
        )
    return sorted(set(map(int, numbers)))


def classes_given_by(model: keras.Model, source: Source, loss: Any) -> tuple[str, ...]:
    """For an artefact that returns classes in place of scores, their names. It is told them."""
    if not (isinstance(model, Artefact) and decides(model, source, loss)):
        return ()
    names = source.form.classes
    if not names:
        labels = (label_counts.classes_of(batch.y, batch.size).max() for batch in source.batches())
        names = tuple(map(str, range(max(*labels, 1) + 1)))
    read_as_classes(model, source, names)
    return names


def decides(model: Artefact, source: Source, loss: Any) -> bool:
    """Whether it returns classes, and the loss is one on classes."""
    if not model.gives_classes(source.trial_rows(2).x):
        return False
    parts = resolve_loss(loss, ["output_0"], lambda: [False]).parts()
    if any(isinstance(p.loss, ClassLoss) and not isinstance(p.loss, DecisionLoss) for p in parts):
        raise ValueError(
            f"The {model.kind} returns classes, and the loss needs probabilities. Return those, as "
            "`predict_proba` does."
        )
    return any(isinstance(part.loss, DecisionLoss) for part in parts)


def read_as_classes(model: Artefact, source: Source, names: Sequence[str]) -> None:
    model.read_as_classes(names)
    if np.isnan(model.outputs_for(source.trial_rows(64).x)).all():
        raise ValueError(
            f"The {model.kind} returns none of the classes {some(names)}. Give the labels and the "
            "predictions the same names, or the same numbers from 0."
        )
