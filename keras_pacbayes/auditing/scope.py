"""Which data a bound speaks of, and on which conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes.models.any_model import record_of

# What a stored statement may leave out, as its file names it, and how it says so.
SEEN_BY_PRIOR, SEEN_BY_MODEL, KEPT_BY_SPLIT = "seen_by_prior", "seen_by_model", "kept_by_split"
_LEFT_OUT = {
    SEEN_BY_PRIOR: "with no input that the prior saw in training",
    SEEN_BY_MODEL: "with no input that the model saw in training",
    KEPT_BY_SPLIT: "(but for a frequent input that the split left out)",
}
_NARROWED_IN_FORMAT_1 = "with no input that the prior saw"

COPIES = "the repeated inputs in its data are copies, not chance repeats"
EVENLY_COPIED = "no kind of row was copied more often than others"
DECLARED_TAILS = "the user's unproved assumption about the loss's tails holds"
OWN_PREVALENCE = "its classes are as frequent as in these rows, and not as in training"


def declared_unseen(subject: str = "the model", rows: str = "these rows") -> str:
    return f"{subject} has seen none of {rows}, nor a copy of one (declared, not checked)"


def carried_over(provisos: Sequence[str], model: str, rows: str) -> list[str]:
    """An earlier certificate's provisos, with the names that its model and its rows now have."""
    named = (text.replace("the model has seen", f"{model} has seen") for text in provisos)
    return [text.replace("these rows", rows) for text in named]


@dataclass(frozen=True)
class Scope:
    """Its fields are those of `Certificate`. Only a stored one brings `leaves_out`."""

    leaves_out: tuple[str, ...] = ()
    provisos: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()

    def joined(self, other: "Scope") -> "Scope":
        """For a statement that rests on both."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Scope(*(tuple(dict.fromkeys([*ours, *theirs])) for ours, theirs in pairs))

    def population(self, label: int | str | None = None) -> str:
        """In words, within one true class if `label` is given."""
        data = "new data" if label is None else f"new data whose true class is {label!r}"
        return " ".join([data, *(_LEFT_OUT[reason] for reason in self.leaves_out)])


def omits_common_input(model: keras.Model, leaves_out: Sequence[str]) -> bool:
    """Whether a stored statement leaves out an input that is too frequent to be a copy."""
    record = record_of(model)
    if not (leaves_out and record and record.prior_rows.rows):
        return KEPT_BY_SPLIT in leaves_out
    counts = record.prior_rows.counts
    is_common = counts.max() >= max(10, 5 * np.median(counts), counts.sum() / 200)
    return bool(is_common) or KEPT_BY_SPLIT in leaves_out


def from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields of a scope to a certificate or guarantee, which had only its sentence."""
    upgraded = {"leaves_out": [], "provisos": [], "cautions": [], **content}
    population = content.get("population")
    if isinstance(population, str) and _NARROWED_IN_FORMAT_1 in population:
        words = _LEFT_OUT[SEEN_BY_PRIOR]
        upgraded["population"] = population.replace(_NARROWED_IN_FORMAT_1, words, 1)
        upgraded |= {"leaves_out": [SEEN_BY_PRIOR], "provisos": [COPIES]}
    if isinstance(content.get("terms"), dict) and "chernoff_events" in content["terms"]:
        upgraded["provisos"] = [*upgraded["provisos"], DECLARED_TAILS]
    return upgraded
