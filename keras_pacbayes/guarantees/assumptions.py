"""What a guarantee rests on and cannot check, in words for the reader."""

from keras_pacbayes._support.text import some
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.predictor import History, Role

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


def is_preprocessed(rows: Rows) -> bool:
    preprocessing = rows.source.form.preprocessing
    return preprocessing is not None and preprocessing.runs_on(rows.census.probes[0].x)


def _about_prior_training(history: History) -> list[str]:
    seen, found = history.prior_rows, []
    if history.source == "untrained":
        found.append("The prior network was untrained, as the user declares.")
    if history.source == "pretrained":
        found.append(
            "The prior network was pretrained on data independent of these rows, as the user "
            "declares."
        )
    if seen.rows:
        others = "further rows" if history.source else "rows"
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


def about_model(history: History, role: Role, attempts: int) -> list[str]:
    found = _about_prior_training(history) if history.is_stochastic else []
    if role is not Role.PAC_BAYES:
        return [*found, *about_candidates(history.candidates)]
    count = history.candidates
    tried = f"At most {count:,} priors were" if count > 1 else "One prior was"
    each = " for each attempt" if attempts > 1 else ""
    scale = "the prior's scale"
    if history.has_scale_grid:
        scale = "the grid of the prior's scales (the choice on it is paid for)"
    return [
        *found,
        f"These rows had no part in choosing the architecture, {scale}, the split, the loss, any "
        f"scaler or vocabulary, or when the prior's training stopped. {tried} tried{each}.",
    ]


def about_attempts(attempts: int) -> list[str]:
    if attempts == 1:
        return ["This result was not picked as the best of several certificates."]
    return [f"This result was picked from at most {attempts:,} certificates."]


def declared_prior(history: History) -> str:
    if not history.is_stochastic:
        return ""
    learnt = f"learnt on {rows:,} rows" if (rows := history.prior_rows.rows) else ""
    return ", then ".join(filter(None, [history.source, learnt]))
