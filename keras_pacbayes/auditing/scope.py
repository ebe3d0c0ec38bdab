"""Which data a bound speaks of, given how the rows compare with those that the model saw.

`split` keeps identical inputs together. If they are copies, each side is still a fair sample of new
data. If they met by chance, neither side is, and the rows cannot show which is true. So the
statement names that proviso, leaves out the inputs that were trained on, and weighs the rows
as `Rows.shares` describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_pacbayes.auditing.freshness import Role, Seen
from keras_pacbayes.data import withheld
from keras_pacbayes.data.census import has_common_input
from keras_pacbayes.data.label_counts import Shift, largest_shift
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.models.any_model import record_of

# What a population may leave out, as stored files name it, and how a statement says so.
SEEN_BY_PRIOR, SEEN_BY_MODEL, KEPT_BY_SPLIT = "seen_by_prior", "seen_by_model", "kept_by_split"
_LEFT_OUT = {
    SEEN_BY_PRIOR: "with no input that the prior saw in training",
    SEEN_BY_MODEL: "with no input that the model saw in training",
    KEPT_BY_SPLIT: "(but for a frequent input that the split left out)",
}

COPIES = "the repeated inputs in its data are copies, not chance repeats"
DECLARED_TAILS = "the user's unproved assumption about the loss's tails holds"

_NARROWED_IN_FORMAT_1 = "with no input that the prior saw"
_NATURAL = 'To cover it all, pass `duplicates="natural"` both when you split and when you certify.'
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Scope:
    """`leaves_out`, `provisos` and `cautions` are those of `Certificate`.

    Attributes:
        omits_common_input: whether a frequent input is left out.
        once_weight: for `Rows`.
    """

    leaves_out: tuple[str, ...] = ()
    provisos: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    omits_common_input: bool = False
    once_weight: float = 1.0

    def joined(self, other: "Scope") -> "Scope":
        """For a statement that rests on both."""

        def union(name: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys([*getattr(self, name), *getattr(other, name)]))

        return Scope(
            leaves_out=union("leaves_out"),
            provisos=union("provisos"),
            cautions=union("cautions"),
            omits_common_input=self.omits_common_input or other.omits_common_input,
            once_weight=max(self.once_weight, other.once_weight),
        )

    def population(self, label: int | str | None = None) -> str:
        """In words, within one true class if `label` is given."""
        data = "new data" if label is None else f"new data whose true class is {label!r}"
        return " ".join([data, *(_LEFT_OUT[reason] for reason in self.leaves_out)])


def scope_of(rows: Rows, seen: Sequence[Seen], role: Role) -> Scope:
    scope = _given_the_training_rows(rows, seen, role)
    if scope.omits_common_input or not withheld.lacks_a_common_input(rows.census):
        return scope
    caution = (
        "`split` kept a frequent input from these rows, so the figure for all new data may be far "
        f"higher. {_NATURAL}"
    )
    return replace(
        scope,
        leaves_out=(*scope.leaves_out, KEPT_BY_SPLIT),
        provisos=(COPIES,),
        cautions=(*scope.cautions, caution),
        omits_common_input=True,
    )


def _given_the_training_rows(rows: Rows, seen: Sequence[Seen], role: Role) -> Scope:
    repeating = [each.rows for each in seen if each.rows.has_repeats]
    if rows.duplicates == "natural" or not seen or not (repeating or rows.merges_copies):
        return Scope()
    trained_on = len(np.unique(np.concatenate([each.rows.inputs for each in seen])))
    once_weight = 1 + trained_on / len(np.unique(rows.census.inputs))
    if not repeating:
        return Scope(provisos=(COPIES,), once_weight=once_weight)
    share = max(each.counts[each.counts > 1].sum() / each.rows for each in repeating)
    caution = (
        f"Repeated inputs make up {share:.0%} of the training rows. If they recur in new data, "
        "this bound leaves them out, and the figure for all new data may be far higher. "
        f"{_NATURAL}"
    )
    return Scope(
        leaves_out=(SEEN_BY_MODEL if role is Role.HELD_OUT else SEEN_BY_PRIOR,),
        provisos=(COPIES,),
        cautions=(caution,) if share >= _NOTABLE_SHARE else (),
        omits_common_input=any(has_common_input(each.counts) for each in repeating),
        once_weight=once_weight,
    )


def omits_common_input(model: keras.Model, leaves_out: Sequence[str]) -> bool:
    """`Scope.omits_common_input`, for a stored statement that the prior's rows may narrow."""
    if KEPT_BY_SPLIT in leaves_out:
        return True
    record = record_of(model)
    return bool(record and leaves_out and has_common_input(record.prior_rows.counts))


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


def label_cautions(rows: Rows, seen: Sequence[Seen]) -> list[str]:
    """No refusal: a network may rightly train on rebalanced rows, or on other data."""
    counts = rows.census.class_counts()
    shifts = (largest_shift(each.rows.classes, counts) for each in seen)
    return [shift_in_words(shift) for shift in shifts if shift][:1]


def shift_in_words(shift: Shift) -> str:
    return (
        f"The label frequencies differ far beyond chance: class {shift.label} makes up "
        f"{shift.before:.1%} of the training rows, but {shift.now:.1%} of the certified rows. The "
        "bound holds only for new data like the certified rows. Unless the training rows alone "
        "were rebalanced or came from elsewhere, split again at random."
    )
