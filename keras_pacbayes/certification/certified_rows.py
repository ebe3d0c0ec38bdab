"""Finding again, among all of a user's rows, those that a certificate was issued on."""

from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes.auditing.reading import Reading, read_labelled
from keras_pacbayes.data.label_counts import largest_shift
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.splitting import SplitRule, divide, part_of, split_digest
from keras_pacbayes.losses.binding.loss_record import recorded_loss
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.models.any_model import form_of, has_whole_record, record_of
from keras_pacbayes.proofs.claim import Evidence

_UNFAIR_SPLIT = (
    "The label frequencies differ far beyond chance between the two sides of the split, so it was "
    "not random, and the certificate may be false. Train and certify again."
)


class CertifiedRows(NamedTuple):
    """`cautions` are about how they were split off. `kept` marks them among `whole`."""

    rows: Rows
    loss: ModelLoss
    cautions: list[str]
    whole: Rows
    kept: np.ndarray


def certified_rows(c: Evidence, model: keras.Model, given: Given, loss: Any) -> CertifiedRows:
    form = form_of(model)
    found = _read(c, model, given, loss, form)
    is_certified = found.rows.census.digest == c.digests.get("data")
    if is_certified or not isinstance(given.x, dict) or "class" in c.terms:
        return found
    # Format 1 also fingerprinted the entries of a dict that the model does not take.
    return _read(c, model, given, loss, replace(form, names=()))


def _read(
    c: Evidence, model: keras.Model, given: Given, loss: Any, form: InputForm
) -> CertifiedRows:
    loss, from_logits = recorded_loss(c.loss_config) if loss is None else (loss, None)
    reading = Reading(loss, c.duplicates, from_logits)
    rows, scoring = read_labelled(model, given, reading, replace(form, classes=(*c.class_names,)))
    if "prior_fraction" not in c.terms or rows.census.rows == c.rows:
        return CertifiedRows(rows, scoring, [], rows, np.ones(rows.census.rows, bool))
    seed, version = c.terms.get("split_seed", 0), c.terms.get("split_version", 1)
    kept = ~divide(rows, SplitRule(c.terms["prior_fraction"], int(seed), int(version)))
    first, second = part_of(rows, ~kept), part_of(rows, kept)
    shift = largest_shift(first.census.class_counts(), second.census.class_counts())
    return CertifiedRows(second, scoring, [_UNFAIR_SPLIT] if shift else [], rows, kept)


class OwnPart(NamedTuple):
    """`kept` marks `rows` among all. `terms` tell `verify` how to find them again."""

    rows: Rows
    kept: np.ndarray
    terms: dict[str, float]


def held_out_part(model: keras.Model, rows: Rows) -> OwnPart:
    """Of the very rows that `fit_and_certify` split for this model, those that it certified."""
    record = record_of(model)
    is_same_data = record and record.facts.split and record.facts.split_rows == split_digest(rows)
    if not (record and is_same_data and has_whole_record(model)):
        return OwnPart(rows, np.ones(rows.census.rows, bool), {})
    kept = ~divide(rows, SplitRule(**record.facts.split))
    return OwnPart(part_of(rows, kept), kept, dict(record.facts.split))
