"""Reading a user's `loss=` argument."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from keras_pacbayes import losses
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.custom import CustomLoss
from keras_pacbayes.losses.binding.model_loss import ModelLoss, ScoredOutput
from keras_pacbayes.losses.binding.per_output import PerOutput, by_output
from keras_pacbayes.losses.unbounded import RawLoss, Unbounded, is_function

_PUBLIC = [getattr(losses, name) for name in losses.__all__]
BY_NAME: dict[str, type[BoundedLoss]] = {
    kind.name: kind for kind in _PUBLIC if issubclass(kind, BoundedLoss)
}


def is_custom(loss: Any) -> bool:
    return is_function(loss.loss if isinstance(loss, Unbounded) else loss)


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
            return CustomLoss(loss.loss, is_bounded=False)
        loss = RawLoss(loss.loss)
    elif is_custom(loss):
        return CustomLoss(loss)
    parts = by_output(loss, names, "loss") if isinstance(loss, dict | list | tuple) else None
    parts = parts or [loss] * len(names)
    scored = {i: built_in(part) for i, part in enumerate(parts) if part is not None}
    if not scored:
        raise ValueError("`loss` scores none of the model's outputs. Give at least one a loss.")
    matters = any(part.reads_probabilities for part in scored.values())
    flags = from_logits() if matters else [True] * len(names)
    return PerOutput([ScoredOutput(i, names[i], flags[i], scored[i]) for i in scored], names)


def built_in(loss: Any) -> BoundedLoss:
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
