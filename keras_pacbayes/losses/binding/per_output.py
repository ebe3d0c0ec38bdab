"""Built-in losses, one for each scored output of a model."""

import copy
from collections.abc import Callable, Mapping, Sequence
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
    """`names` are those of all the model's outputs, scored or not."""

    def __init__(self, scored: list[ScoredOutput], names: Sequence[str]) -> None:
        self._scored, self._names = scored, names
        self.is_bounded = not any(isinstance(part.loss, RawLoss) for part in scored)
        self.name = "+".join(dict.fromkeys(part.loss.name for part in scored))
        self.noun = " and ".join(dict.fromkeys(part.loss.noun for part in scored))
        if len(names) > 1:
            listed = ", ".join(repr(part.output) for part in scored)
            self.noun += f" ({'averaged over outputs' if len(scored) > 1 else 'output'} {listed})"

    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        labels, scores = self._labels(y), trees.flatten(outputs)
        if trees.is_nested(sample_weight):
            weights = by_output(sample_weight, self._names, "sample_weight")
        else:
            weights = [sample_weight] * len(scores)
        parts = [
            loss.rows(labels[i], as_output(scores[i], from_logits, masks.get(i), weights[i]))
            for i, _, from_logits, loss in self._scored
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
        for i, name, from_logits, loss in self._scored:
            values = np.asarray(scores[i], np.float32)
            is_probability = loss.reads_probabilities and not from_logits
            is_cut = self.cuts_any_score and isinstance(loss, DecisionLoss)
            if is_probability and not is_cut and (np.abs(values - 0.5) > 0.5 + _ROUNDING).any():
                raise ValueError(
                    f"Output {name!r} is read as probabilities, but has values outside "
                    "[0, 1]. If they are logits, pass `from_logits=True`. Otherwise give them as "
                    "probabilities, clipped if need be."
                )
            is_table = is_probability and values.ndim > 1 and values.shape[-1] > 1
            must_add_up = is_table and loss.needs_distribution
            if must_add_up and (np.abs(values.sum(-1) - 1) > _ROUNDING).any():
                raise ValueError(
                    f"The probabilities of output {name!r} do not add up to 1, which "
                    f"{loss.name!r} needs. End the model in a softmax, or output logits."
                )
            if not loss.reads_probabilities and i in masks and masks[i].ndim == values.ndim > 1:
                raise ValueError(
                    f"Output {name!r} is masked along its last axis, which holds "
                    "columns. Give it a last axis of length 1."
                )
        return super().measure(y, outputs, masks, allow_unscored)

    def read_labels(self, y: Nest, soft: bool = False) -> Nest:
        labels = self._labels(y)
        return [
            loss.read_labels(labels[i], with_class_axis(self.shapes[i]), soft)
            for i, _, _, loss in self._scored
        ]

    def definition(self) -> str:
        sentences = []
        for i, name, from_logits, loss in self._scored:
            shape = with_class_axis(self.shapes[i])
            text = loss.definition(shape[-1])
            if loss.reads_probabilities and (shape[-1] == 1 or not isinstance(loss, DecisionLoss)):
                text += f" Outputs are {'logits' if from_logits else 'probabilities'}."
            if len(shape) > 2:
                text += " Unmasked positions are averaged within each example."
            if loss.ignore_label == PADDING_LABEL:
                text += " Padding is ignored."
            elif loss.ignore_label is not None:
                text += f" The label {loss.ignore_label} is ignored."
            sentences.append(text if len(self._names) == 1 else f"{name!r}: {text}")
        return " ".join(sentences)

    def parts(self) -> list[ScoredOutput]:
        return list(self._scored)

    def skipping_padding(self) -> ModelLoss:
        skipping = self._with_each(copy.copy)
        for part in skipping.parts():
            if part.loss.ignore_label is None:
                part.loss.ignore_label = PADDING_LABEL
        return skipping

    def surrogate(self) -> ModelLoss:
        return self._with_each(lambda loss: loss.surrogate())

    def target(self) -> ModelLoss:
        return self._with_each(lambda loss: loss.target())

    def _with_each(self, changed: Callable[[BoundedLoss], BoundedLoss]) -> ModelLoss:
        scored = [part._replace(loss=changed(part.loss)) for part in self._scored]
        return PerOutput(scored, self._names)

    @property
    def unit(self) -> float:
        return max(self._scales(self.shapes)) if self.is_bounded else 1.0

    def _scales(self, shapes: Shapes) -> list[float]:
        return [loss.scale(with_class_axis(shapes[i])[-1]) for i, _, _, loss in self._scored]

    def _labels(self, y: Nest) -> list[Tensor]:
        labels = by_output(y, self._names, "y") if trees.is_nested(y) else [y]
        if len(labels) != len(self._names) or any(labels[i] is None for i, *_ in self._scored):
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
