"""A loss over all the outputs of a model: built in, or a user's function."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.data import nests
from keras_pacbayes.data.classes import PADDING_LABEL
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues, padded
from keras_pacbayes.losses.classification import DecisionLoss
from keras_pacbayes.losses.regression import RawLoss, RegressionLoss

Masks = Mapping[int, Tensor]
Shapes = Sequence[tuple[Any, ...]]

# Rounding in half precision can carry a value just outside [0, 1].
_ROUNDING = 1e-2


class ScoredOutput(NamedTuple):
    """The built-in loss of one output, which has a flat position and a name."""

    position: int
    output: str
    from_logits: bool
    loss: BoundedLoss


class ModelLoss:
    """One loss per example, from all of a model's outputs, divided by its `unit`.

    Args:
        names: those of all the model's outputs, scored or not.

    Attributes:
        shapes: those of the outputs, after `bind`. None stands for a length that may vary.
        cuts_any_score: whether a threshold applies to a linear output as it is.
    """

    shapes: Shapes = ()
    cuts_any_score = False

    def __init__(self, scored: list[ScoredOutput], names: Sequence[str]) -> None:
        self._scored, self._names = scored, names
        self.is_bounded = not any(isinstance(part.loss, RawLoss) for part in scored)
        self.name = "+".join(dict.fromkeys(part.loss.name for part in scored))
        self.noun = " and ".join(dict.fromkeys(part.loss.noun for part in scored))
        if len(names) > 1:
            listed = ", ".join(repr(part.output) for part in scored)
            self.noun += f" ({'averaged over outputs' if len(scored) > 1 else 'output'} {listed})"

    def bind(self, shapes: Shapes) -> Self:
        bound = copy.copy(self)
        bound.shapes = shapes
        return bound

    @property
    def unit(self) -> float:
        """The largest value in the loss's own units, or 1 if there is none."""
        return max(self._scales(self.shapes), default=1.0) if self.is_bounded else 1.0

    def parts(self) -> list[ScoredOutput]:
        """Empty for a user's function."""
        return list(self._scored)

    def is_smooth(self) -> bool:
        return all(part.loss.surrogate() is part.loss for part in self.parts())

    def is_zero_or_one(self) -> bool:
        """Whether no example can have any other loss."""
        is_event = any(part.loss.is_event for part in self.parts())
        return is_event and len(self.shapes) == 1 and len(self.shapes[0]) <= 2

    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        """The differentiable computation, with no checks on the values."""
        labels, scores = self._labels(y), nests.flatten(outputs)
        if nests.is_nested(sample_weight):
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
        xp = nests.namespace_of(parts[0].values)
        shares = xp.stack([part.weights for part in parts])
        if sample_weight is None:  # An output counts the same however much of it is padding.
            shares = xp.cast(shares > 0, "float32")
        total = xp.sum(shares * xp.stack([part.values for part in parts]), axis=0)
        count = xp.sum(shares, axis=0)
        return RowValues(total / xp.where(count > 0, count, 1.0), count / len(parts))

    def measure(
        self, y: Nest, outputs: Nest, masks: Masks, allow_unscored: bool = False
    ) -> np.ndarray:
        """Each row's loss in float64, checked to lie in its range. A bounded NaN counts as 1."""
        self.check_outputs(nests.flatten(outputs), masks)
        with np.errstate(all="ignore"):  # NaN and infinity are dealt with below.
            found = self.rows(y, outputs, masks)
        values, weights = (np.asarray(part, np.float64) for part in found)
        if not allow_unscored and (weights <= 0).any():
            raise ValueError(
                "An example has nothing to score: all of its labels are ignored or masked. "
                "Counting it as correct would understate the error, so remove such examples."
            )
        if not self.is_bounded:
            if not (np.isfinite(values).all() and values.min() >= -1e-6):
                raise ValueError(
                    "An unbounded `loss` must be finite and not negative, but gave values from "
                    f"{values.min():g} to {values.max():g}. For cross-entropy, output logits."
                )
            return np.maximum(values, 0.0)
        values = np.where(np.isnan(values), 1.0, values)
        if values.min() < -1e-6 or values.max() > 1 + 1e-6:
            raise ValueError(
                f"`loss` must lie in [0, 1] for every example, but gave values from "
                f"{values.min():g} to {values.max():g}. Rescale or clip it, by constants chosen "
                "in advance."
            )
        return np.clip(values, 0.0, 1.0)

    def read_labels(self, y: Nest, soft: bool = False) -> Nest:
        """Checks labels against the outputs' shapes, and returns them in a canonical format."""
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

    def skipping_padding(self) -> "ModelLoss":
        """The same loss for a language model, whose labels may be `PADDING_LABEL`."""
        skipping = self._with_each(copy.copy)
        for part in skipping.parts():
            if part.loss.ignore_label is None:
                part.loss.ignore_label = PADDING_LABEL
        return skipping

    def of_the_means(self) -> "ModelLoss":
        """The same loss for a model that outputs a likelihood's means and scales."""
        return self._with_each(
            lambda loss: loss.of_the_mean() if isinstance(loss, RegressionLoss) else loss
        )

    def surrogate(self) -> "ModelLoss":
        return self._with_each(lambda loss: loss.surrogate())

    def target(self) -> "ModelLoss":
        return self._with_each(lambda loss: loss.target())

    def _with_each(self, changed: Callable[[BoundedLoss], BoundedLoss]) -> "ModelLoss":
        scored = [part._replace(loss=changed(part.loss)) for part in self._scored]
        return ModelLoss(scored, self._names) if scored else self

    def check_outputs(self, scores: list[Tensor], masks: Masks) -> None:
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

    def _scales(self, shapes: Shapes) -> list[float]:
        return [loss.scale(with_class_axis(shapes[i])[-1]) for i, _, _, loss in self._scored]

    def _labels(self, y: Nest) -> list[Tensor]:
        labels = by_output(y, self._names, "y") if nests.is_nested(y) else [y]
        if len(labels) != len(self._names) or any(labels[i] is None for i, *_ in self._scored):
            raise ValueError(
                f"`y` must hold labels for each of the model's outputs, {list(self._names)}: a "
                "list in that order, or a dict by name."
            )
        return labels


class CustomLoss(ModelLoss):
    """A user's function of all the outputs. It has no `parts`."""

    def __init__(self, function: Callable[[Nest, Nest], Tensor], is_bounded: bool = True) -> None:
        super().__init__([], ())
        self._function, self.is_bounded = function, is_bounded
        self._may_meet_padding = False
        label = getattr(function, "__name__", type(function).__name__)
        self.name = f"custom:{label}"
        self.noun = f"mean loss {label!r}"

    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        first = nests.flatten(outputs)[0]
        xp = nests.namespace_of(first)
        values = self._on_arrays(y, outputs) if xp is nests.NUMPY else self._function(y, outputs)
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

    def _on_arrays(self, y: Nest, outputs: Nest) -> Any:
        try:
            return nests.from_torch(self._function(y, outputs))
        except TypeError:  # On PyTorch, an array does not mix with what `keras.ops` makes of it.
            keras = sys.modules.get("keras")
            if keras is None or keras.backend.backend() != "torch":
                raise
            tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, (y, outputs))
            return nests.from_torch(self._function(*tensors))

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


def with_class_axis(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*shape, 1) if len(shape) == 1 else shape


def as_output(
    scores: Tensor, from_logits: bool, mask: Tensor = None, sample_weight: Tensor = None
) -> Output:
    if len(scores.shape) == 1:
        scores = scores[:, None]
    xp = nests.namespace_of(scores)
    is_wide = xp is nests.NUMPY and (scores.dtype.kind in "iu" or scores.dtype.itemsize > 4)
    scores = xp.cast(scores, "float64" if is_wide else "float32")
    weights = None
    for factor in (mask, sample_weight):
        if factor is not None:
            factor = xp.cast(factor, "float32")
            if len(factor.shape) == len(scores.shape):
                factor = xp.mean(factor, axis=-1)
            factor = padded(factor, scores[..., 0])
            weights = factor if weights is None else weights * factor
    return Output(scores, from_logits, weights)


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
