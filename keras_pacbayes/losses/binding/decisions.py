"""Reading predicted classes from outputs, exactly as the error rate counts them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.losses import labels
from keras_pacbayes.losses.base import Output
from keras_pacbayes.losses.binding.model_loss import Masks, ModelLoss, as_output
from keras_pacbayes.losses.classification import ZeroOne

NO_CLASS = -1


class Decisions(NamedTuple):
    """Arrays shaped (rows, ...), with one entry per example, pixel or token.

    Attributes:
        classes: `NO_CLASS` where the output is NaN.
        probabilities: float64, with one more axis for the classes, and all 0 for a NaN output.
        unmasked: whether the network predicts anything there.
    """

    classes: np.ndarray
    probabilities: np.ndarray
    unmasked: np.ndarray


@dataclass(frozen=True)
class DecisionRule:
    """The one output of a model that is scored, by flat position, and how it is read."""

    position: int
    from_logits: bool
    loss: ZeroOne

    @classmethod
    def of(cls, loss: ModelLoss, purpose: str) -> "DecisionRule":
        parts = loss.parts()
        if len(parts) != 1 or type(parts[0].loss) is not ZeroOne:
            raise ValueError(
                f"{purpose} needs the error rate of one output, and the loss is {loss.name!r}. "
                'Pass `loss="zero_one"`, or for several outputs `loss={name: "zero_one"}`.'
            )
        return cls(parts[0].position, parts[0].from_logits, parts[0].loss)

    def read(self, outputs: Nest, masks: Masks) -> Decisions:
        scores = np.asarray(trees.flatten(outputs)[self.position])
        output = as_output(scores, self.from_logits, masks.get(self.position))
        scores, invalid = output.scores, np.isnan(output.scores).any(axis=-1)
        if labels.highest_decides(output.classes, self.loss.threshold):
            classes = scores.argmax(axis=-1)
        else:
            with np.errstate(all="ignore"):  # Logits may be infinite.
                classes = output.second_above(self.loss.threshold)[..., 0].astype(np.int64)
        unmasked = np.ones(classes.shape, bool)
        if output.weights is not None:
            unmasked &= output.weights > 0
        probabilities = np.where(invalid[..., None], 0.0, self._probabilities(scores))
        return Decisions(np.where(invalid, NO_CLASS, classes), probabilities, unmasked)

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        """The decision on probabilities, such as a mean over draws."""
        if probabilities.shape[-1] == 2:
            return (probabilities[..., 1] > self.loss.threshold).astype(np.int64)
        return probabilities.argmax(axis=-1)

    def least_chosen_probability(self, classes: int) -> float:
        return min(self.loss.threshold, 1 - self.loss.threshold) if classes == 2 else 1 / classes

    def log_odds(self, classes: Tensor, outputs: Nest) -> Tensor:
        """Each row's differentiable log odds of `classes`, summed over its positions.

        They fall where the cross-entropy rises, but keep their gradient for a confident output.
        """
        output = as_output(trees.flatten(outputs)[self.position], self.from_logits)
        targets, counted = labels.class_targets(classes, output, self.loss.ignore_label)
        xp, logits = output.xp, output.scores
        if not self.from_logits:
            logits = xp.log(labels.class_probabilities(output) + 1e-30)
        elif output.classes == 1:
            logits = xp.concatenate([xp.zeros_like(logits), logits], axis=-1)
        others = xp.logsumexp(xp.where(targets > 0, -1e30, logits), axis=-1)
        each = (xp.sum(targets * logits, axis=-1) - others) * xp.cast(counted, "float32")
        return xp.sum(xp.reshape(each, (xp.shape(each)[0], -1)), axis=1)

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        # In float32 every confident prediction would round to the same probability of 1.
        scores = np.nan_to_num(scores).astype(np.float64)
        if scores.shape[-1] == 1 and self.from_logits:  # Unlike 1 - p, this keeps a small one.
            return expit(np.concatenate([-scores, scores], axis=-1))
        return labels.class_probabilities(Output(scores, self.from_logits))


def share_per_row(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The mean over each row's counted positions, and 0 where there are none."""
    values, counted = (a.reshape(len(a), -1) for a in (values, counted))
    return (values * counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
