"""Fitting a user's `loss=` to what a Keras model's outputs are known to be."""

from typing import Any

import keras

from keras_pacbayes._types import Nest
from keras_pacbayes.backend import tasks
from keras_pacbayes.backend.outputs import OutputInfo, describe_outputs
from keras_pacbayes.guarantees.reading import check_from_logits, check_is_not_squashed_twice
from keras_pacbayes.losses.classification import ClassLoss
from keras_pacbayes.losses.model_loss import ModelLoss, Shapes, with_class_axis
from keras_pacbayes.losses.resolving import resolve_loss
from keras_pacbayes.models.history import network_of
from keras_pacbayes.models.objective import Companion, ModelObjective
from keras_pacbayes.models.stochastic_model import StochasticModel


def resolved_loss(
    model: keras.Model, loss: Any, from_logits: bool | None, x: Nest = None
) -> ModelLoss:
    """Without `x`, a stochastic model's outputs are taken as they are known."""
    if isinstance(model, Companion):
        return _loss_for(model.describe_outputs(), loss, from_logits)
    return _loss_of(model, outputs_of(model, x), loss, from_logits)


def loss_for_shapes(
    model: keras.Model, loss: Any, from_logits: bool | None, x: Nest, shapes: Shapes
) -> ModelLoss:
    """`resolved_loss`, which is refused where the outputs cannot mean what it takes them for."""
    from_logits, described = declared_from_logits(model, from_logits), outputs_of(model, x)
    resolved = _loss_of(model, described, loss, from_logits).bind(shapes)
    _check_linear_outputs(described, resolved, from_logits)
    for part in resolved.parts():
        if described and described[part.position].from_logits is False:
            check_is_not_squashed_twice(part, shapes[part.position])
    return resolved


def declared_from_logits(model: keras.Model, from_logits: bool | None) -> bool | None:
    """The argument, or else what the model's `PacBayesLoss` was told."""
    compiled = getattr(model, "loss", None)
    if check_from_logits(from_logits) is None and isinstance(compiled, ModelObjective):
        return compiled.from_logits
    return from_logits


def outputs_of(model: keras.Model, x: Nest) -> list[OutputInfo] | None:
    if isinstance(model, StochasticModel):
        return model.describe_outputs(x)
    return describe_outputs(model, x, getattr(model, "loss", None))


def _loss_of(
    model: keras.Model, outputs: list[OutputInfo] | None, loss: Any, from_logits: bool | None
) -> ModelLoss:
    resolved = _loss_for(outputs, loss, from_logits)
    return resolved.skipping_padding() if tasks.is_language_model(network_of(model)) else resolved


def _loss_for(outputs: list[OutputInfo] | None, loss: Any, from_logits: bool | None) -> ModelLoss:
    outputs = outputs or [OutputInfo("output_0", None)]

    def flags() -> list[bool]:
        found = [each.from_logits if from_logits is None else from_logits for each in outputs]
        if None in found:
            raise ValueError(
                "Whether the model returns logits or probabilities could not be read from it. "
                "Pass `from_logits=True` or `from_logits=False`."
            )
        return [bool(flag) for flag in found]

    return resolve_loss(loss, [each.name for each in outputs], flags)


def _check_linear_outputs(
    outputs: list[OutputInfo] | None, loss: ModelLoss, from_logits: bool | None
) -> None:
    """A logit is cut at 0, and an output that was trained towards 0 and 1 at a half."""
    for part in loss.parts():
        stands_alone = with_class_axis(loss.shapes[part.position])[-1] == 1
        stands_alone |= not isinstance(part.loss, ClassLoss)
        name = outputs and outputs[part.position].other_loss
        if not (name and stands_alone and part.loss.reads_probabilities):
            continue
        if from_logits is None and part.from_logits:
            raise ValueError(
                f"The model's output is linear, and its compiled loss, {name}, takes no logits. "
                "Pass `from_logits=False` if you compare the output itself with the threshold, as "
                "in `predict(x) > 0.5`, or `from_logits=True` if you cut it at 0."
            )
        loss.cuts_any_score = True
