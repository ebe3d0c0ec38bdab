"""Built-in losses, one for each scored output of a model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.namespaces import namespace_of
from keras_pacbayes._support.padding_label import PADDING_LABEL
from keras_pacbayes.losses.base import BoundedLoss, RowValues
from keras_pacbayes.losses.binding.model_loss import (
    Masks,
    ModelLoss,
    ScoredOutput,
    Shapes,
    as_output,
    with_class_axis,
)
from keras_pacbayes.losses.classification import DecisionLoss
from keras_pacbayes.losses.unbounded import RawLoss

# Rounding in half precision can carry a value just outside [0, 1].
_ROUNDING = 1e-2


class PerOutput(ModelLoss):
    def __init__(
        self, losses: Mapping[int, BoundedLoss], names: Sequence[str], from_logits: Sequence[bool]
    ) -> None:
        self._losses, self._names, self._from_logits = losses, names, from_logits
        self.is_bounded = not any(isinstance(loss, RawLoss) for loss in losses.values())
        self.name = "+".join(dict.fromkeys(loss.name for loss in losses.values()))
        self.noun = " and ".join(dict.fromkeys(loss.noun for loss in losses.values()))
        if len(names) > 1:
            scored = ", ".join(repr(names[i]) for i in losses)
            self.noun += f" ({'averaged over outputs' if len(losses) > 1 else 'output'} {scored})"

    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        labels, scores = self._labels(y), trees.flatten(outputs)
        if trees.is_nested(sample_weight):
            weights = by_output(sample_weight, self._names, "sample_weight")
        else:
            weights = [sample_weight] * len(scores)
        parts = [
            loss.rows(
                labels[i], as_output(scores[i], self._from_logits[i], masks.get(i), weights[i])
            )
            for i, loss in self._losses.items()
        ]
        if len(parts) == 1:
            return parts[0]
        if self.is_bounded:
            scales = self._scales([tuple(each.shape) for each in scores])
            parts = [
                part._replace(values=part.values * (scale / max(scales)))
                for part, scale in zip(parts, scales, strict=True)
            ]
        xp = namespace_of(parts[0].values)
        shares = xp.stack([part.weights for part in parts])
        if sample_weight is None:  # An output counts the same however much of it is padding.
            shares = xp.cast(shares > 0, "float32")
        total = xp.sum(shares * xp.stack([part.values for part in parts]), axis=0)
        count = xp.sum(shares, axis=0)
        return RowValues(total / xp.where(count > 0, count, 1.0), count / len(parts))

    def measure(
        self, y: Nest, outputs: Nest, masks: Masks, allow_unscored: bool = False
    ) -> np.ndarray:
        scores = trees.flatten(outputs)
        for i, loss in self._losses.items():
            values = np.asarray(scores[i], np.float32)
            is_probability = loss.reads_probabilities and not self._from_logits[i]
            is_cut = self.cuts_any_score and isinstance(loss, DecisionLoss)
            if is_probability and not is_cut and (np.abs(values - 0.5) > 0.5 + _ROUNDING).any():
                raise ValueError(
                    f"Output {self._names[i]!r} is read as probabilities, but has values outside "
                    "[0, 1]. If they are logits, pass `from_logits=True`. Otherwise give them as "
                    "probabilities, clipped if need be."
                )
            is_table = is_probability and values.ndim > 1 and values.shape[-1] > 1
            if (
                is_table
                and loss.needs_distribution
                and (np.abs(values.sum(-1) - 1) > _ROUNDING).any()
            ):
                raise ValueError(
                    f"The probabilities of output {self._names[i]!r} do not add up to 1, which "
                    f"{loss.name!r} needs. End the model in a softmax, or output logits."
                )
            if not loss.reads_probabilities and i in masks and masks[i].ndim == values.ndim > 1:
                raise ValueError(
                    f"Output {self._names[i]!r} is masked along its last axis, which holds "
                    "columns. Give it a last axis of length 1."
                )
        return super().measure(y, outputs, masks, allow_unscored)

    def read_labels(self, y: Nest, soft: bool = False) -> Nest:
        labels = self._labels(y)
        return [
            loss.read_labels(labels[i], with_class_axis(self.shapes[i]), soft)
            for i, loss in self._losses.items()
        ]

    def definition(self) -> str:
        sentences = []
        for i, loss in self._losses.items():
            shape = with_class_axis(self.shapes[i])
            text = loss.definition(shape[-1])
            if loss.reads_probabilities and (shape[-1] == 1 or not isinstance(loss, DecisionLoss)):
                text += f" Outputs are {'logits' if self._from_logits[i] else 'probabilities'}."
            if len(shape) > 2:
                text += " Unmasked positions are averaged within each example."
            if loss.ignore_label == PADDING_LABEL:
                text += " Padding is ignored."
            elif loss.ignore_label is not None:
                text += f" The label {loss.ignore_label} is ignored."
            sentences.append(text if len(self._names) == 1 else f"{self._names[i]!r}: {text}")
        return " ".join(sentences)

    def parts(self) -> list[ScoredOutput]:
        losses = self._losses.items()
        return [ScoredOutput(i, self._names[i], self._from_logits[i], loss) for i, loss in losses]

    def skipping_padding(self) -> ModelLoss:
        losses = {i: copy.copy(loss) for i, loss in self._losses.items()}
        for loss in losses.values():
            if loss.ignore_label is None:
                loss.ignore_label = PADDING_LABEL
        return PerOutput(losses, self._names, self._from_logits)

    def surrogate(self) -> ModelLoss:
        losses = {i: loss.surrogate() for i, loss in self._losses.items()}
        return PerOutput(losses, self._names, self._from_logits)

    def target(self) -> ModelLoss:
        losses = {i: loss.target() for i, loss in self._losses.items()}
        return PerOutput(losses, self._names, self._from_logits)

    @property
    def unit(self) -> float:
        return max(self._scales(self.shapes)) if self.is_bounded else 1.0

    def _scales(self, shapes: Shapes) -> list[float]:
        return [loss.scale(with_class_axis(shapes[i])[-1]) for i, loss in self._losses.items()]

    def _labels(self, y: Nest) -> list[Tensor]:
        labels = by_output(y, self._names, "y") if trees.is_nested(y) else [y]
        if len(labels) != len(self._names) or any(labels[i] is None for i in self._losses):
            raise ValueError(
                f"`y` must hold labels for each of the model's outputs, {list(self._names)}: a "
                "list in that order, or a dict by name."
            )
        return labels


def by_output(given: Any, names: Sequence[str], argument: str) -> list[Any]:
    if isinstance(given, Mapping):
        if set(given) <= set(names):
            return [given.get(name) for name in names]
        if len(given) == len(names) == 1:
            return list(given.values())
    elif len(given) == len(names):
        return list(given)
    found = list(given) if isinstance(given, Mapping) else f"{len(given)} entries"
    raise ValueError(
        f"`{argument}` must have one entry for each of the model's outputs, {list(names)}. "
        f"Received: {found}"
    )
