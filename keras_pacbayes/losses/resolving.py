"""Reading a user's `loss=` argument."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import (
    BoundedCrossEntropy,
    ExpectedError,
    ZeroOne,
)
from keras_pacbayes.losses.custom import CustomLoss
from keras_pacbayes.losses.dice import Dice
from keras_pacbayes.losses.model_loss import (
    ModelLoss,
)
from keras_pacbayes.losses.multi_label import MultiLabelError
from keras_pacbayes.losses.per_output import PerOutput, by_output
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
            return CustomLoss(loss.loss, is_bounded=False)
        loss = RawLoss(loss.loss)
    elif is_custom(loss):
        return CustomLoss(loss)
    parts = by_output(loss, names, "loss") if isinstance(loss, dict | list | tuple) else None
    parts = parts or [loss] * len(names)
    losses = {i: built_in(part) for i, part in enumerate(parts) if part is not None}
    if not losses:
        raise ValueError("`loss` scores none of the model's outputs. Give at least one a loss.")
    matters = any(part.reads_probabilities for part in losses.values())
    return PerOutput(losses, names, from_logits() if matters else [True] * len(names))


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
