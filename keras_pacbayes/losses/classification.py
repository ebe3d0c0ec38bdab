"""Bounded losses for outputs that choose classes or labels, or give their probabilities."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Tensor
from keras_pacbayes.data.nests import namespace_of
from keras_pacbayes.losses import base
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues


class ClassLoss(BoundedLoss):
    """A loss whose labels are class numbers or one-hot rows."""

    needs_distribution = True

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        return base.read_classes(y, shape, self.ignore_label, soft)

    def rows(self, y: Tensor, output: Output) -> RowValues:
        targets, counted = base.class_targets(y, output, self.ignore_label)
        values = self._positions(targets, output)
        return base.within_rows(values, base.position_weights(counted, output))

    def _positions(self, targets: Tensor, output: Output) -> Tensor:
        """The loss at each position, from one-hot targets. By default, the share that is wrong."""
        xp = output.xp
        right = xp.sum(targets * self._predicted(output), axis=-1)
        return base.nan_as_error(xp.clip(1 - right, 0.0, 1.0), output)

    def _predicted(self, output: Output) -> Tensor:
        return base.class_probabilities(output)


class DecisionLoss(ClassLoss):
    """A loss on the predicted class, which for two classes depends on a threshold."""

    needs_distribution = False

    def __init__(self, threshold: float = 0.5, ignore_label: int | None = None) -> None:
        super().__init__(ignore_label)
        self.threshold = checks.fraction("threshold", threshold, 0.5)

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        if shape[-1] > 2 and self.threshold != 0.5:
            raise ValueError(
                f"`threshold` applies to two classes, and this output has {shape[-1]} "
                "columns, of which the largest decides. Remove it, or use `MultiLabelError`."
            )
        return super().read_labels(y, shape, soft)

    def decided(self, output: Output) -> Tensor:
        """The number of the predicted class at each position."""
        if base.highest_decides(output.classes, self.threshold):
            return output.xp.argmax(output.scores, axis=-1)
        return output.xp.cast(output.second_above(self.threshold)[..., 0], "int32")

    def _predicted(self, output: Output) -> Tensor:
        return output.xp.one_hot(self.decided(output), max(output.classes, 2), dtype="float32")

    def definition(self, classes: int) -> str:
        if base.highest_decides(classes, self.threshold):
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
        self.floor = None if floor is None else checks.fraction("floor", floor, 0.05)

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
        formula = "(p - y)^2" if classes == 1 else "the sum of (p - y)^2 over classes"
        return f"The loss is {formula}."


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
        self.smoothing = checks.fraction("smoothing", smoothing, 0.01)

    def scale(self, classes: int) -> float:
        return math.log(max(classes, 2) / self.smoothing)

    def as_deployed(self, scores: Tensor, from_logits: bool) -> Tensor:
        is_binary = len(scores.shape) == 1 or scores.shape[-1] == 1
        xp, output = namespace_of(scores), Output(scores, from_logits)
        floor = self.smoothing / (2 if is_binary else output.classes)
        probabilities = output.sigmoid() if is_binary else output.softmax()
        floored = (1 - self.smoothing) * probabilities + floor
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
        return f"{super().definition(classes)} The costs, by true class, are {self.costs}."

    def surrogate(self) -> BoundedLoss:
        return _ExpectedCost(self.costs, ignore_label=self.ignore_label)


class _ExpectedCost(Cost):
    def _predicted(self, output: Output) -> Tensor:
        return base.class_probabilities(output)


class MultiLabelError(BoundedLoss):
    """The share of an example's labels that are decided wrongly (Hamming loss).

    Training uses a bounded binary cross-entropy in its place.

    Args:
        threshold: the probability above which a label is predicted.
        exact: count an example as wholly wrong if any of its labels is.
        ignore_label: a value that marks a label as unknown.
    """

    name = "multi_label"
    is_rate = True

    def __init__(
        self, threshold: float = 0.5, exact: bool = False, ignore_label: int | None = None
    ) -> None:
        super().__init__(ignore_label)
        self.threshold = checks.fraction("threshold", threshold, 0.5)
        self.exact = bool(exact)

    @property
    def noun(self) -> str:
        return "rate of examples with any wrong label" if self.exact else "share of wrong labels"

    def rows(self, y: Tensor, output: Output) -> RowValues:
        xp = output.xp
        y = base.padded(xp.cast(y, "float32"), output.scores)
        counted = xp.ones_like(y) if self.ignore_label is None else y != self.ignore_label
        shares = base.within_rows(self._errors(y, output), base.position_weights(counted, output))
        return shares._replace(values=xp.ceil(shares.values)) if self.exact else shares

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        y = base.read_columns(y, shape)
        valid = (y >= 0) & (y <= 1) if soft else (y == 0) | (y == 1)
        if self.ignore_label is not None:
            valid |= y == self.ignore_label
        if not valid.all():
            raise ValueError(f"`y` holds {y[~valid][0]:g}. Multi-label targets must be 0 or 1.")
        return y

    def definition(self, classes: int) -> str:
        return f"A label is predicted where its probability exceeds {self.threshold:g}."

    def surrogate(self) -> BoundedLoss:
        return _MultiLabelSurrogate(ignore_label=self.ignore_label)

    def _errors(self, y: Tensor, output: Output) -> Tensor:
        xp = output.xp
        wrong = xp.logical_or(output.above(self.threshold) != (y > 0.5), xp.isnan(output.scores))
        return xp.cast(wrong, "float32")


class _MultiLabelSurrogate(MultiLabelError):
    def _errors(self, y: Tensor, output: Output) -> Tensor:
        positive, floor = output.sigmoid(), base.LARGEST_DEFAULT_FLOOR
        if_present = y * base.floored_log_loss(positive, floor)
        return if_present + (1 - y) * base.floored_log_loss(1 - positive, floor)


class Dice(DecisionLoss):
    """One minus the Dice coefficient of an image's predicted and true masks.

    With one output channel it scores the foreground, and is 0 where both masks are empty. With
    several it is the mean over the classes found in either mask. Training uses probabilities in
    place of the predicted mask.

    Args:
        threshold: for one output channel, the probability above which a pixel is foreground.
        ignore_label: a label whose pixels do not count.
    """

    name = "dice"
    noun = "mean per-image Dice loss"

    def rows(self, y: Tensor, output: Output) -> RowValues:
        if len(output.scores.shape) < 3:
            raise ValueError(
                "`Dice` needs an output shaped (images, ..., classes). For one prediction per "
                f"example use `ZeroOne`. Received: shape {tuple(output.scores.shape)}"
            )
        targets, counted = base.class_targets(y, output, self.ignore_label)
        weights = base.position_weights(counted, output)
        xp, predicted = output.xp, self._predicted(output)
        if output.classes == 1:
            targets, predicted = targets[..., 1:], predicted[..., 1:]
        pixels = tuple(range(1, len(weights.shape)))
        common = xp.sum(weights[..., None] * targets * predicted, axis=pixels)
        sizes = xp.sum(weights[..., None] * (targets + predicted), axis=pixels)
        values = self._over_classes(common, sizes, output)
        return RowValues(values, xp.mean(weights, axis=pixels))

    def definition(self, classes: int) -> str:
        scored = "the classes in either mask" if classes > 1 else "the foreground"
        return f"{super().definition(classes)} Each image is scored on {scored}."

    def surrogate(self) -> BoundedLoss:
        return _SoftDice(ignore_label=self.ignore_label)

    def _over_classes(self, common: Tensor, sizes: Tensor, output: Output) -> Tensor:
        xp = output.xp
        each = 1 - 2 * common / xp.where(sizes > 0, sizes, 1.0)
        values = base.within_rows(each, xp.cast(sizes > 0, "float32")).values
        invalid = xp.any(xp.isnan(output.scores), axis=tuple(range(1, len(output.scores.shape))))
        return xp.where(invalid, 1.0, values)


class _SoftDice(Dice):
    def _predicted(self, output: Output) -> Tensor:
        return base.class_probabilities(output)

    def _over_classes(self, common: Tensor, sizes: Tensor, output: Output) -> Tensor:
        # One extra pixel on both sides gives absent classes a gradient.
        return output.xp.mean(1 - (2 * common + 1) / (sizes + 1), axis=-1)
