"""Losses for outputs that choose one class."""

from typing import Any

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.losses import base, labels
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues


class ClassLoss(BoundedLoss):
    """A loss whose labels are class numbers or one-hot rows."""

    needs_distribution = True

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        return labels.read_classes(y, shape, self.ignore_label, soft)

    def rows(self, y: Tensor, output: Output) -> RowValues:
        targets, counted = labels.class_targets(y, output, self.ignore_label)
        values = self._positions(targets, output)
        return base.within_rows(values, base.position_weights(counted, output))

    def _positions(self, targets: Tensor, output: Output) -> Tensor:
        """The loss at each position, from one-hot targets. By default, the share that is wrong."""
        xp = output.xp
        right = xp.sum(targets * self._predicted(output), axis=-1)
        return base.nan_as_error(xp.clip(1 - right, 0.0, 1.0), output)

    def _predicted(self, output: Output) -> Tensor:
        return labels.class_probabilities(output)


class DecisionLoss(ClassLoss):
    """A loss on the predicted class, which for two classes depends on a threshold."""

    needs_distribution = False

    def __init__(self, threshold: float = 0.5, ignore_label: int | None = None) -> None:
        super().__init__(ignore_label)
        self.threshold = validate.fraction("threshold", threshold, 0.5)

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        if shape[-1] > 2 and self.threshold != 0.5:
            raise ValueError(
                f"`threshold` applies to two classes, and this output has {shape[-1]} "
                "columns, of which the largest decides. Remove it, or use `MultiLabelError`."
            )
        return super().read_labels(y, shape, soft)

    def _predicted(self, output: Output) -> Tensor:
        return labels.predicted_classes(output, self.threshold)

    def decision_rule(self, classes: int) -> str:
        if labels.highest_decides(classes, self.threshold):
            return "The prediction is the class with the highest score."
        return f"The prediction is 1 where its probability exceeds {self.threshold:g}."


class ZeroOne(DecisionLoss):
    """The error rate. Training uses `BoundedCrossEntropy` in its place.

    Args:
        threshold: of two classes, the probability above which it predicts the second.
        ignore_label: a label whose pixels or tokens do not count.
    """

    name = "zero_one"
    is_event = is_rate = True
    noun = "error rate"

    def definition(self, classes: int) -> str:
        return self.decision_rule(classes)

    def surrogate(self) -> BoundedLoss:
        return BoundedCrossEntropy(ignore_label=self.ignore_label)


class BoundedCrossEntropy(ClassLoss):
    """log(floor + (1 - floor) p) / log(floor), where p is the true class's probability.

    Args:
        floor: a smaller one is closer to cross-entropy, but shrinks the loss next to the KL. The
            default is half of chance level, and at most 0.1.
        ignore_label: a label whose pixels or tokens do not count.
    """

    name = "bounded_cross_entropy"
    noun = "mean bounded cross-entropy"

    def __init__(self, floor: float | None = None, ignore_label: int | None = None) -> None:
        super().__init__(ignore_label)
        self.floor = None if floor is None else validate.fraction("floor", floor, 0.05)

    def _positions(self, targets: Tensor, output: Output) -> Tensor:
        each = base.floored_log_loss(self._predicted(output), self._floor(output.classes))
        return output.xp.sum(targets * each, axis=-1)

    def definition(self, classes: int) -> str:
        return (
            "The loss is log(f + (1 - f) p) / log(f), for the true class's probability p and "
            f"f = {self._floor(classes):g}. It is not the error rate."
        )

    def target(self) -> BoundedLoss:
        return ZeroOne(ignore_label=self.ignore_label)

    def _floor(self, classes: int) -> float:
        return self.floor or min(base.LARGEST_DEFAULT_FLOOR, 0.5 / classes)


class ExpectedError(ClassLoss):
    """One minus the true class's probability. It underlies Eq. 4 for the confidence score.

    Args:
        ignore_label: a label whose pixels or tokens do not count.
    """

    name = "expected_error"
    is_rate = True
    noun = "mean probability on wrong classes"

    def definition(self, classes: int) -> str:
        return "The loss is 1 - p, for the true class's probability p."

    def surrogate(self) -> BoundedLoss:
        return BoundedCrossEntropy(ignore_label=self.ignore_label)
