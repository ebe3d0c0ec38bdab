"""Reading class labels given as integers, as a column, or one-hot."""

from typing import Any

import numpy as np

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes._support.padding_label import PADDING_LABEL
from keras_pacbayes.losses.base import Output


def class_targets(
    labels: Tensor, output: Output, ignore_label: int | None
) -> tuple[Tensor, Tensor]:
    """One-hot targets, with two columns for a binary output, and whether each position counts."""
    xp = output.xp
    labels = xp.cast(labels, "float32")
    if len(labels.shape) == len(output.scores.shape):
        if labels.shape[-1] is None:
            raise ValueError("The labels' last axis has an unknown length. Give it a fixed one.")
        if labels.shape[-1] > 1:
            return labels, xp.ones_like(labels[..., 0], dtype="bool")
        labels = labels[..., 0]
    counted = labels != PADDING_LABEL
    if ignore_label is not None:
        counted = xp.logical_and(counted, labels != ignore_label)
    labels = xp.where(counted, labels, 0.0)
    if output.classes == 1:
        return xp.stack([1 - labels, labels], axis=-1), counted
    return xp.one_hot(xp.cast(labels, "int32"), output.classes, dtype="float32"), counted


def class_probabilities(output: Output) -> Tensor:
    if output.classes > 1:
        return output.softmax()
    positive = output.sigmoid()
    return output.xp.concatenate([1 - positive, positive], axis=-1)


def highest_decides(columns: int, threshold: float) -> bool:
    return columns > 2 or (columns == 2 and threshold == 0.5)


def predicted_classes(output: Output, threshold: float) -> Tensor:
    """The predictions, one-hot, with two columns for a binary output."""
    xp = output.xp
    if highest_decides(output.classes, threshold):
        return xp.one_hot(xp.argmax(output.scores, axis=-1), output.classes, dtype="float32")
    positive = xp.cast(output.second_above(threshold), "float32")
    return xp.concatenate([1 - positive, positive], axis=-1)


def read_classes(
    labels: np.ndarray, shape: tuple[Any, ...], ignore_label: int | None, soft: bool
) -> np.ndarray:
    """Checks labels against an output's `shape`, and returns class numbers."""
    labels = as_numbers(labels)
    classes = max(shape[-1], 2)
    positions = shape[1:-1]
    if fits(labels.shape[1:], (*positions, 1)):
        labels = labels[..., 0]
    elif fits(labels.shape[1:], (*positions, classes)):
        return _from_one_hot(labels, soft)
    elif not fits(labels.shape[1:], positions):
        raise ValueError(
            f"`y` has rows of shape {labels.shape[1:]}, but the model's output has {shape[1:]}. "
            f"Pass class numbers with rows of shape {positions}, or one-hot labels with "
            f"{classes} columns."
        )
    valid = (labels >= 0) & (labels <= classes - 1)
    if not (soft and shape[-1] == 1):
        valid &= labels == np.floor(labels)
    if ignore_label is not None:
        labels = np.where(labels == PADDING_LABEL, ignore_label, labels)
        valid |= labels == ignore_label
    if not valid.all():
        raise ValueError(
            f"`y` holds the label {labels[~valid][0]:g}, but the model has {classes} classes, so "
            f"labels must be whole numbers from 0 to {classes - 1}. Renumber them, list the "
            "classes in the order of the model's outputs as `class_names=`, or name a padding "
            "label with `loss=kpb.losses.ZeroOne(ignore_label=...)`. For regression, pass "
            "`loss=kpb.losses.SquaredError(low, high)`, or another loss for numbers."
        )
    return labels


def read_columns(y: np.ndarray, shape: tuple[Any, ...]) -> np.ndarray:
    """A target for each column of an output. For a single column, `y` may lack that axis."""
    y = as_numbers(y)
    if shape[-1] == 1 and y.ndim == len(shape) - 1:
        y = y[..., None]
    if not fits(y.shape[1:], shape[1:]):
        raise ValueError(
            f"`y` has rows of shape {y.shape[1:]}, but the model's output has {shape[1:]}. Pass "
            "one target for each column."
        )
    return y


def as_numbers(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "OSU":
        raise ValueError(
            "`y` holds text. Number the classes from 0, in the order of the model's outputs."
        )
    return labels.astype(np.float64 if labels.dtype.itemsize > 4 else np.float32)


def fits(shape: tuple[int, ...], expected: tuple[Any, ...]) -> bool:
    """Compares shapes, where None in `expected` stands for any length."""
    return len(shape) == len(expected) and all(
        want in (None, have) for have, want in zip(shape, expected, strict=True)
    )


def _from_one_hot(labels: np.ndarray, soft: bool) -> np.ndarray:
    is_binary = ((labels == 0) | (labels == 1)).all()
    sums_to_one = np.allclose(labels.sum(axis=-1), 1, atol=1e-2) and labels.min() >= 0
    if is_binary and not sums_to_one:
        raise ValueError(
            "`y` has rows with several classes or none, so it is not one-hot. For multi-label "
            "data pass `loss=kpb.losses.MultiLabelError()`."
        )
    if not (is_binary or (soft and sums_to_one)):
        raise ValueError(
            "`y` has one column per class, but its values are not all 0 or 1, so the true class "
            "is ambiguous. Pass the labels without smoothing or mixing."
        )
    return labels.argmax(axis=-1)
