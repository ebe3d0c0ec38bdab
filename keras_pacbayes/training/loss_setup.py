"""Fitting a user's `loss=` to a model's outputs, and checking it on real rows."""

from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend.tensors import to_numpy
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.model_loss import Masks, ModelLoss, ScoredOutput, with_class_axis
from keras_pacbayes.losses.binding.resolving import is_custom, resolve_loss
from keras_pacbayes.losses.classification import ClassLoss, DecisionLoss
from keras_pacbayes.losses.labels import highest_decides
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.companion import Companion
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import tasks
from keras_pacbayes.network.inputs import check_inputs
from keras_pacbayes.network.outputs import OutputInfo, describe_outputs

# A linear output that was trained towards 0 and 1 overshoots by less.
_FAR_FROM_PROBABILITIES = 2


def check_from_logits(from_logits: Any) -> bool | None:
    if from_logits is not None and not isinstance(from_logits, bool):
        raise ValueError(f"`from_logits` must be True, False or None. Received: {from_logits!r}")
    return from_logits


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


def resolved_loss(
    model: keras.Model, loss: Any, from_logits: bool | None, x: Nest = None
) -> ModelLoss:
    """Without `x`, a stochastic model's outputs are taken as they are known."""
    if isinstance(model, Companion):
        return _loss_for(model.describe_outputs(), loss, from_logits)
    return _loss_of(model, outputs_of(model, x), loss, from_logits)


def outputs_of(model: keras.Model, x: Nest) -> list[OutputInfo] | None:
    if isinstance(model, StochasticModel):
        return model.describe_outputs(x)
    return describe_outputs(model, x, getattr(model, "loss", None))


def _loss_of(
    model: keras.Model, outputs: list[OutputInfo] | None, loss: Any, from_logits: bool | None
) -> ModelLoss:
    resolved = _loss_for(outputs, loss, from_logits)
    return resolved.skipping_padding() if tasks.is_language_model(network_of(model)) else resolved


def checked_loss(
    model: keras.Model, loss: Any, from_logits: bool | None, sample: Batch, soft: bool = False
) -> ModelLoss:
    """Resolves `loss` and tries it on `sample`, so that a mismatch shows before any long work."""
    return tried_on(sample, loss, loss_and_outputs(model, loss, from_logits, sample.x), soft)


def tried_on(
    sample: Batch, loss: Any, found: tuple[ModelLoss, Nest, Masks], soft: bool = False
) -> ModelLoss:
    """`checked_loss`, with what `loss_and_outputs` gave for the sample."""
    resolved, outputs, masks = found
    shapes = [tuple(leaf.shape) for leaf in keras.tree.flatten(outputs)]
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


def loss_and_outputs(
    model: keras.Model, loss: Any, from_logits: bool | None, x: Nest
) -> tuple[ModelLoss, Nest, Masks]:
    """`loss`, bound to the shapes of the model's outputs, and those for the inputs `x`."""
    if isinstance(model, Artefact):
        outputs, masks, described = model.outputs_for(x), {}, None
        resolved = _loss_for_an_artefact(outputs, loss, from_logits if model.has_scores else False)
        resolved.cuts_any_score = from_logits is False
    else:
        outputs, masks = to_numpy(check_inputs(network_of(model), x, "x")[:2])
        described = outputs_of(model, x)
        resolved = _loss_of(model, described, loss, from_logits)
    shapes = [leaf.shape for leaf in keras.tree.flatten(outputs)]
    varying = [(None, *[None] * len(shape[1:-1]), *shape[1:][-1:]) for shape in shapes]
    resolved = resolved.bind(varying)
    _check_linear_outputs(described, resolved, from_logits)
    for part in resolved.parts():
        if described and described[part.position].from_logits is False:
            _check_is_not_squashed_twice(part, shapes[part.position])
    return resolved, outputs, masks


def returns_probabilities(model: keras.Model, x: Nest) -> bool:
    """Whether it can be seen to, whatever was declared."""
    if not isinstance(model, Artefact):
        return all(each.from_logits is False for each in outputs_of(model, x) or ())
    leaves = keras.tree.flatten(model.raw_outputs(x))
    return all(each.dtype.kind != "f" or _look_like_probabilities(each) for each in leaves)


def _reads_the_size(loss: BoundedLoss, shape: tuple[int, ...]) -> bool:
    """Whether a score's size matters to the loss, and not only which score is the highest."""
    if isinstance(loss, DecisionLoss):
        return not highest_decides(with_class_axis(shape)[-1], loss.threshold)
    return loss.reads_probabilities


def _check_is_not_squashed_twice(part: ScoredOutput, shape: tuple[int, ...]) -> None:
    if part.from_logits and _reads_the_size(part.loss, shape):
        raise ValueError(
            "`from_logits=True` was given, but the outputs all lie between 0 and 1, as "
            "probabilities do. Leave it out."
        )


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


def _loss_for_an_artefact(outputs: Nest, loss: Any, from_logits: bool | None) -> ModelLoss:
    """Outputs are probabilities, unless the user says otherwise or only their order matters."""
    names = sorted(outputs) if isinstance(outputs, dict) else ["output_0"]
    scores, flags = keras.tree.flatten(outputs), [False] * len(names)
    for part in _loss_for(list(map(OutputInfo, names, flags)), loss, from_logits).parts():
        values = scores[part.position]
        if _look_like_probabilities(values):
            _check_is_not_squashed_twice(part, values.shape)
        elif not _reads_the_size(part.loss, values.shape):
            flags[part.position] = isinstance(part.loss, DecisionLoss)
        elif np.nanmin(values) >= 0 and np.nanmax(values) > _FAR_FROM_PROBABILITIES:
            raise ValueError(
                f"The scores reach {np.nanmax(values):.3g} and none is negative, so they seem to "
                "be neither probabilities nor logits. Give them as probabilities: divide "
                "percentages by 100."
            )
    return _loss_for(list(map(OutputInfo, names, flags)), loss, from_logits)


def _look_like_probabilities(values: np.ndarray) -> bool:
    return bool(np.all(np.abs(np.nan_to_num(values) - 0.5) <= 0.5))


def _check_row_by_row(loss: ModelLoss, scored: Batch, values: np.ndarray) -> None:
    # Two copies of a row, not one, in case the function squeezes its arguments.
    for row in range(min(scored.size, 8)):
        outputs, y = scored.take([row, row])
        if not np.allclose(loss.measure(y, outputs, {}), values[row], atol=1e-4):
            raise ValueError(
                "`loss` gives an example a different value depending on the rest of its batch. It "
                "must be a function of that example's label and output alone."
            )
