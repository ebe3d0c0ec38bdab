"""Losses for real-valued outputs. An example's columns and positions are averaged."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes._support.namespaces import NUMPY, namespace_of
from keras_pacbayes.losses import base, labels
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues

Limit = float | Sequence[float]


class RegressionLoss(BoundedLoss):
    reads_probabilities = False

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        return labels.read_columns(y, shape)

    def rows(self, y: Tensor, output: Output) -> RowValues:
        values = base.nan_as_error(self._positions(*aligned(y, output)), output)
        return base.within_rows(values, base.position_weights(output.xp.ones_like(values), output))

    def get_config(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "ignore_label"}

    @abc.abstractmethod
    def _positions(self, y: Tensor, predicted: Tensor, xp: Namespace) -> Tensor:
        """The loss in [0, 1] over the last axis."""


class _InRange(RegressionLoss):
    power: int
    alters_outputs = True

    def __init__(self, low: Limit, high: Limit) -> None:
        super().__init__()
        try:
            ends = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
        except (TypeError, ValueError):
            ends = (np.zeros((0, 0)),) * 2
        if ends[0].ndim > 1 or not ends[0].size:
            raise ValueError("`low` and `high` must be numbers, or lists with one for each column.")
        for pair in zip(ends[0].flat, ends[1].flat, strict=True):
            validate.interval("low, high", tuple(map(float, pair)))
        self.low, self.high = ends[0].tolist(), ends[1].tolist()

    def scale(self, classes: int) -> float:
        return float(np.mean(np.subtract(self.high, self.low) ** self.power))

    def as_deployed(self, scores: Tensor, from_logits: bool) -> Tensor:
        low, high = (np.asarray(end, np.float32) for end in (self.low, self.high))
        xp = namespace_of(scores)
        return xp.minimum(xp.maximum(scores, low), high)

    def guessing_risk(self) -> float:
        return self.scale(1) / 2**self.power

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        if np.size(self.low) not in (1, shape[-1]):
            raise ValueError(f"`low` has {np.size(self.low)} entries for {shape[-1]} columns.")
        y = labels.read_columns(y, shape)
        outside = (y < np.asarray(self.low, y.dtype)) | (y > np.asarray(self.high, y.dtype))
        if outside.any():
            raise ValueError(
                f"`y` holds {y[outside][0]:g}, outside the declared range from {self.low} to "
                f"{self.high}. Declare one that all future targets lie in, or clip the targets."
            )
        return y

    def definition(self, classes: int) -> str:
        averaged = " The columns are averaged." if classes > 1 else ""
        return (
            f"Predictions are clipped to the range from {self.low} to {self.high}, in which all "
            f"future targets must lie.{averaged}"
        )

    def _positions(self, y: Tensor, predicted: Tensor, xp: Namespace) -> Tensor:
        dtype = np.float64 if xp is NUMPY else np.float32
        low, high = (xp.array(np.asarray(end, dtype)) for end in (self.low, self.high))
        clipped = xp.minimum(xp.maximum(predicted, low), high)
        if xp is not NUMPY:  # The same value, with a gradient that pulls back what is out of range.
            clipped = xp.stop_gradient(clipped) + (predicted - xp.stop_gradient(predicted))
        errors = xp.abs(clipped - y) / self.scale(1) ** (1 / self.power)
        values = xp.mean(errors * errors if self.power == 2 else errors, axis=-1)
        return np.minimum(values, 1.0) if xp is NUMPY else values


class SquaredError(_InRange):
    """The squared error of predictions clipped to a range that holds every target.

    Args:
        low: the lowest possible target, or one for each column. Fix it before seeing the rows.
        high: the highest.
    """

    name = "squared_error"
    noun = "mean squared error, with predictions clipped,"
    power = 2


class AbsoluteError(_InRange):
    """The absolute error of predictions clipped to a range that holds every target.

    Args:
        low: as for `SquaredError`.
        high: as for `SquaredError`.
    """

    name = "absolute_error"
    noun = "mean absolute error, with predictions clipped,"
    power = 1


class OutsideTolerance(RegressionLoss):
    """Whether any column misses its target by more than `tolerance`. It needs no range.

    Training uses miss / (miss + tolerance) in its place.

    Args:
        tolerance: the largest miss that is no error, in the targets' units.
    """

    name = "outside_tolerance"
    is_event = is_rate = True

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self.tolerance = validate.positive("tolerance", tolerance)

    @property
    def noun(self) -> str:
        return f"chance of missing by more than {self.tolerance:g}"

    def definition(self, classes: int) -> str:
        return "A prediction misses if any of its columns does." if classes > 1 else ""

    def surrogate(self) -> BoundedLoss:
        return _SmoothMiss(self.tolerance)

    def _positions(self, y: Tensor, predicted: Tensor, xp: Namespace) -> Tensor:
        return xp.any(xp.abs(predicted - y) > self.tolerance, axis=-1)


class _SmoothMiss(OutsideTolerance):
    def _positions(self, y: Tensor, predicted: Tensor, xp: Namespace) -> Tensor:
        miss = xp.abs(predicted - y)
        return xp.mean(miss / (miss + self.tolerance), axis=-1)


def aligned(y: Tensor, output: Output) -> tuple[Tensor, Tensor, Namespace]:
    """Targets and predictions. Outside training they are float64, or rounding could hide errors."""
    xp = output.xp
    dtype = "float64" if xp is NUMPY else "float32"
    return base.padded(xp.cast(y, dtype), output.scores), xp.cast(output.scores, dtype), xp
