"""Reading rows for a model, and trying the model and the loss on them."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_pacbayes.auditing import classes, predictions
from keras_pacbayes.data.census import RowCheck
from keras_pacbayes.data.identifiers import named_as_ids, refuse_repeating_ids
from keras_pacbayes.data.reading.class_names import are_counted, order_in
from keras_pacbayes.data.reading.forms import InputForm, is_table
from keras_pacbayes.data.reading.sources import Given, Source, open_source
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.losses.binding.resolving import check_loss, is_custom
from keras_pacbayes.models.any_model import form_of, network_of
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.artefacts.function import UsersFunction
from keras_pacbayes.models.artefacts.ordering import require_names
from keras_pacbayes.network.inputs import check_inputs, check_labels, check_values, without_blanks
from keras_pacbayes.training.loss_setup import (
    check_from_logits,
    checked_loss,
    loss_and_outputs,
    tried_on,
)
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss


class Reading(NamedTuple):
    """The arguments of `certify` that say how rows are counted and scored."""

    loss: Any = "zero_one"
    duplicates: str | None = None
    from_logits: bool | None = None
    class_names: tuple[str, ...] = ()


def read_labelled(
    model: keras.Model, given: Given, reading: Reading, form: InputForm | None = None
) -> tuple[Rows, ModelLoss]:
    """`given.x` may be rows that were read with the same loss. `form` replaces the model's own."""
    from_logits = declared_from_logits(model, reading.from_logits)
    if isinstance(given.x, Rows):
        return given.x, checked_loss(model, reading.loss, from_logits, given.x.probe)
    source, loss = open_labelled(model, given, reading, form)
    rows = Rows.read(given, source, reading.duplicates, loss.read_labels, _row_check(model))
    if is_custom(reading.loss):  # Only distinct rows show whether it reads the rest of its batch.
        checked_loss(model, reading.loss, from_logits, rows.probe)
    return rows, loss


def open_labelled(
    model: keras.Model, given: Given, reading: Reading, form: InputForm | None = None
) -> tuple[Source, ModelLoss]:
    """The data, and the loss after a trial on a few rows."""
    check_loss(reading.loss)
    from_logits = declared_from_logits(model, reading.from_logits)
    if form is None:
        form = form_of(model)
        refuse_repeating_ids(spare_columns(model, given.x), given.groups)
    source = open_source(given.x, given.y, replace(form, classes=()))
    names, ordered = reading.class_names or form.classes, order_in(given.y)
    if isinstance(model, Artefact):
        names = predictions.match(model, source, reading.loss, names or ordered) or names
    trial = without_blanks(source.trial_rows(TRIAL_ROWS))
    if isinstance(model, Artefact):
        require_names(model.outputs_for(trial.x), y=trial.y, loss=reading.loss)
    found = loss_and_outputs(model, reading.loss, from_logits, trial.x)
    if not names:
        names = classes.names_for_scores(source, trial, found[0], ordered)
        if not (ordered or are_counted(names)):
            classes.check_may_be_sorted(model)
    if not names:
        return source, tried_on(trial, reading.loss, found)
    source = open_source(given.x, given.y, replace(form, classes=names))
    trial = without_blanks(source.trial_rows(TRIAL_ROWS))
    classes.check_names(names, found[0])
    return source, checked_loss(model, reading.loss, from_logits, trial)


def read_unlabelled(
    model: keras.Model, given: Given, duplicates: str | None, argument: str = "x"
) -> Rows:
    refuse_repeating_ids(spare_columns(model, given.x), Given.of(*given).groups)
    source = open_inputs(model, given.x, argument)
    return Rows.read(given, source, duplicates, check=_row_check(model))


def open_inputs(model: keras.Model, x: Any, argument: str = "x") -> Source:
    """Rows that need no labels, after a trial on a few."""
    source = open_source(x, None, form_of(model), needs_labels=False)
    trial = without_blanks(source.trial_rows(2)).x
    if isinstance(model, Artefact):
        model.raw_outputs(trial)  # Raises if it cannot run on them.
    else:
        check_inputs(network_of(model), trial, argument)
    return source


def spare_columns(model: keras.Model, x: Any) -> dict[Any, Any]:
    """Those that the model does not take, and any index or unread column that names a source."""
    spare = form_of(model).spare_columns(x)
    if not is_table(x):
        return spare
    levels = {name: x.index.get_level_values(name) for name in x.index.names if name}
    if isinstance(model, UsersFunction):  # It is given every column.
        spare |= {name: x[name] for name in named_as_ids(x) if not model.reads(x, name)}
    return spare | named_as_ids(levels)


def _row_check(model: keras.Model) -> RowCheck:
    """An artefact is measured as it is deployed, whatever it makes of blank inputs."""
    if isinstance(model, Artefact):
        return check_labels
    return functools.partial(check_values, network_of(model))


def declared_from_logits(model: keras.Model, from_logits: bool | None) -> bool | None:
    """The argument, or else what the model was compiled with."""
    compiled = getattr(model, "loss", None)
    if check_from_logits(from_logits) is None and isinstance(compiled, PacBayesLoss):
        return compiled.from_logits
    return from_logits
