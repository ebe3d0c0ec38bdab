"""Losses for real-valued outputs, and losses with no upper limit."""

import abc
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Namespace, Nest, Tensor, is_keras_loss
from keras_pacbayes.data.nests import NUMPY, namespace_of
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses import base
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues

Limit = float | Sequence[float]

_NOUNS = {
    "squared_error": "mean squared error",
    "absolute_error": "mean absolute error",
    "cross_entropy": "cross-entropy",
}

NEEDS_CHERNOFF = (
    "An unbounded loss has no bound without an assumption. Use `certify` with "
    '`method="chernoff"`, or `PacBayesLoss` with `objective="chernoff"`, and a `cumulant=` from '
    "`kpb.chernoff`. `SquaredError(low, high)` and `FlooredCrossEntropy` need no assumption."
)


def mean_columns(outputs: int) -> int:
    """How many of a likelihood's outputs are means. They come first."""
    return outputs // 2


class RegressionLoss(BoundedLoss):
    reads_probabilities = False
    is_of_the_mean = False
    """Whether the outputs are a likelihood's means and scales, of which the means are scored."""

    def of_the_mean(self) -> "RegressionLoss":
        loss = copy.copy(self)
        loss.is_of_the_mean = True
        return loss

    def columns(self, outputs: int) -> int:
        """The number that are scored."""
        return mean_columns(outputs) if self.is_of_the_mean else outputs

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        return base.read_columns(y, (*shape[:-1], self.columns(shape[-1])))

    def rows(self, y: Tensor, output: Output) -> RowValues:
        output = output._replace(scores=output.scores[..., : self.columns(output.classes)])
        values = base.nan_as_error(self._positions(*_aligned(y, output)), output)
        return base.within_rows(values, base.position_weights(output.xp.ones_like(values), output))

    def get_config(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "ignore_label"}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RegressionLoss":
        loss = cls(**{key: value for key, value in config.items() if key != "is_of_the_mean"})
        return loss.of_the_mean() if config.get("is_of_the_mean") else loss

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
            checks.interval("low, high", tuple(map(float, pair)))
        self.low, self.high = ends[0].tolist(), ends[1].tolist()

    def scale(self, classes: int) -> float:
        return float(np.mean(np.subtract(self.high, self.low) ** self.power))

    def as_deployed(self, scores: Tensor, from_logits: bool) -> Tensor:
        low, high = (np.asarray(end, np.float32) for end in (self.low, self.high))
        xp = namespace_of(scores)
        if not self.is_of_the_mean:
            return xp.minimum(xp.maximum(scores, low), high)
        count = self.columns(scores.shape[-1])
        means = xp.minimum(xp.maximum(scores[..., :count], low), high)
        return xp.concatenate([means, scores[..., count:]], axis=-1)

    def guessing_risk(self) -> float:
        return self.scale(1) / 2**self.power

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        y = super().read_labels(y, shape, soft)
        if np.size(self.low) not in (1, y.shape[-1]):
            raise ValueError(f"`low` has {np.size(self.low)} entries for {y.shape[-1]} columns.")
        outside = (y < np.asarray(self.low, y.dtype)) | (y > np.asarray(self.high, y.dtype))
        if outside.any():
            raise ValueError(
                f"`y` holds {y[outside][0]:g}, outside the declared range from {self.low} to "
                f"{self.high}. Declare one that all future targets lie in, or clip the targets."
            )
        return y

    def definition(self, classes: int) -> str:
        averaged = " The columns are averaged." if self.columns(classes) > 1 else ""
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
        self.tolerance = checks.positive("tolerance", tolerance)

    @property
    def noun(self) -> str:
        return f"chance of missing by more than {self.tolerance:g}"

    def definition(self, classes: int) -> str:
        has_several = self.columns(classes) > 1
        return "A prediction misses if any of its columns does." if has_several else ""

    def surrogate(self) -> BoundedLoss:
        return _SmoothMiss.from_config(self.get_config())

    def _positions(self, y: Tensor, predicted: Tensor, xp: Namespace) -> Tensor:
        return xp.any(xp.abs(predicted - y) > self.tolerance, axis=-1)


class _SmoothMiss(OutsideTolerance):
    def _positions(self, y: Tensor, predicted: Tensor, xp: Namespace) -> Tensor:
        miss = xp.abs(predicted - y)
        return xp.mean(miss / (miss + self.tolerance), axis=-1)


class Unbounded:
    """A non-negative loss as it is, without clipping.

    Args:
        loss: "squared_error", "absolute_error", "cross_entropy", or a function (y_true, y_pred)
            that returns one non-negative value per example.
    """

    def __init__(self, loss: str | Callable[[Nest, Nest], Tensor]) -> None:
        if not is_function(loss):
            checks.choice("loss", loss, _NOUNS)
        self.loss = loss

    def get_config(self) -> dict[str, Any]:
        import keras

        return {"loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Unbounded":
        import keras

        return cls(keras.saving.deserialize_keras_object(config["loss"]))

    def __repr__(self) -> str:
        return f"Unbounded({self.loss!r})"


class RawLoss(BoundedLoss):
    """One of the named losses of `Unbounded`, for one output."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.name, self._kind = f"unbounded_{kind}", kind
        self.reads_probabilities = self.needs_distribution = kind == "cross_entropy"

    @property
    def noun(self) -> str:
        return _NOUNS[self._kind]

    def scale(self, classes: int) -> float:
        return math.inf

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        if self.reads_probabilities:
            return base.read_classes(y, shape, self.ignore_label, soft)
        return base.read_columns(y, shape)

    def rows(self, y: Tensor, output: Output) -> RowValues:
        xp = output.xp
        if self.reads_probabilities:
            targets, counted = base.class_targets(y, output, self.ignore_label)
            logs = _log_probabilities(output)
            values = -xp.sum(xp.where(targets > 0, logs, 0.0) * targets, axis=-1)
        else:
            y, predicted, _ = _aligned(y, output)
            errors = xp.abs(predicted - y)
            errors = errors * errors if self._kind == "squared_error" else errors
            values = xp.cast(xp.mean(errors, axis=-1), "float32")
            counted = xp.ones_like(values)
        return base.within_rows(values, base.position_weights(counted, output))

    def definition(self, classes: int) -> str:
        return "Nothing is clipped."


def is_function(loss: Any) -> bool:
    return callable(loss) and not isinstance(loss, type) and not is_keras_loss(loss)


def require_bounded(loss: Any) -> None:
    if isinstance(loss, Unbounded):
        raise CertificationError(NEEDS_CHERNOFF)


def _aligned(y: Tensor, output: Output) -> tuple[Tensor, Tensor, Namespace]:
    """Targets and predictions. Outside training they are float64, or rounding could hide errors."""
    xp = output.xp
    dtype = "float64" if xp is NUMPY else "float32"
    return base.padded(xp.cast(y, dtype), output.scores), xp.cast(output.scores, dtype), xp


def _log_probabilities(output: Output) -> Tensor:
    xp = output.xp
    if not output.from_logits:
        return xp.log(base.class_probabilities(output))
    if output.classes > 1:
        return xp.log_softmax(output.scores, axis=-1)
    return xp.log_sigmoid(xp.concatenate([-output.scores, output.scores], axis=-1))
