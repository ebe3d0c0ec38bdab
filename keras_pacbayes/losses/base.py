"""What all built-in losses share: reading an output, and averaging within an example."""

import abc
import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor

LARGEST_DEFAULT_FLOOR = 0.1


class Output(NamedTuple):
    """One output of a model, with classes on the last axis.

    Attributes:
        scores: float32 logits or probabilities, shaped (rows, ..., classes).
        weights: optional weights shaped (rows, ...), which are 0 at masked positions.
        exact: the scores in float64, where they came as a NumPy array.
        is_double: whether they came in float64, so that float32 could change a decision.
    """

    scores: Tensor
    from_logits: bool
    weights: Tensor | None = None
    exact: np.ndarray | None = None
    is_double: bool = False

    @property
    def classes(self) -> int:
        return int(self.scores.shape[-1])

    def sigmoid(self) -> Tensor:
        return ops.sigmoid(self.scores) if self.from_logits else ops.clip(self.scores, 0.0, 1.0)

    def softmax(self) -> Tensor:
        if self.from_logits:
            return ops.softmax(self.scores)
        return self.scores / ops.maximum(ops.sum(self.scores, axis=-1, keepdims=True), 1e-30)

    def above(self, threshold: float) -> Tensor:
        """Whether each probability exceeds `threshold`."""
        cut = math.log(threshold / (1 - threshold)) if self.from_logits else threshold
        scores: Tensor = self.exact if self.is_double else self.scores
        return scores > cut

    def second_above(self, threshold: float) -> Tensor:
        """Of one column or two, whether the second class's probability exceeds `threshold`."""
        if self.classes == 1:
            return self.above(threshold)

        def second(scores: Tensor) -> Tensor:
            return scores[..., 1:] - scores[..., :1] if self.from_logits else scores[..., 1:]

        exact = None if self.exact is None else second(self.exact)
        return self._replace(scores=second(self.scores), exact=exact).above(threshold)

    def highest(self) -> Tensor:
        """The class with the highest score."""
        if self.is_double and self.exact is not None:
            return self.exact.argmax(axis=-1)
        return ops.argmax(self.scores, axis=-1)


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
            ignore_label = validate.integer("ignore_label", ignore_label, minimum=-(2**24))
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
    weights = ops.cast(counted, "float32")
    return weights if output.weights is None else weights * padded(output.weights, weights)


def padded(tensor: Tensor, like: Tensor) -> Tensor:
    """Appends axes of length 1 until `tensor` has the rank of `like`."""
    return tensor[(..., *[None] * (len(like.shape) - len(tensor.shape)))]


def within_rows(values: Tensor, weights: Tensor) -> RowValues:
    """The weighted mean over each example's positions."""
    axes = tuple(range(1, len(values.shape)))
    if not axes:
        return RowValues(values, weights)
    total = ops.sum(ops.where(weights > 0, values, 0.0) * weights, axis=axes)
    count = ops.sum(weights, axis=axes)
    return RowValues(total / ops.where(count > 0, count, 1.0), ops.mean(weights, axis=axes))


def nan_as_error(errors: Tensor, output: Output) -> Tensor:
    """Position-wise `errors` as floats. A NaN score is a wrong prediction whatever it decides."""
    invalid = ops.any(ops.isnan(output.scores), axis=-1)
    return ops.where(invalid, 1.0, ops.cast(errors, "float32"))


def floored_log_loss(probability: Tensor, floor: float) -> Tensor:
    """-log(probability), smoothly bounded and scaled to [0, 1]. Clipping would stop gradients."""
    return ops.clip(ops.log(floor + (1 - floor) * probability) / math.log(floor), 0.0, 1.0)
