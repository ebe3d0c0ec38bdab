"""Storing a built-in loss as plain data, and reading it back."""

from typing import Any, TypeAlias

from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.model_loss import ModelLoss, ScoredOutput
from keras_pacbayes.losses.binding.resolving import BY_NAME

LossConfig: TypeAlias = list[dict[str, Any]]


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
    entries: list[dict[str, Any]] = [dict(entry) for entry in config]
    try:
        flags = {bool(entry.pop("from_logits")) for entry in entries}
        losses = {}
        for entry in entries:
            output = entry.pop("output")
            losses[output] = BY_NAME[entry.pop("name")].from_config(entry)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "The recorded loss is not one that this keras-pacbayes knows. Upgrade it, or write the "
            "file again."
        ) from None
    return losses, flags.pop() if len(flags) == 1 else None
