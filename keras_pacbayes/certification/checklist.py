"""The checks that a model and its rows have passed, in words for the reader."""

import keras

from keras_pacbayes.models.stochastic_model import StochasticModel

_ALWAYS = [
    "The rows are one finite set, the same on every pass, with valid labels and no NaN.",
    "On trial batches, no output depended on batch mates, earlier rows or unseeded noise.",
]
_UNCHANGED = "The prior and all frozen weights and statistics are as they were at conversion."


def for_certify(model: StochasticModel) -> list[str]:
    checks = [_UNCHANGED, *_against_prior(model), *_ALWAYS]
    if model.record.facts.source == "untrained":
        checks.append("The prior network shows no sign of training.")
    return checks


def for_holdout(model: keras.Model, predictor: str, declared_training: bool) -> list[str]:
    checks = ["No row is among those declared as `trained_on`."] * declared_training
    if predictor == "prior":
        checks += [_UNCHANGED, *_against_prior(model)]
    if predictor == "mean":
        checks += [*_against_prior(model), "No row is recorded as trained or certified on."]
    return [*checks, *_ALWAYS]


def _against_prior(model: StochasticModel) -> list[str]:
    rows = model.record.prior_rows.rows
    text = f"The rows were compared with the {rows:,} that the prior saw, and no leak was detected."
    return [text] if rows else []
