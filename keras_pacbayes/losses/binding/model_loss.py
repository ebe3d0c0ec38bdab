"""A loss over all the outputs of a model, and how one output is read."""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.namespaces import NUMPY, namespace_of
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues, padded

Masks = Mapping[int, Tensor]
Shapes = Sequence[tuple[Any, ...]]


class ScoredOutput(NamedTuple):
    """The built-in loss of one output, which has a flat position and a name."""

    position: int
    output: str
    from_logits: bool
    loss: BoundedLoss


class ModelLoss(abc.ABC):
    """One loss per example, from all of a model's outputs, divided by its `unit`.

    Attributes:
        shapes: those of the outputs, after `bind`. None stands for a length that may vary.
        cuts_any_score: whether a threshold applies to a linear output as it is.
    """

    name: str
    noun: str
    is_bounded = True
    shapes: Shapes = ()
    cuts_any_score = False

    def bind(self, shapes: Shapes) -> Self:
        bound = copy.copy(self)
        bound.shapes = shapes
        return bound

    @property
    def unit(self) -> float:
        """The largest value in the loss's own units, or 1 if there is none."""
        return 1.0

    def is_smooth(self) -> bool:
        return all(part.loss.surrogate() is part.loss for part in self.parts())

    @abc.abstractmethod
    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        """The differentiable computation, with no checks on the values."""

    @abc.abstractmethod
    def read_labels(self, y: Nest, soft: bool = False) -> Nest:
        """Checks labels against the outputs' shapes, and returns them in a canonical format."""

    @abc.abstractmethod
    def definition(self) -> str: ...

    def parts(self) -> list[ScoredOutput]:
        """Empty for a user's function."""
        return []

    def is_zero_or_one(self) -> bool:
        """Whether no example can have any other loss."""
        is_event = any(part.loss.is_event for part in self.parts())
        return is_event and len(self.shapes) == 1 and len(self.shapes[0]) <= 2

    def skipping_padding(self) -> "ModelLoss":
        """The same loss for a language model, whose labels may be `PADDING_LABEL`."""
        return self

    def surrogate(self) -> "ModelLoss":
        return self

    def target(self) -> "ModelLoss":
        return self

    def measure(
        self, y: Nest, outputs: Nest, masks: Masks, allow_unscored: bool = False
    ) -> np.ndarray:
        """Each row's loss in float64, checked to lie in its range. A bounded NaN counts as 1."""
        with np.errstate(all="ignore"):  # NaN and infinity are dealt with below.
            found = self.rows(y, outputs, masks)
        values, weights = (np.asarray(part, np.float64) for part in found)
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


def as_output(
    scores: Tensor, from_logits: bool, mask: Tensor = None, sample_weight: Tensor = None
) -> Output:
    if len(scores.shape) == 1:
        scores = scores[:, None]
    xp = namespace_of(scores)
    is_wide = xp is NUMPY and (scores.dtype.kind in "iu" or scores.dtype.itemsize > 4)
    scores = xp.cast(scores, "float64" if is_wide else "float32")
    weights = None
    for factor in (mask, sample_weight):
        if factor is not None:
            factor = xp.cast(factor, "float32")
            if len(factor.shape) == len(scores.shape):
                factor = xp.mean(factor, axis=-1)
            factor = padded(factor, scores[..., 0])
            weights = factor if weights is None else weights * factor
    return Output(scores, from_logits, weights)
