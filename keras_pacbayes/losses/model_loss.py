"""Applying a user's `loss=` to all the outputs of a model."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._typing import Nest, Tensor
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues, padded
from keras_pacbayes.losses.classification import (
    BoundedCrossEntropy,
    DecisionLoss,
    ExpectedError,
    ZeroOne,
)
from keras_pacbayes.losses.dice import Dice
from keras_pacbayes.losses.multi_label import MultiLabelError
from keras_pacbayes.losses.regression import AbsoluteError, OutsideTolerance, SquaredError
from keras_pacbayes.losses.scoring import Brier, Cost, FlooredCrossEntropy
from keras_pacbayes.losses.unbounded import RawLoss, Unbounded

_WITHOUT_ARGUMENTS = (
    ZeroOne,
    BoundedCrossEntropy,
    ExpectedError,
    MultiLabelError,
    Dice,
    Brier,
    FlooredCrossEntropy,
)
BY_NAME: dict[str, type[BoundedLoss]] = {
    loss.name: loss
    for loss in (*_WITHOUT_ARGUMENTS, Cost, SquaredError, AbsoluteError, OutsideTolerance)
}

Masks = Mapping[int, Tensor]
Shapes = Sequence[tuple[Any, ...]]

# Rounding in half precision can carry a value just outside [0, 1].
_ROUNDING = 1e-2


class Part(NamedTuple):
    """The built-in loss of one output, which has a flat position and a name."""

    position: int
    output: str
    from_logits: bool
    loss: BoundedLoss


class ModelLoss(abc.ABC):
    """One loss per example, from all of a model's outputs, divided by its `unit`."""

    name: str
    noun: str
    is_bounded = True

    def scale(self, shapes: Shapes) -> float:
        """The largest value in the loss's own units."""
        return 1.0 if self.is_bounded else math.inf

    def unit(self, shapes: Shapes) -> float:
        return self.scale(shapes) if self.is_bounded else 1.0

    def is_smooth(self) -> bool:
        return all(part.loss.surrogate() is part.loss for part in self.parts())

    @abc.abstractmethod
    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        """The differentiable computation, with no checks on the values."""

    @abc.abstractmethod
    def read_labels(self, y: Nest, shapes: Shapes, soft: bool = False) -> Nest:
        """Checks labels against the outputs' shapes, and returns them in a canonical format."""

    @abc.abstractmethod
    def definition(self, shapes: Shapes) -> str: ...

    def parts(self) -> list[Part]:
        """Empty for a user's function."""
        return []

    def is_zero_or_one(self, shapes: Shapes) -> bool:
        """Whether no example can have any other loss."""
        is_event = self.name in (ZeroOne.name, OutsideTolerance.name)
        return is_event and len(shapes) == 1 and len(shapes[0]) <= 2

    def surrogate(self) -> "ModelLoss":
        return self

    def target(self) -> "ModelLoss":
        return self

    def measure(
        self, y: Nest, outputs: Nest, masks: Masks, allow_unscored: bool = False
    ) -> np.ndarray:
        """Each row's loss in float64, checked to lie in its range. A bounded NaN counts as 1."""
        values, weights = (np.asarray(part, np.float64) for part in self.rows(y, outputs, masks))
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


def is_custom(loss: Any) -> bool:
    loss = loss.loss if isinstance(loss, Unbounded) else loss
    return callable(loss) and not isinstance(loss, type | keras.losses.Loss)


def check_loss(loss: Any) -> None:
    """Checks the form of `loss=` without needing a model."""
    if isinstance(loss, dict | list | tuple):
        for part in loss.values() if isinstance(loss, dict) else loss:
            if part is not None:
                built_in(part)
    elif not (is_custom(loss) or isinstance(loss, Unbounded)):
        built_in(loss)


def resolve_loss(
    loss: Any, names: Sequence[str], from_logits: Callable[[], Sequence[bool]]
) -> ModelLoss:
    """`names` are those of the model's outputs. `from_logits` is called only if it matters."""
    if isinstance(loss, Unbounded):
        if not isinstance(loss.loss, str):
            return _Custom(loss.loss, is_bounded=False)
        loss = RawLoss(loss.loss)
    elif is_custom(loss):
        return _Custom(loss)
    parts = _per_output(loss, names, "loss") if isinstance(loss, dict | list | tuple) else None
    parts = parts or [loss] * len(names)
    losses = {i: built_in(part) for i, part in enumerate(parts) if part is not None}
    if not losses:
        raise ValueError("`loss` scores none of the model's outputs. Give at least one a loss.")
    matters = any(part.reads_probabilities for part in losses.values())
    return _BuiltIn(losses, names, from_logits() if matters else [True] * len(names))


class _Custom(ModelLoss):
    def __init__(self, function: Callable[[Nest, Nest], Tensor], is_bounded: bool = True) -> None:
        self._function, self.is_bounded = function, is_bounded
        label = getattr(function, "__name__", type(function).__name__)
        self.name = f"custom:{label}"
        self.noun = f"mean loss {label!r}"

    def rows(self, y: Nest, outputs: Nest, masks: Masks, sample_weight: Nest = None) -> RowValues:
        values = self._function(y, outputs)
        if isinstance(values, np.ndarray):
            values = values.astype(np.float32)
        values = ops.cast(values, "float32")
        if len(values.shape) == 2 and values.shape[1] == 1:
            values = values[:, 0]
        rows = keras.tree.flatten(outputs)[0].shape[0]
        if len(values.shape) != 1 or len({values.shape[0], rows} - {None}) > 1:
            raise ValueError(
                "`loss` must return one value per example, shaped (batch,). Average within each "
                f"example and not over the batch. Received: shape {tuple(values.shape)}"
            )
        if sample_weight is None:
            return RowValues(values, ops.ones_like(values))
        return RowValues(values, ops.reshape(ops.cast(sample_weight, "float32"), (-1,)))

    def read_labels(self, y: Nest, shapes: Shapes, soft: bool = False) -> Nest:
        return y

    def definition(self, shapes: Shapes) -> str:
        limits = "lie in [0, 1]" if self.is_bounded else "be at least 0"
        return (
            f"The loss is the user's function. It must {limits} on all future examples too, "
            "and depend on nothing but the one example."
        )


class _BuiltIn(ModelLoss):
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
        labels, scores = self._labels(y), keras.tree.flatten(outputs)
        if keras.tree.is_nested(sample_weight):
            weights = _per_output(sample_weight, self._names, "sample_weight")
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
        shares = ops.stack([part.weights for part in parts])
        if sample_weight is None:  # An output counts the same however much of it is padding.
            shares = ops.cast(shares > 0, "float32")
        total = ops.sum(shares * ops.stack([part.values for part in parts]), axis=0)
        count = ops.sum(shares, axis=0)
        return RowValues(total / ops.where(count > 0, count, 1.0), count / len(parts))

    def measure(
        self, y: Nest, outputs: Nest, masks: Masks, allow_unscored: bool = False
    ) -> np.ndarray:
        scores = keras.tree.flatten(outputs)
        for i, loss in self._losses.items():
            values = np.asarray(scores[i], np.float32)
            is_probability = loss.reads_probabilities and not self._from_logits[i]
            if is_probability and (np.abs(values - 0.5) > 0.5 + _ROUNDING).any():
                raise ValueError(
                    f"Output {self._names[i]!r} is read as probabilities, but has values outside "
                    "[0, 1]. Pass `from_logits=True`."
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

    def read_labels(self, y: Nest, shapes: Shapes, soft: bool = False) -> Nest:
        labels = self._labels(y)
        return [
            loss.read_labels(labels[i], with_class_axis(shapes[i]), soft)
            for i, loss in self._losses.items()
        ]

    def definition(self, shapes: Shapes) -> str:
        sentences = []
        for i, loss in self._losses.items():
            shape = with_class_axis(shapes[i])
            text = loss.definition(shape[-1])
            if loss.reads_probabilities and (shape[-1] == 1 or not isinstance(loss, DecisionLoss)):
                text += f" Outputs are {'logits' if self._from_logits[i] else 'probabilities'}."
            if len(shape) > 2:
                text += " Unmasked positions are averaged within each example."
            if loss.ignore_label is not None:
                text += f" The label {loss.ignore_label} is ignored."
            sentences.append(text if len(self._names) == 1 else f"{self._names[i]!r}: {text}")
        return " ".join(sentences)

    def parts(self) -> list[Part]:
        losses = self._losses.items()
        return [Part(i, self._names[i], self._from_logits[i], loss) for i, loss in losses]

    def surrogate(self) -> ModelLoss:
        losses = {i: loss.surrogate() for i, loss in self._losses.items()}
        return _BuiltIn(losses, self._names, self._from_logits)

    def target(self) -> ModelLoss:
        losses = {i: loss.target() for i, loss in self._losses.items()}
        return _BuiltIn(losses, self._names, self._from_logits)

    def scale(self, shapes: Shapes) -> float:
        return max(self._scales(shapes))

    def _scales(self, shapes: Shapes) -> list[float]:
        return [loss.scale(with_class_axis(shapes[i])[-1]) for i, loss in self._losses.items()]

    def _labels(self, y: Nest) -> list[Tensor]:
        labels = _per_output(y, self._names, "y") if keras.tree.is_nested(y) else [y]
        if len(labels) != len(self._names) or any(labels[i] is None for i in self._losses):
            raise ValueError(
                f"`y` must hold labels for each of the model's outputs, {list(self._names)}: a "
                "list in that order, or a dict by name."
            )
        return labels


def built_in(loss: Any) -> BoundedLoss:
    if isinstance(loss, BoundedLoss):
        return loss
    names = [kind.name for kind in _WITHOUT_ARGUMENTS]
    if isinstance(loss, str) and loss in names:
        return BY_NAME[loss]()
    raise ValueError(
        f"`loss` must be one of {', '.join(map(repr, names))}, an instance from `kpb.losses` such "
        "as `SquaredError(low, high)`, a list or dict of those, or a function (y_true, y_pred) "
        "that returns one value in [0, 1] per example. Keras's own losses are unbounded; "
        f"`kpb.losses.Unbounded` takes such a loss for all outputs. Received: loss={loss!r}"
    )


def _per_output(given: Any, names: Sequence[str], argument: str) -> list[Any]:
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


def with_class_axis(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*shape, 1) if len(shape) == 1 else shape


def as_output(scores: Tensor, from_logits: bool, mask: Tensor, sample_weight: Tensor) -> Output:
    if len(scores.shape) == 1:
        scores = scores[:, None]
    exact = scores.astype(np.float64) if isinstance(scores, np.ndarray) else None
    scores = ops.cast(scores, "float32")
    weights = None
    for factor in (mask, sample_weight):
        if factor is not None:
            factor = ops.cast(factor, "float32")
            if len(factor.shape) == len(scores.shape):
                factor = ops.mean(factor, axis=-1)
            factor = padded(factor, scores[..., 0])
            weights = factor if weights is None else weights * factor
    return Output(scores, from_logits, weights, exact)
