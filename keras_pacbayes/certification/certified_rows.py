"""Finding again, in what a user gives to `verify`, the rows that a certificate was issued on."""

from typing import Any

import keras

from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.loss_record import recorded_loss
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.certification.scope import shift_in_words
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.label_counts import largest_shift
from keras_pacbayes.data.splitting import Labelled, SplitRule, split_rows
from keras_pacbayes.models.stochastic_model import form_of


def certified_rows(
    certificate: Certificate, model: keras.Model, data: Labelled, loss: Any
) -> tuple[Sample, list[str]]:
    """The rows, and any cautions about how they were split off."""
    form = form_of(model)
    found = _read(certificate, model, data, loss, form)
    is_certified = found[0].census.digest == certificate.digests.get("data")
    if is_certified or not isinstance(data.x, dict) or "class" in certificate.terms:
        return found
    # Format 1 also fingerprinted the entries of a dict that the model does not take.
    return _read(certificate, model, data, loss, InputForm((), form.row_shapes))


def _read(
    c: Certificate, model: keras.Model, data: Labelled, loss: Any, form: InputForm
) -> tuple[Sample, list[str]]:
    loss, from_logits = recorded_loss(c.loss_config) if loss is None else (loss, None)

    def read(rows: Labelled) -> Sample:
        return read_sample(model, *rows, c.duplicates, loss, from_logits, form=form)

    sample = read(data)
    if "prior_fraction" not in c.terms or sample.census.rows == c.rows:
        return sample, []
    seed, version = c.terms.get("split_seed", 0), c.terms.get("split_version", 1)
    rule = SplitRule(c.terms["prior_fraction"], int(seed), int(version))
    first, second = map(read, split_rows(data, rule, c.duplicates, form))
    shift = largest_shift(first.census.class_counts(), second.census.class_counts())
    return second, [shift_in_words(shift)] if shift else []
