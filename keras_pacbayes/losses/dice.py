"""The Dice loss of each image."""

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.losses import base, labels
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues
from keras_pacbayes.losses.classification import DecisionLoss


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
        targets, counted = labels.class_targets(y, output, self.ignore_label)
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
        return f"{self.decision_rule(classes)} Each image is scored on {scored}."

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
        return labels.class_probabilities(output)

    def _over_classes(self, common: Tensor, sizes: Tensor, output: Output) -> Tensor:
        # One extra pixel on both sides gives absent classes a gradient.
        return output.xp.mean(1 - (2 * common + 1) / (sizes + 1), axis=-1)
