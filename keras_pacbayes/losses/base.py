"""What all built-in losses share: reading an output, and averaging within an example."""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes._support.namespaces import namespace_of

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
