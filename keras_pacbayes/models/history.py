"""What is asked alike of any Keras model: its inputs, its outputs and its history."""

from dataclasses import replace
from typing import Any

import keras

from keras_pacbayes._types import Nest
from keras_pacbayes.backend import tasks
from keras_pacbayes.backend.inputs import input_form
from keras_pacbayes.backend.outputs import OutputInfo, describe_outputs
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.predictor import History
from keras_pacbayes.guarantees.reading import check_from_logits, check_is_not_squashed_twice
from keras_pacbayes.losses.classification import ClassLoss
from keras_pacbayes.losses.model_loss import ModelLoss, Shapes, with_class_axis
from keras_pacbayes.losses.resolving import resolve_loss
from keras_pacbayes.models.digests import saved_digest, with_preprocessor
from keras_pacbayes.models.exported import exported_record, is_as_exported, mark_of
from keras_pacbayes.models.objective import ModelObjective
from keras_pacbayes.models.record import Record
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import is_view


def network_of(model: keras.Model) -> keras.Model:
    """The centre of a stochastic model's prior, or a plain model itself."""
    return model.network if isinstance(model, StochasticModel) else model


def form_of(model: keras.Model) -> InputForm:
    form = model.input_form() if isinstance(model, StochasticModel) else input_form(model)
    record = record_of(model)
    return replace(form, classes=tuple(record.facts.class_names)) if record else form


def record_of(model: keras.Model) -> Record | None:
    """A plain model has one only in the process that exported it."""
    return model.record if isinstance(model, StochasticModel) else exported_record(model)


def digest_of(model: keras.Model) -> str:
    """The same before and after saving."""
    if isinstance(model, StochasticModel):
        return model.digest()
    return with_preprocessor(saved_digest(model), model)


def tries_of(model: keras.Model) -> int:
    """How many priors and calls of `fit_and_certify` it may have been picked from."""
    record = record_of(model)
    return record.facts.candidates * record.facts.attempts if record else mark_of(model).tries


def history_of(model: keras.Model) -> History:
    record, mark = record_of(model), mark_of(model)
    if record is None:
        return History(
            candidates=mark.tries, needs_groups=mark.grouped, has_unsorted_classes=mark.unsorted
        )
    facts, is_stochastic = record.facts, isinstance(model, StochasticModel)
    if is_stochastic:
        # A posterior that has moved without any rows was given its values from elsewhere.
        has_moved = any(each.has_moved for each in model.distributions)
        is_as_recorded = bool(record.used_rows.rows) or not has_moved
    else:
        is_as_recorded = is_as_exported(model)
    has_unseen_training = model.has_unseen_training() if is_stochastic else facts.unseen_training
    has_scale_grid = is_stochastic and any(each.prior_count > 1 for each in model.distributions)
    prior_met_the_rows = has_scale_grid or facts.scaler_price > 0
    has_groups = len(record.prior_rows.groups) + len(record.used_rows.groups) > 0
    return History(
        prior_rows=record.prior_rows,
        used_rows=record.used_rows,
        is_whole=is_as_recorded and not has_unseen_training,
        is_as_recorded=is_as_recorded,
        candidates=facts.candidates,
        attempts=facts.attempts,
        needs_groups=has_groups or mark.grouped,
        has_unsorted_classes=mark.unsorted,
        is_stochastic=is_stochastic,
        is_converted=is_stochastic and not is_view(model),
        is_at_its_prior=is_stochastic and not prior_met_the_rows and _has_no_kl(model),
        has_scale_grid=has_scale_grid,
        has_paid_scaler=facts.scaler_price > 0,
        source=facts.source,
        duplicates=facts.duplicates if is_stochastic else None,
        certified_as=facts.predictor,
        draw_seed=facts.draw_seed,
        split=facts.split,
        split_rows=facts.split_rows,
    )


def resolved_loss(
    model: keras.Model, loss: Any, from_logits: bool | None, x: Nest = None
) -> ModelLoss:
    """Without `x`, a stochastic model's outputs are taken as they are known."""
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


def _has_no_kl(model: StochasticModel) -> bool:
    try:
        return model.kl() == 0
    except CertificationError:  # It has no closed form, so the two families differ.
        return False


def _loss_of(
    model: keras.Model, outputs: list[OutputInfo] | None, loss: Any, from_logits: bool | None
) -> ModelLoss:
    resolved = _loss_for(outputs, loss, from_logits)
    has_scales = (record := record_of(model)) and record.facts.outputs in ("normal", "student_t")
    if has_scales and (isinstance(model, StochasticModel) or is_as_exported(model)):
        resolved = resolved.of_the_means()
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
