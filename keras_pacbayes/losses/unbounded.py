"""Losses with no upper limit, which only PAC-Bayes-Chernoff takes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.loaded import is_keras_loss
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses import base, labels
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues
from keras_pacbayes.losses.regression import aligned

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


class Unbounded:
    """A non-negative loss as it is, without clipping.

    Args:
        loss: "squared_error", "absolute_error", "cross_entropy", or a function (y_true, y_pred)
            that returns one non-negative value per example.
    """

    def __init__(self, loss: str | Callable[[Nest, Nest], Tensor]) -> None:
        if not is_function(loss):
            validate.choice("loss", loss, _NOUNS)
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
            return labels.read_classes(y, shape, self.ignore_label, soft)
        return labels.read_columns(y, shape)

    def rows(self, y: Tensor, output: Output) -> RowValues:
        xp = output.xp
        if self.reads_probabilities:
            targets, counted = labels.class_targets(y, output, self.ignore_label)
            logs = _log_probabilities(output)
            values = -xp.sum(xp.where(targets > 0, logs, 0.0) * targets, axis=-1)
        else:
            y, predicted, _ = aligned(y, output)
            errors = xp.abs(predicted - y)
            errors = errors * errors if self._kind == "squared_error" else errors
            values = xp.cast(xp.mean(errors, axis=-1), "float32")
            counted = xp.ones_like(values)
        return base.within_rows(values, base.position_weights(counted, output))

    def definition(self, classes: int) -> str:
        return "Nothing is clipped."


def _log_probabilities(output: Output) -> Tensor:
    xp = output.xp
    if not output.from_logits:
        return xp.log(labels.class_probabilities(output))
    if output.classes > 1:
        return xp.log_softmax(output.scores, axis=-1)
    return xp.log_sigmoid(xp.concatenate([-output.scores, output.scores], axis=-1))


def is_function(loss: Any) -> bool:
    return callable(loss) and not isinstance(loss, type) and not is_keras_loss(loss)


def require_bounded(loss: Any) -> None:
    if isinstance(loss, Unbounded):
        raise CertificationError(NEEDS_CHERNOFF)
