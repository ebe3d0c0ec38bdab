"""Checking that rows have had no part in shaping a posterior."""

from typing import Any

import keras

from keras_pacbayes import _graph
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.prior_data import read_prior_data
from keras_pacbayes.models.stochastic_model import StochasticModel

REMEDY = "Use rows that were set aside before any training."


def stale_rows(model: keras.Model, census: Census, duplicates: str, trained_on: Any) -> list[str]:
    """`trained_on` declares training rows that the model's record could not take in."""
    if not isinstance(model, StochasticModel):
        problems = declared_overlap(census, duplicates, trained_on)
        if any(isinstance(part.layer, StochasticModel) for part in _graph.layers_of(model)):
            problems.append("`model` wraps a stochastic model. Pass that itself, with its record.")
        return problems
    record = model.record
    problems = record.prior_rows.problems(census, duplicates, "the prior saw", REMEDY)
    seen_by = "the posterior was trained or certified on"
    problems += record.used_rows.problems(census, duplicates, seen_by, REMEDY)
    if record.facts.unseen_training and trained_on is None:
        problems.append(
            "The posterior was trained on a dataset or in a custom loop, whose rows were not "
            "recorded. Pass them as `trained_on=`, so that these can be shown to be fresh."
        )
    return problems + declared_overlap(census, duplicates, trained_on)


def declared_overlap(census: Census, duplicates: str, trained_on: Any) -> list[str]:
    if trained_on is None:
        return []
    footprint, _ = read_prior_data(trained_on, "trained_on")
    return footprint.problems(census, duplicates, "are in `trained_on`", REMEDY)
