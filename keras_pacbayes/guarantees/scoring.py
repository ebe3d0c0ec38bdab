"""Fitting a user's `loss=` to a predictor's outputs, and trying it on real rows."""

from typing import Any

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.guarantees.predictor import Outputs, Predictor
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.model_loss import ModelLoss, ScoredOutput, with_class_axis
from keras_pacbayes.losses.binding.resolving import is_custom
from keras_pacbayes.losses.classification import DecisionLoss
from keras_pacbayes.losses.labels import highest_decides


def check_from_logits(from_logits: Any) -> bool | None:
    if from_logits is not None and not isinstance(from_logits, bool):
        raise ValueError(f"`from_logits` must be True, False or None. Received: {from_logits!r}")
    return from_logits


def bound_loss(
    predictor: Predictor, loss: Any, from_logits: bool | None, x: Nest
) -> tuple[ModelLoss, Outputs]:
    """`loss`, bound to the shapes of the predictor's outputs, and those for the inputs `x`."""
    tried = predictor.trial(x)
    shapes = [leaf.shape for leaf in trees.flatten(tried.values)]
    varying = [(None, *[None] * len(shape[1:-1]), *shape[1:][-1:]) for shape in shapes]
    return predictor.resolve(loss, check_from_logits(from_logits), x, tried).bind(varying), tried


def checked_loss(
    predictor: Predictor, loss: Any, from_logits: bool | None, sample: Batch, soft: bool = False
) -> ModelLoss:
    """Binds `loss` and tries it on `sample`, so that a mismatch shows before any long work."""
    return tried_on(sample, loss, *bound_loss(predictor, loss, from_logits, sample.x), soft)


def tried_on(
    sample: Batch, loss: Any, resolved: ModelLoss, tried: Outputs, soft: bool = False
) -> ModelLoss:
    """`checked_loss`, with what `bound_loss` gave for the sample."""
    outputs, masks = tried
    shapes = [tuple(leaf.shape) for leaf in trees.flatten(outputs)]
    if any(shape[:1] != (sample.size,) for shape in shapes):
        raise ValueError(
            f"Each output of the model must have one row per example, but {sample.size} examples "
            f"gave shapes {shapes}. Keep pixels and tokens on axes of their own."
        )
    resolved.bind(shapes).read_labels(sample.y, soft)
    values = resolved.measure(sample.y, outputs, masks, allow_unscored=soft)
    if is_custom(loss) and sample.size > 1:
        _check_row_by_row(resolved, Batch(outputs, sample.y), values)
    return resolved


def reads_the_size(loss: BoundedLoss, shape: tuple[int, ...]) -> bool:
    """Whether a score's size matters to the loss, and not only which score is the highest."""
    if isinstance(loss, DecisionLoss):
        return not highest_decides(with_class_axis(shape)[-1], loss.threshold)
    return loss.reads_probabilities


def check_is_not_squashed_twice(part: ScoredOutput, shape: tuple[int, ...]) -> None:
    if part.from_logits and reads_the_size(part.loss, shape):
        raise ValueError(
            "`from_logits=True` was given, but the outputs all lie between 0 and 1, as "
            "probabilities do. Leave it out."
        )


def _check_row_by_row(loss: ModelLoss, scored: Batch, values: np.ndarray) -> None:
    # Two copies of a row, not one, in case the function squeezes its arguments.
    for row in range(min(scored.size, 8)):
        outputs, y = scored.take([row, row])
        if not np.allclose(loss.measure(y, outputs, {}), values[row], atol=1e-4):
            raise ValueError(
                "`loss` gives an example a different value depending on the rest of its batch. It "
                "must be a function of that example's label and output alone."
            )
