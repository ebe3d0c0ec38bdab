"""Reading rows for a model, and trying the model and the loss on them."""

import functools
from typing import Any, NamedTuple

import keras

from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given, Source, open_source
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.losses.binding.resolving import check_loss, is_custom
from keras_pacbayes.models.any_model import form_of, network_of
from keras_pacbayes.network.inputs import check_inputs, check_values, without_blanks
from keras_pacbayes.training.loss_setup import check_from_logits, checked_loss
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss


class Reading(NamedTuple):
    """The arguments of `certify` that say how rows are counted and scored."""

    loss: Any = "zero_one"
    duplicates: str = "copies"
    from_logits: bool | None = None


def read_labelled(
    model: keras.Model, given: Given, reading: Reading, form: InputForm | None = None
) -> tuple[Rows, ModelLoss]:
    """`given.x` may be rows that were read with the same loss. `form` replaces the model's own."""
    from_logits = declared_from_logits(model, reading.from_logits)
    if isinstance(given.x, Rows):
        return given.x, checked_loss(model, reading.loss, from_logits, given.x.probe)
    source, loss = open_labelled(model, given, reading, form)
    check = functools.partial(check_values, network_of(model))
    rows = Rows.read(given, source, reading.duplicates, loss.read_labels, check)
    if is_custom(reading.loss):  # Only distinct rows show whether it reads the rest of its batch.
        checked_loss(model, reading.loss, from_logits, rows.probe)
    return rows, loss


def open_labelled(
    model: keras.Model, given: Given, reading: Reading, form: InputForm | None = None
) -> tuple[Source, ModelLoss]:
    """The data, and the loss after a trial on a few rows."""
    check_loss(reading.loss)
    from_logits = declared_from_logits(model, reading.from_logits)
    source = open_source(given.x, given.y, form or form_of(model))
    trial = without_blanks(source.trial_rows(TRIAL_ROWS))
    return source, checked_loss(model, reading.loss, from_logits, trial)


def read_unlabelled(model: keras.Model, given: Given, duplicates: str, argument: str = "x") -> Rows:
    check = functools.partial(check_values, network_of(model))
    return Rows.read(given, open_inputs(model, given.x, argument), duplicates, check=check)


def open_inputs(model: keras.Model, x: Any, argument: str = "x") -> Source:
    """Rows that need no labels, after a trial on a few."""
    source = open_source(x, None, form_of(model), needs_labels=False)
    check_inputs(network_of(model), without_blanks(source.trial_rows(2)).x, argument)
    return source


def declared_from_logits(model: keras.Model, from_logits: bool | None) -> bool | None:
    """The argument, or else what the model was compiled with."""
    compiled = getattr(model, "loss", None)
    if check_from_logits(from_logits) is None and isinstance(compiled, PacBayesLoss):
        return compiled.from_logits
    return from_logits
