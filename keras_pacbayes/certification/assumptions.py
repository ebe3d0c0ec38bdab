"""What a certificate rests on and software cannot check, in words for the reader."""

from keras_pacbayes._text import some
from keras_pacbayes.certification.rows import Rows
from keras_pacbayes.models.stochastic_model import StochasticModel

PREVIOUS_HOLDS = (
    "The assumptions of the earlier certificate hold too, and its rows come from the same "
    "distribution as these."
)
UNUSED_ROWS = (
    "These rows had no part in training, tuning or choosing the network, or in fitting any scaler "
    "or vocabulary."
)
UNLABELLED_ROWS = (
    "The unlabelled rows are independent, come from the same distribution, and had no part in "
    "training, tuning or choosing the model."
)
ONE_ATTACK = (
    "The attack was fixed without looking at these rows. The bound covers this attack alone, and "
    "another may cause more errors."
)

_MOST_COLUMNS = 100


def about_rows(sample: Rows) -> list[str]:
    units = "groups" if sample.unit == "group" else "examples"
    found = [
        f"The {units} were drawn independently from one distribution, and new data come from the "
        "same one. None were kept or dropped because of the model's errors."
    ]
    if sample.duplicates == "natural":
        found.append(
            "Identical inputs are independent examples, not copies, as the user attests. No row is "
            "itself one that must be unseen, which among such repeats cannot always be detected."
        )
    else:
        found.append(
            "Identical inputs count once in n. No other rows are altered copies of each other or "
            f"of the prior's rows, or share a source{' across groups' * (units == 'groups')}."
        )
        found.append(
            "If `split` set these rows aside, new inputs identical to one on its other side are "
            "not covered."
        )
    if sample.merges_copies:
        found.append(
            f"The {sample.census.rows:,} rows count as {sample.n:,} because of identical inputs. "
            "How often a row was copied has nothing to do with its loss."
        )
    columns = sample.census.columns
    if columns != tuple(map(str, range(len(columns)))):
        found.append(f"New rows have these columns, in this order: {some(columns, _MOST_COLUMNS)}.")
    return found


def about_prior_training(model: StochasticModel) -> list[str]:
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
        found.append(
            f"The prior network was trained on no {'further ' * bool(facts.source)}rows but the "
            f"{seen.rows:,} recorded for it."
        )
    if len(seen.ungrouped):
        found.append("No source, such as a patient or a document, is on both sides of the split.")
    return found


def about_candidates(candidates: int) -> list[str]:
    """For a bound from held-out rows."""
    if candidates == 1:
        return [UNUSED_ROWS]
    return [
        f"These rows at most picked the network from {candidates:,} that were fixed without them. "
        "They had no other part in training or tuning it, or in fitting any scaler or vocabulary."
    ]


def about_prior(model: StochasticModel, attempts: int) -> list[str]:
    facts, found = model.record.facts, about_prior_training(model)
    tried = f"At most {facts.candidates:,} priors were" if facts.candidates > 1 else "One prior was"
    found.append(
        "These rows had no part in choosing the architecture, the prior's scale, the split, the "
        f"loss, any scaler or vocabulary, or when the prior's training stopped. {tried} tried"
        f"{' for each attempt' * (attempts > 1)}."
    )
    return found


def about_attempts(attempts: int) -> list[str]:
    if attempts == 1:
        return ["This result was not picked as the best of several certificates."]
    return [f"This result was picked from at most {attempts:,} certificates."]


def declared_prior(model: StochasticModel) -> str:
    facts, rows = model.record.facts, model.record.prior_rows.rows
    return ", then ".join(filter(None, [facts.source, f"learnt on {rows:,} rows" if rows else ""]))
