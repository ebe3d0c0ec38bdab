"""Reading a user's `loss=`, storing it as plain data, and the classes that it predicts."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import expit

from keras_pacbayes import losses
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.data import nests
from keras_pacbayes.losses import base, model_loss
from keras_pacbayes.losses.base import BoundedLoss, Output
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.model_loss import Masks, ModelLoss, ScoredOutput
from keras_pacbayes.losses.regression import RawLoss, Unbounded, is_function

_PUBLIC = [getattr(losses, name) for name in losses.__all__]
BY_NAME: dict[str, type[BoundedLoss]] = {
    kind.name: kind for kind in _PUBLIC if issubclass(kind, BoundedLoss)
}

LossConfig: TypeAlias = list[dict[str, Any]]

NO_CLASS = -1


def is_custom(loss: Any) -> bool:
    return is_function(loss.loss if isinstance(loss, Unbounded) else loss)


def check_loss(loss: Any) -> None:
    """Checks the form of `loss=` without needing a model."""
    if isinstance(loss, dict | list | tuple):
        for part in loss.values() if isinstance(loss, dict) else loss:
            if part is not None:
                _built_in(part)
    elif not (is_function(loss) or isinstance(loss, Unbounded)):
        _built_in(loss)


def resolve_loss(
    loss: Any, names: Sequence[str], from_logits: Callable[[], Sequence[bool]]
) -> ModelLoss:
    """`names` are those of the model's outputs. `from_logits` is called only if it matters."""
    if isinstance(loss, Unbounded):
        if not isinstance(loss.loss, str):
            return model_loss.CustomLoss(loss.loss, is_bounded=False)
        loss = RawLoss(loss.loss)
    elif is_function(loss):
        return model_loss.CustomLoss(loss)
    is_by_output = isinstance(loss, dict | list | tuple)
    parts = model_loss.by_output(loss, names, "loss") if is_by_output else [loss] * len(names)
    scored = {i: _built_in(part) for i, part in enumerate(parts) if part is not None}
    if not scored:
        raise ValueError("`loss` scores none of the model's outputs. Give at least one a loss.")
    matters = any(part.reads_probabilities for part in scored.values())
    flags = from_logits() if matters else [True] * len(names)
    outputs = [ScoredOutput(i, names[i], flags[i], part) for i, part in scored.items()]
    return ModelLoss(outputs, names)


def loss_config(loss: ModelLoss) -> LossConfig:
    """One entry per scored output. Empty unless every part is one of the library's own losses."""
    parts = loss.parts()
    if any(type(part.loss) is not BY_NAME.get(part.loss.name) for part in parts):
        return []
    return [config_of(part) for part in parts]


def config_of(part: ScoredOutput) -> dict[str, Any]:
    return {
        "output": part.output,
        "from_logits": part.from_logits,
        "name": part.loss.name,
        **part.loss.get_config(),
    }


def recorded_part(position: int, entry: dict[str, Any]) -> ScoredOutput:
    ((output, loss),) = recorded_loss([entry])[0].items()
    return ScoredOutput(position, output, entry["from_logits"], loss)


def recorded_loss(config: LossConfig) -> tuple[dict[str, BoundedLoss], bool | None]:
    """The `loss` and `from_logits` arguments that give this loss again."""
    losses, flags = {}, set()
    try:
        for entry in map(dict, config):
            flags.add(bool(entry.pop("from_logits")))
            output = entry.pop("output")
            losses[output] = BY_NAME[entry.pop("name")].from_config(entry)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "The recorded loss is not one that this keras-pacbayes knows. Upgrade it, or write the "
            "file again."
        ) from None
    return losses, flags.pop() if len(flags) == 1 else None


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
        scores = np.asarray(nests.flatten(outputs)[self.position])
        output = model_loss.as_output(scores, self.from_logits, masks.get(self.position))
        scores, invalid = output.scores, np.isnan(output.scores).any(axis=-1)
        with np.errstate(all="ignore"):  # Logits may be infinite.
            classes = self.loss.decided(output).astype(np.int64)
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
        output = model_loss.as_output(nests.flatten(outputs)[self.position], self.from_logits)
        targets, counted = base.class_targets(classes, output, self.loss.ignore_label)
        xp, logits = output.xp, output.scores
        if not self.from_logits:
            logits = xp.log(base.class_probabilities(output) + 1e-30)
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
        return base.class_probabilities(Output(scores, self.from_logits))


def share_per_row(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The mean over each row's counted positions, and 0 where there are none."""
    values, counted = (a.reshape(len(a), -1) for a in (values, counted))
    return (values * counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)


def _built_in(loss: Any) -> BoundedLoss:
    if isinstance(loss, BoundedLoss):
        return loss
    names = [name for name, kind in BY_NAME.items() if _needs_no_arguments(kind)]
    if isinstance(loss, str) and loss in names:
        return BY_NAME[loss]()
    raise ValueError(
        f"`loss` must be one of {', '.join(map(repr, names))}, an instance from `kpb.losses` such "
        "as `SquaredError(low, high)`, a list or dict of those, or a function (y_true, y_pred) "
        "that returns one value in [0, 1] per example. Keras's own losses are unbounded; "
        f"`kpb.losses.Unbounded` takes such a loss for all outputs. Received: loss={loss!r}"
    )


def _needs_no_arguments(kind: type) -> bool:
    return all(
        each.default is not each.empty for each in inspect.signature(kind).parameters.values()
    )
