"""A loss over all the outputs of a model, and how one output is read."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_pacbayes._typing import Nest, Tensor
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues, padded
from keras_pacbayes.losses.classification import (
    ZeroOne,
)
from keras_pacbayes.losses.regression import OutsideTolerance

Masks = Mapping[int, Tensor]
Shapes = Sequence[tuple[Any, ...]]


class Part(NamedTuple):
    """The built-in loss of one output, which has a flat position and a name."""

    position: int
    output: str
    from_logits: bool
    loss: BoundedLoss


class ModelLoss(abc.ABC):
    """One loss per example, from all of a model's outputs, divided by its `unit`."""

    name: str
    noun: str
    is_bounded = True

    def scale(self, shapes: Shapes) -> float:
        """The largest value in the loss's own units."""
        return 1.0 if self.is_bounded else math.inf

    def unit(self, shapes: Shapes) -> float:
        return self.scale(shapes) if self.is_bounded else 1.0

    def is_smooth(self) -> bool:
        return all(part.loss.surrogate() is part.loss for part in self.parts())

    @abc.abstractmethod
    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        """The differentiable computation, with no checks on the values."""

    @abc.abstractmethod
    def read_labels(self, y: Nest, shapes: Shapes, soft: bool = False) -> Nest:
        """Checks labels against the outputs' shapes, and returns them in a canonical format."""

    @abc.abstractmethod
    def definition(self, shapes: Shapes) -> str: ...

    def parts(self) -> list[Part]:
        """Empty for a user's function."""
        return []

    def is_zero_or_one(self, shapes: Shapes) -> bool:
        """Whether no example can have any other loss."""
        is_event = self.name in (ZeroOne.name, OutsideTolerance.name)
        return is_event and len(shapes) == 1 and len(shapes[0]) <= 2

    def surrogate(self) -> "ModelLoss":
        return self

    def target(self) -> "ModelLoss":
        return self

    def measure(
        self, y: Nest, outputs: Nest, masks: Masks, allow_unscored: bool = False
    ) -> np.ndarray:
        """Each row's loss in float64, checked to lie in its range. A bounded NaN counts as 1."""
        values, weights = (np.asarray(part, np.float64) for part in self.rows(y, outputs, masks))
        if not allow_unscored and (weights <= 0).any():
            raise ValueError(
                "An example has nothing to score: all of its labels are ignored or masked. "
                "Counting it as correct would understate the error, so remove such examples."
            )
        if not self.is_bounded:
            if not (np.isfinite(values).all() and values.min() >= -1e-6):
                raise ValueError(
                    "An unbounded `loss` must be finite and not negative, but gave values from "
                    f"{values.min():g} to {values.max():g}. For cross-entropy, output logits."
                )
            return np.maximum(values, 0.0)
        values = np.where(np.isnan(values), 1.0, values)
        if values.min() < -1e-6 or values.max() > 1 + 1e-6:
            raise ValueError(
                f"`loss` must lie in [0, 1] for every example, but gave values from "
                f"{values.min():g} to {values.max():g}. Rescale or clip it, by constants chosen "
                "in advance."
            )
        return np.clip(values, 0.0, 1.0)


def with_class_axis(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*shape, 1) if len(shape) == 1 else shape


def as_output(scores: Tensor, from_logits: bool, mask: Tensor, sample_weight: Tensor) -> Output:
    if len(scores.shape) == 1:
        scores = scores[:, None]
    exact = scores.astype(np.float64) if isinstance(scores, np.ndarray) else None
    scores = ops.cast(scores, "float32")
    weights = None
    for factor in (mask, sample_weight):
        if factor is not None:
            factor = ops.cast(factor, "float32")
            if len(factor.shape) == len(scores.shape):
                factor = ops.mean(factor, axis=-1)
            factor = padded(factor, scores[..., 0])
            weights = factor if weights is None else weights * factor
    return Output(scores, from_logits, weights, exact)
