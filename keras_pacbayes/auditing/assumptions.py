"""What a guarantee rests on, in words for the reader: what was checked, and what cannot be."""

from collections.abc import Sequence

import keras

from keras_pacbayes._support.text import some
from keras_pacbayes.auditing.freshness import Role, Seen
from keras_pacbayes.auditing.preprocessor_checks import is_preprocessed
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.models.any_model import candidates_of
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.artefacts.stored import StoredPredictions
from keras_pacbayes.models.stochastic_model import StochasticModel

UNUSED_ROWS = (
    "These rows had no part in training, tuning or choosing the model, or in fitting any scaler or "
    "vocabulary."
)
ONE_ATTACK = (
    "The attack was fixed without looking at these rows. The bound covers this attack alone, and "
    "another may cause more errors."
)

_MOST_COLUMNS = 100


def about_rows(rows: Rows) -> list[str]:
    units = "groups" if rows.unit == "group" else "examples"
    found = [
        f"The {units} were drawn independently from one distribution, and new data come from the "
        "same one. None were kept or dropped because of the model's errors."
    ]
    found += _about_repeats(rows)
    if is_preprocessed(rows):
        found.append(
            "New rows go through the Task's preprocessor as its `predict` runs it in tf.data. "
            "Called directly or under Grain, keras-hub's tokenizers split a few texts differently."
        )
    if names := rows.source.form.classes:
        found.append(
            f"The model's classes, numbered from 0, are {some(names, _MOST_COLUMNS)}, and new data "
            "have no other."
        )
    columns = rows.census.columns
    if columns != tuple(map(str, range(len(columns)))):
        found.append(f"New rows have these columns, in this order: {some(columns, _MOST_COLUMNS)}.")
    return found


def _about_repeats(rows: Rows) -> list[str]:
    if rows.duplicates == "natural":
        return [
            "Identical inputs are independent examples, not copies, as the user declares. Among "
            "such repeats, a row that the model saw cannot always be detected."
        ]
    across = " across groups" if rows.unit == "group" else ""
    found = [
        f"No rows are altered copies of each other or of training rows, or share a source{across}."
    ]
    if rows.has_repeats and rows.duplicates == "copies":
        found.append(
            "Identical inputs are copies, as the user declares, and count once in n. How often a "
            "row was copied has nothing to do with its loss."
        )
    elif rows.has_repeats:
        found.append(
            "Identical inputs are either all chance repeats, or all copies that were made "
            f"regardless of their loss. The bound is the larger of one on all {rows.census.rows:,} "
            f"rows, and one on the {rows.n:,} {rows.unit}s that are left if copies count once and "
            "those seen in training not at all."
        )
    return found


def _about_prior_training(model: StochasticModel) -> list[str]:
    facts, seen = model.record.facts, model.record.prior_rows
    found = []
    if facts.source == "untrained":
        found.append("The prior network was untrained, as the user declares.")
    if facts.source == "pretrained":
        found.append(
            "The prior network was pretrained on data independent of these rows, as the user "
            "declares."
        )
    if seen.rows:
        others = "further rows" if facts.source else "rows"
        found.append(
            f"The prior network was trained on no {others} but the {seen.rows:,} recorded for it."
        )
    if len(seen.ungrouped):
        found.append("No source, such as a patient or a document, is on both sides of the split.")
    return found


def about_candidates(candidates: int) -> list[str]:
    """For a bound from held-out rows."""
    if candidates == 1:
        return [UNUSED_ROWS]
    return [
        f"These rows at most picked the model from {candidates:,} that were fixed without them. "
        "They had no other part in training or tuning it, or in fitting any scaler or vocabulary."
    ]


def about_model(model: keras.Model, role: Role, attempts: int) -> list[str]:
    if role is Role.PAC_BAYES:
        return _about_prior(model, attempts)
    if isinstance(model, Artefact):
        return [UNUSED_ROWS, *model.assumptions()]
    training = _about_prior_training(model) if isinstance(model, StochasticModel) else []
    return [*training, *about_candidates(candidates_of(model))]


def _about_prior(model: StochasticModel, attempts: int) -> list[str]:
    facts, found = model.record.facts, _about_prior_training(model)
    tried = f"At most {facts.candidates:,} priors were" if facts.candidates > 1 else "One prior was"
    each = " for each attempt" if attempts > 1 else ""
    scale = "the prior's scale"
    if any(layer.prior_count > 1 for layer in model.distributions):
        scale = "the grid of the prior's scales (the choice on it is paid for)"
    found.append(
        f"These rows had no part in choosing the architecture, {scale}, the split, the loss, any "
        f"scaler or vocabulary, or when the prior's training stopped. {tried} tried{each}."
    )
    return found


def about_attempts(attempts: int) -> list[str]:
    if attempts == 1:
        return ["This result was not picked as the best of several certificates."]
    return [f"This result was picked from at most {attempts:,} certificates."]


def declared_prior(model: keras.Model) -> str:
    if not isinstance(model, StochasticModel):
        return ""
    facts, rows = model.record.facts, model.record.prior_rows.rows
    return ", then ".join(filter(None, [facts.source, f"learnt on {rows:,} rows" if rows else ""]))


def checks_left_out(model: keras.Model, knows_training: bool) -> list[str]:
    found = [model.not_checked] if isinstance(model, Artefact) else []
    if not (knows_training or isinstance(model, StoredPredictions)):
        found.append("Whether the model trained on these rows. The user declares that it did not.")
    return [f"Not checked: {text}" for text in found]


def _compared(seen: Seen, rows: Rows) -> str:
    shared = seen.rows.has_seen(rows.census).sum()
    found = f"{shared:,} have the same input as one" if shared else "none is an exact copy of one"
    return f"The rows were compared with the {seen.rows.rows:,} that {seen.by}, and {found}."


def checks_made(model: keras.Model, role: Role, seen: Sequence[Seen], rows: Rows) -> list[str]:
    checks = [_compared(each, rows) for each in seen]
    if isinstance(model, StoredPredictions):
        return ["The labels are valid."]
    if isinstance(model, Artefact):
        return [
            *checks,
            "The rows are one finite set, the same on every pass, with valid labels.",
            "On rows from across the data, no output depended on batch mates or earlier calls.",
        ]
    if isinstance(model, StochasticModel) and role is not Role.HELD_OUT:
        checks.append("The prior and all frozen weights and statistics are as at conversion.")
    if isinstance(model, StochasticModel) and model.record.facts.source == "untrained":
        checks.append("The prior network shows no sign of training.")
    return [
        *checks,
        "The rows are one finite set, the same on every pass, with valid labels and no blanks that "
        "the model leaves unfilled.",
        "On rows from across the data, no output depended on batch mates, earlier rows or unseeded "
        "noise, and none differed from that of `predict`.",
    ]
