"""What all built-in losses share: reading outputs and labels, and averaging within an example."""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.data.classes import PADDING_LABEL
from keras_pacbayes.data.nests import namespace_of

LARGEST_DEFAULT_FLOOR = 0.1


class Output(NamedTuple):
    """One output of a model, with classes on the last axis.

    Attributes:
        scores: logits or probabilities, shaped (rows, ..., classes). They are float32, unless they
            came as a NumPy array that float32 would round.
        weights: optional weights shaped (rows, ...), which are 0 at masked positions.
    """

    scores: Tensor
    from_logits: bool
    weights: Tensor | None = None

    @property
    def xp(self) -> Namespace:
        return namespace_of(self.scores)

    @property
    def classes(self) -> int:
        return int(self.scores.shape[-1])

    def sigmoid(self) -> Tensor:
        xp = self.xp
        return xp.sigmoid(self.scores) if self.from_logits else xp.clip(self.scores, 0.0, 1.0)

    def softmax(self) -> Tensor:
        xp = self.xp
        if self.from_logits:
            return xp.softmax(self.scores, axis=-1)
        return self.scores / xp.maximum(xp.sum(self.scores, axis=-1, keepdims=True), 1e-30)

    def above(self, threshold: float) -> Tensor:
        """Whether each probability exceeds `threshold`."""
        cut = math.log(threshold / (1 - threshold)) if self.from_logits else threshold
        return self.scores > cut

    def second_above(self, threshold: float) -> Tensor:
        """Of one column or two, whether the second class's probability exceeds `threshold`."""
        second = self.scores[..., -1:]
        if self.classes > 1 and self.from_logits:
            second = second - self.scores[..., :1]
        return self._replace(scores=second).above(threshold)


class RowValues(NamedTuple):
    """Each example's loss, and its weight: the share of its positions that count."""

    values: Tensor
    weights: Tensor


class BoundedLoss(abc.ABC):
    """A loss for one output, divided by its `scale`. Positions are averaged within an example."""

    name: str
    reads_probabilities = True
    needs_distribution = False

    is_event = False
    """Whether it is 0 or 1 at each position."""

    is_rate = False
    """Whether a statement gives it as a percentage."""

    alters_outputs = False
    """Whether it scores `as_deployed` outputs rather than the network's own."""

    def __init__(self, ignore_label: int | None = None) -> None:
        if ignore_label is not None:
            ignore_label = checks.integer("ignore_label", ignore_label, minimum=-(2**24))
        self.ignore_label = ignore_label

    @property
    @abc.abstractmethod
    def noun(self) -> str:
        """Completes "the model's ... on new data"."""

    @abc.abstractmethod
    def rows(self, y: Tensor, output: Output) -> RowValues: ...

    @abc.abstractmethod
    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        """Checks labels against an output's `shape`, and returns them in a canonical format.

        With `soft`, class probabilities pass too, as training allows.
        """

    @abc.abstractmethod
    def definition(self, classes: int) -> str:
        """Says in a sentence what is counted."""

    def scale(self, classes: int) -> float:
        """The largest value in the loss's own units. If it is infinite, nothing is divided."""
        return 1.0

    def guessing_risk(self) -> float | None:
        """A risk, in the loss's own units, that a constant prediction is sure not to exceed."""
        return None

    def as_deployed(self, scores: Tensor, from_logits: bool) -> Tensor:
        """The outputs that the loss is of. Logits stay logits."""
        return scores

    def surrogate(self) -> "BoundedLoss":
        """The differentiable loss to train on."""
        return self

    def target(self) -> "BoundedLoss":
        """The loss that training on this one is meant to lower."""
        return self

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BoundedLoss":
        return cls(**config)

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.get_config().items())
        return f"{type(self).__name__}({settings})"


def position_weights(counted: Tensor, output: Output) -> Tensor:
    """The output's weights, set to 0 where the label is to be ignored."""
    weights = output.xp.cast(counted, "float32")
    return weights if output.weights is None else weights * padded(output.weights, weights)


def padded(tensor: Tensor, like: Tensor) -> Tensor:
    """Appends axes of length 1 until `tensor` has the rank of `like`."""
    return tensor[(..., *[None] * (len(like.shape) - len(tensor.shape)))]


def within_rows(values: Tensor, weights: Tensor) -> RowValues:
    """The weighted mean over each example's positions."""
    axes = tuple(range(1, len(values.shape)))
    if not axes:
        return RowValues(values, weights)
    xp = namespace_of(values)
    total = xp.sum(xp.where(weights > 0, values, 0.0) * weights, axis=axes)
    count = xp.sum(weights, axis=axes)
    return RowValues(total / xp.where(count > 0, count, 1.0), xp.mean(weights, axis=axes))


def nan_as_error(errors: Tensor, output: Output) -> Tensor:
    """Position-wise `errors` as floats. A NaN score is a wrong prediction whatever it decides."""
    xp = output.xp
    invalid = xp.any(xp.isnan(output.scores), axis=-1)
    return xp.where(invalid, 1.0, xp.cast(errors, "float32"))


def floored_log_loss(probability: Tensor, floor: float) -> Tensor:
    """-log(probability), smoothly bounded and scaled to [0, 1]. Clipping would stop gradients."""
    xp = namespace_of(probability)
    return xp.clip(xp.log(floor + (1 - floor) * probability) / math.log(floor), 0.0, 1.0)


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


def read_classes(
    labels: np.ndarray, shape: tuple[Any, ...], ignore_label: int | None, soft: bool
) -> np.ndarray:
    """Checks labels against an output's `shape`, and returns class numbers."""
    labels = _as_floats(labels)
    classes = max(shape[-1], 2)
    positions = shape[1:-1]
    if _fits(labels.shape[1:], (*positions, 1)):
        labels = labels[..., 0]
    elif _fits(labels.shape[1:], (*positions, classes)):
        return _from_one_hot(labels, soft)
    elif not _fits(labels.shape[1:], positions):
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
    y = _as_floats(y)
    if shape[-1] == 1 and y.ndim == len(shape) - 1:
        y = y[..., None]
    if not _fits(y.shape[1:], shape[1:]):
        raise ValueError(
            f"`y` has rows of shape {y.shape[1:]}, but the model's output has {shape[1:]}. Pass "
            "one target for each column."
        )
    return y


def _as_floats(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "OSU":
        raise ValueError(
            "`y` holds text. Number the classes from 0, in the order of the model's outputs."
        )
    return labels.astype(np.float64 if labels.dtype.itemsize > 4 else np.float32)


def _fits(shape: tuple[int, ...], expected: tuple[Any, ...]) -> bool:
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
