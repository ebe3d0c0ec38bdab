"""Whether rows are new to whatever must not have seen them."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.declared import footprint_of
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.models.any_model import has_whole_record, needs_groups, record_of
from keras_pacbayes.models.artefacts.stored import StoredPredictions
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph

_SET_ASIDE = "Use rows that were set aside before any training."
_SECOND_PART = "Certify only the second part of `split`, and train the prior only on the first."


class Role(enum.Enum):
    """What rows are for, which decides who may have seen them."""

    PAC_BAYES = enum.auto()
    """The posterior may have trained on them, and the prior may not."""

    HELD_FROM_PRIOR = enum.auto()
    """They test the prior's network."""

    HELD_OUT = enum.auto()
    """They test the model as it is now, so nothing may have seen them."""


class Declared(NamedTuple):
    """What a user says of the rows, in the arguments of these names.

    Attributes:
        subject: the model, as a statement calls it.
        rows: the same for the rows.
    """

    trained_on: Any = None
    held_out: bool = False
    prevalence: str | None = None
    subject: str = "the model"
    rows: str = "these rows"

    def check(self) -> None:
        if not isinstance(self.held_out, bool | np.bool_):
            raise ValueError(
                "`held_out` must be True or False. Pass the training rows as `trained_on=`. "
                f"Received: an object of type {type(self.held_out).__name__}"
            )
        if self.prevalence is not None:
            validate.choice("prevalence", self.prevalence, ("rows", "training"))


class Seen(NamedTuple):
    """Rows that must not come again. `by` completes "rows that ..."."""

    rows: Footprint
    by: str
    remedy: str

    def problems(self, census: Census, duplicates: str) -> list[str]:
        found = self.rows.problems(census, duplicates, self.by, self.remedy)
        if census.groups is not None and len(self.rows.ungrouped):
            found.append(
                f"{len(self.rows.ungrouped):,} of the inputs that {self.by} have no group id, so a "
                "shared group could not be detected. Declare those rows with their ids: as "
                "`prior_data=(x, y, groups)` when the prior is made, or else as "
                "`trained_on=(x, y, groups)`."
            )
        return found


def seen_rows(
    model: keras.Model, role: Role, trained_on: Sequence[Census], certified: Census | None = None
) -> list[Seen]:
    """All that is known of the rows that may not be among those in this role.

    Args:
        trained_on: what the user declares. `fit` records no groups, so it also supplies those.
        certified: rows that the same call certifies on.
    """
    found, known = [], [*trained_on, *([certified] if certified else [])]
    if record := record_of(model):
        remedy = _SET_ASIDE if role is Role.HELD_OUT else _SECOND_PART
        found.append(Seen(_with_groups(record.prior_rows, known), "the prior saw", remedy))
    if record and role is Role.HELD_OUT:
        used = _with_groups(record.used_rows, known)
        found.append(Seen(used, "the posterior was trained or certified on", _SET_ASIDE))
    if role is not Role.PAC_BAYES:
        found.append(Seen(footprint_of(trained_on), "are in `trained_on`", _SET_ASIDE))
    if certified:
        found.append(Seen(Footprint.of(certified), "are being certified", _SET_ASIDE))
    return [each for each in found if each.rows.rows]


def knows_training(model: keras.Model, role: Role, declared: Declared) -> bool:
    """Whether `seen_rows` are all that matter in this role. If not, the user must vouch."""
    if declared.trained_on is not None or role is not Role.HELD_OUT:
        return True
    record = record_of(model)
    return bool(record and not record.facts.unseen_training and has_whole_record(model))


def record_problems(
    model: keras.Model, role: Role, census: Census, declared: Declared, seen: Sequence[Seen]
) -> list[str]:
    """What else the model's record shows, or fails to."""
    if any(isinstance(part.layer, StochasticModel) for part in graph.layers_of(model)[1:]):
        return ["`model` wraps a stochastic model. Pass that itself, with its record."]
    record, problems = record_of(model), []
    if record and role is not Role.HELD_OUT:
        used = "the posterior was trained or certified on"
        problems += record.used_rows.column_problems(census, used)
    is_named = any(len(each.rows.groups) for each in seen)
    if census.groups is None and needs_groups(model) and not is_named:
        problems.append(
            "The rows that the model was trained or certified on came in groups, and these have "
            "none. Pass `groups=`."
        )
    is_vouched_for = declared.held_out or isinstance(model, StoredPredictions)
    if not (is_vouched_for or knows_training(model, role, declared)):
        problems.append(
            f"{_why_unknown(model, declared.subject)} Pass its training rows as `trained_on=`, to "
            "have these checked against them. Or pass `held_out=True`, to declare that these had "
            "no part in its training, tuning or choice."
        )
    return problems


def _why_unknown(model: keras.Model, subject: str) -> str:
    if isinstance(model, StochasticModel):
        return (
            "The posterior was trained on a dataset, in a custom loop or in another model, or its "
            "weights were set, so its rows were not recorded."
        )
    return f"Nothing records all the rows that {subject} has seen, and a bound on those is false."


def _with_groups(rows: Footprint, known: Sequence[Census]) -> Footprint:
    for census in known:
        named = np.isin(census.inputs, rows.ungrouped)
        if census.groups is not None and named.any():
            rows = rows.merged(Footprint.of(census.subset(named)))
    return rows
