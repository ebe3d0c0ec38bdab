"""What is asked alike of a stochastic model and of a plain one."""

import math
from dataclasses import replace

import keras
import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.digests import digest, saved_digest
from keras_pacbayes.models.exported import exported_record, is_as_exported, mark_of
from keras_pacbayes.models.hub.preprocessor_digest import with_preprocessor
from keras_pacbayes.models.record import Record
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import as_stochastic as as_stochastic
from keras_pacbayes.models.views import is_view as is_view
from keras_pacbayes.models.views import require_stochastic as require_stochastic
from keras_pacbayes.network.inputs import input_form
from keras_pacbayes.network.usage import Usage, trace_usage

# A guess at what cannot be traced. It only sets the batch size.
_ACTIVATIONS_PER_INPUT = 32


def network_of(model: keras.Model) -> keras.Model:
    """The centre of a stochastic model's prior, or a plain model itself."""
    return model.network if isinstance(model, StochasticModel) else model


def form_of(model: keras.Model) -> InputForm:
    if isinstance(model, Artefact):
        return model.form
    form = model.input_form() if isinstance(model, StochasticModel) else input_form(model)
    record = record_of(model)
    return replace(form, classes=tuple(record.facts.class_names)) if record else form


def usage_of(model: keras.Model, inputs: Nest) -> Usage:
    if not isinstance(model, Artefact):
        return trace_usage(network_of(model), inputs)
    size = sum(math.prod(leaf.shape[1:]) for leaf in keras.tree.flatten(inputs))
    return Usage((), (), (), frozenset(), (), 0.0, _ACTIVATIONS_PER_INPUT * size, 1)


def record_of(model: keras.Model) -> Record | None:
    """A plain model has one only in the process that exported it."""
    return model.record if isinstance(model, StochasticModel) else exported_record(model)


def digest_of(model: keras.Model) -> str:
    """The same before and after saving."""
    if isinstance(model, StochasticModel):
        return model.digest()
    if isinstance(model, Artefact):
        return digest([model.kind, *model.digests().values()])
    return with_preprocessor(saved_digest(model), model)


def candidates_of(model: keras.Model) -> int:
    """The number of priors that it may have been picked from."""
    record = record_of(model)
    return record.facts.candidates if record else mark_of(model).tries


def attempts_of(model: keras.Model) -> int:
    """The number of calls of `fit_and_certify` that it may have been picked from."""
    record = record_of(model)
    return record.facts.attempts if record else 1


def has_whole_record(model: keras.Model) -> bool:
    """Whether nothing outside its record has shaped it, as far as the audit can tell."""
    if not isinstance(model, StochasticModel):
        return is_as_exported(model)
    # A posterior that has moved without any rows was given its values from elsewhere.
    has_moved = any(np.any(each.standardised()[0]) for each in model.distributions)
    return bool(model.record.used_rows.rows) or not has_moved


def needs_groups(model: keras.Model) -> bool:
    """Whether rows that it was trained or certified on came in groups."""
    record = record_of(model)
    is_recorded = record and len(record.prior_rows.groups) + len(record.used_rows.groups)
    return bool(is_recorded) or mark_of(model).grouped


def is_at_its_prior(model: keras.Model) -> bool:
    """Whether it is stochastic, and yet owes nothing to the rows that its posterior has met."""
    if not isinstance(model, StochasticModel):
        return False
    return model.kl() == 0 and all(each.prior_count == 1 for each in model.distributions)
