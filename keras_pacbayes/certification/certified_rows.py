"""Finding again, in what a user gives to `verify`, the rows that a certificate was issued on."""

from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_pacbayes.auditing.reading import Reading, read_labelled
from keras_pacbayes.auditing.scope import shift_in_words
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.data.label_counts import largest_shift
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.splitting import SplitRule, split_rows
from keras_pacbayes.losses.binding.loss_record import recorded_loss
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.models.any_model import form_of


class CertifiedRows(NamedTuple):
    """`cautions` are about how they were split off."""

    rows: Rows
    loss: ModelLoss
    cautions: list[str]


def certified_rows(c: Certificate, model: keras.Model, given: Given, loss: Any) -> CertifiedRows:
    form = form_of(model)
    found = _read(c, model, given, loss, form)
    is_certified = found.rows.census.digest == c.digests.get("data")
    if is_certified or not isinstance(given.x, dict) or "class" in c.terms:
        return found
    # Format 1 also fingerprinted the entries of a dict that the model does not take.
    return _read(c, model, given, loss, replace(form, names=()))


def _read(
    c: Certificate, model: keras.Model, given: Given, loss: Any, form: InputForm
) -> CertifiedRows:
    loss, from_logits = recorded_loss(c.loss_config) if loss is None else (loss, None)
    rows, scoring = read_labelled(model, given, Reading(loss, c.duplicates, from_logits), form)
    if "prior_fraction" not in c.terms or rows.census.rows == c.rows:
        return CertifiedRows(rows, scoring, [])
    seed, version = c.terms.get("split_seed", 0), c.terms.get("split_version", 1)
    first, second = split_rows(rows, SplitRule(c.terms["prior_fraction"], int(seed), int(version)))
    shift = largest_shift(first.census.class_counts(), second.census.class_counts())
    return CertifiedRows(second, scoring, [shift_in_words(shift)] if shift else [])
