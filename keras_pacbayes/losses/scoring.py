"""Bounded losses on class probabilities and on costs, in their own units."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes._support.namespaces import namespace_of
from keras_pacbayes.losses import base, labels
from keras_pacbayes.losses.base import BoundedLoss, Output
from keras_pacbayes.losses.classification import ClassLoss, DecisionLoss


class Brier(ClassLoss):
    """The squared distance from the probabilities to the one-hot label.

    It is at most 2, or at most 1 for a single binary output, where it is (p - y)^2.

    Args:
        ignore_label: a label whose pixels or tokens do not count.
    """

    name = "brier"
    noun = "Brier score"

    def scale(self, classes: int) -> float:
        return 1.0 if classes == 1 else 2.0

    def _positions(self, targets: Tensor, output: Output) -> Tensor:
        xp = output.xp
        values = xp.sum(xp.square(self._predicted(output) - targets), axis=-1) / 2
        return base.nan_as_error(values, output)

    def definition(self, classes: int) -> str:
        return (
            f"The loss is {'(p - y)^2' if classes == 1 else 'the sum of (p - y)^2 over classes'}."
        )


class FlooredCrossEntropy(ClassLoss):
    """The cross-entropy, in nats, of (1 - smoothing) p + smoothing / classes.

    `export` builds that floor into the model.

    Args:
        smoothing: a smaller one changes the probabilities less, and loosens the bound.
        ignore_label: a label whose pixels or tokens do not count.
    """

    name = "floored_cross_entropy"
    noun = "cross-entropy, with probabilities floored,"
    alters_outputs = True

    def __init__(self, smoothing: float = 0.01, ignore_label: int | None = None) -> None:
        super().__init__(ignore_label)
        self.smoothing = validate.fraction("smoothing", smoothing, 0.01)

    def scale(self, classes: int) -> float:
        return math.log(max(classes, 2) / self.smoothing)

    def as_deployed(self, scores: Tensor, from_logits: bool) -> Tensor:
        is_binary = len(scores.shape) == 1 or scores.shape[-1] == 1
        xp, output = namespace_of(scores), Output(scores, from_logits)
        floor = self.smoothing / (2 if is_binary else output.classes)
        floored = (1 - self.smoothing) * (
            output.sigmoid() if is_binary else output.softmax()
        ) + floor
        if not from_logits:
            return floored
        if not is_binary:
            return xp.log(floored)
        # Unlike 1 - floored, this keeps its precision under a small floor.
        return xp.log(floored) - xp.log((1 - self.smoothing) * xp.sigmoid(-scores) + floor)

    def _positions(self, targets: Tensor, output: Output) -> Tensor:
        xp = output.xp
        floor = self.smoothing / max(output.classes, 2)
        floored = (1 - self.smoothing) * self._predicted(output) + floor
        values = xp.clip(xp.sum(targets * xp.log(floored), axis=-1) / math.log(floor), 0.0, 1.0)
        return base.nan_as_error(values, output)

    def definition(self, classes: int) -> str:
        return (
            f"The loss is -log({1 - self.smoothing:g} p + {self.smoothing:g} / {max(classes, 2)}) "
            "in nats, for the true class's probability p."
        )


class Cost(DecisionLoss):
    """The cost of the predicted class. Training uses its expectation under the probabilities.

    Args:
        costs: `costs[true][predicted]`, none negative. Fix them before seeing the rows.
        threshold: of two classes, the probability above which it predicts the second.
        ignore_label: a label whose pixels or tokens do not count.
    """

    name = "cost"
    noun = "mean cost"

    def __init__(
        self,
        costs: Sequence[Sequence[float]],
        threshold: float = 0.5,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(threshold, ignore_label)
        try:
            matrix = np.asarray(costs, float)
        except (TypeError, ValueError):
            matrix = np.zeros(1)
        is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 1
        if not (is_square and matrix.min() >= 0 and 0 < matrix.max() < math.inf):
            raise ValueError(
                "`costs` must be a square table of finite numbers, none negative and not all 0, "
                f"with a row for each true class. Received: {costs!r}"
            )
        self.costs = matrix.tolist()

    def scale(self, classes: int) -> float:
        return float(np.max(self.costs))

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        if len(self.costs) != max(shape[-1], 2):
            raise ValueError(f"`costs` has {len(self.costs)} rows for {max(shape[-1], 2)} classes.")
        return super().read_labels(y, shape, soft)

    def _positions(self, targets: Tensor, output: Output) -> Tensor:
        xp = output.xp
        table = np.float32(np.divide(self.costs, np.max(self.costs)))
        costs = xp.matmul(targets, xp.array(table))
        return base.nan_as_error(xp.sum(costs * self._predicted(output), axis=-1), output)

    def definition(self, classes: int) -> str:
        return f"{self.decision_rule(classes)} The costs, by true class, are {self.costs}."

    def surrogate(self) -> BoundedLoss:
        return _ExpectedCost(self.costs, ignore_label=self.ignore_label)


class _ExpectedCost(Cost):
    def _predicted(self, output: Output) -> Tensor:
        return labels.class_probabilities(output)
