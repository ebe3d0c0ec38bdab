"""A user's function as the loss."""

import copy
from collections.abc import Callable

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.namespaces import namespace_of
from keras_pacbayes._support.padding_label import PADDING_LABEL
from keras_pacbayes.losses.base import RowValues
from keras_pacbayes.losses.binding.model_loss import Masks, ModelLoss


class CustomLoss(ModelLoss):
    def __init__(self, function: Callable[[Nest, Nest], Tensor], is_bounded: bool = True) -> None:
        self._function, self.is_bounded = function, is_bounded
        self._may_meet_padding = False
        label = getattr(function, "__name__", type(function).__name__)
        self.name = f"custom:{label}"
        self.noun = f"mean loss {label!r}"

    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        first = trees.flatten(outputs)[0]
        xp = namespace_of(first)
        values = self._function(y, outputs)
        if isinstance(values, np.ndarray):
            values = values.astype(np.float32)
        values = xp.cast(values, "float32")
        if len(values.shape) == 2 and values.shape[1] == 1:
            values = values[:, 0]
        if len(values.shape) != 1 or len({values.shape[0], first.shape[0]} - {None}) > 1:
            raise ValueError(
                "`loss` must return one value per example, shaped (batch,). Average within each "
                f"example and not over the batch. Received: shape {tuple(values.shape)}"
            )
        if sample_weight is None:
            return RowValues(values, xp.ones_like(values))
        return RowValues(values, xp.reshape(xp.cast(sample_weight, "float32"), (-1,)))

    def read_labels(self, y: Nest, soft: bool = False) -> Nest:
        if self._may_meet_padding and np.any(y == PADDING_LABEL):
            raise ValueError(
                "A function as `loss` cannot be kept from scoring a language model's padding. Use "
                'one from `kpb.losses`, such as "zero_one" or `FlooredCrossEntropy()`.'
            )
        return y

    def skipping_padding(self) -> ModelLoss:
        loss = copy.copy(self)
        loss._may_meet_padding = True
        return loss

    def definition(self) -> str:
        limits = "lie in [0, 1]" if self.is_bounded else "be at least 0"
        return (
            f"The loss is the user's function. It must {limits} on all future examples too, "
            "and depend on nothing but the one example."
        )
