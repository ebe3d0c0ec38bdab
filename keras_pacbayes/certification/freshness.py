"""Checking that rows have had no part in shaping a posterior."""

from typing import Any

import keras

from keras_pacbayes import _graph
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.prior_data import read_prior_data
from keras_pacbayes.models.record import EXPORTED, Record
from keras_pacbayes.models.stochastic_model import StochasticModel

REMEDY = "Use rows that were set aside before any training."


def record_of(model: keras.Model) -> Record | None:
    return model.record if isinstance(model, StochasticModel) else EXPORTED.get(model)


def stale_rows(model: keras.Model, census: Census, duplicates: str, trained_on: Any) -> list[str]:
    """`trained_on` declares training rows that the model's record could not take in."""
    record = record_of(model)
    if record is None:
        problems = declared_overlap(census, duplicates, trained_on)
        if any(isinstance(part.layer, StochasticModel) for part in _graph.layers_of(model)):
            problems.append("`model` wraps a stochastic model. Pass that itself, with its record.")
        return problems
    problems = record.prior_rows.problems(census, duplicates, "the prior saw", REMEDY)
    seen_by = "the posterior was trained or certified on"
    problems += record.used_rows.problems(census, duplicates, seen_by, REMEDY)
    if record.facts.unseen_training and trained_on is None:
        problems.append(
            "The posterior was trained on a dataset, in a custom loop or in another model, so its "
            "rows were not recorded. Pass them as `trained_on=`, to show that these are fresh."
        )
    return problems + declared_overlap(census, duplicates, trained_on)


def declared_overlap(census: Census, duplicates: str, trained_on: Any) -> list[str]:
    if trained_on is None:
        return []
    footprint, _ = read_prior_data(trained_on, "trained_on")
    return footprint.problems(census, duplicates, "are in `trained_on`", REMEDY)
