"""Which predictor and which data a statement speaks of, and on which conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_pacbayes.data.footprint import Footprint

# What a stored statement may leave out, as its file names it, and how it says so.
SEEN_BY_PRIOR, SEEN_BY_MODEL, KEPT_BY_SPLIT = "seen_by_prior", "seen_by_model", "kept_by_split"
LEFT_OUT = {
    SEEN_BY_PRIOR: "with no input that the prior saw in training",
    SEEN_BY_MODEL: "with no input that the model saw in training",
    KEPT_BY_SPLIT: "(but for a frequent input that the split left out)",
}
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

    leaves_out: Sequence[str] = ()
    provisos: Sequence[str] = ()
    cautions: Sequence[str] = ()

    def joined(self, other: "Scope") -> "Scope":
        """For a statement that rests on both."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Scope(*(tuple(dict.fromkeys([*ours, *theirs])) for ours, theirs in pairs))

    def population(self, label: int | str | None = None) -> str:
        """In words, within one true class if `label` is given."""
        data = "new data" if label is None else f"new data whose true class is {label!r}"
        return " ".join([data, *(LEFT_OUT[reason] for reason in self.leaves_out)])


def omits_common_input(prior_rows: Footprint, leaves_out: Sequence[str]) -> bool:
    """Whether a stored statement leaves out an input that is too frequent to be a copy."""
    if not (leaves_out and prior_rows.rows):
        return KEPT_BY_SPLIT in leaves_out
    counts = prior_rows.counts
    is_common = counts.max() >= max(10, 5 * np.median(counts), counts.sum() / 200)
    return bool(is_common) or KEPT_BY_SPLIT in leaves_out


class Kind(NamedTuple):
    """A way of predicting that a statement can cover.

    Attributes:
        name: as a result records it.
        description: what is covered and what is not, for a reader.
        subject: whose loss a statement speaks of.
        condition: for a random one, what a statement would be false without.
    """

    name: str
    description: str
    subject: str = "the model's"
    condition: str = ""

    @property
    def is_random(self) -> bool:
        return bool(self.condition)

    def when(self, terms: Mapping[str, float]) -> str:
        return self.condition.format(votes=terms.get("votes", 1))


GIBBS = Kind(
    "gibbs",
    "A new draw of the weights for each prediction, as `sample_predictions` makes. "
    "`model.predict` uses the posterior mean, which this certificate does not cover.",
    condition=", when its weights are drawn anew for each prediction",
)
VOTE = Kind(
    "vote",
    "The class that most of several draws predict, with new draws for each prediction. One frozen "
    "ensemble is not covered.",
    condition=", when each prediction is a vote of at least {votes:g} new draws of its weights",
)
DRAW = Kind(
    "draw",
    "One fixed draw of the weights, which `export` gives. `model.predict` is not covered.",
    "the exported model's",
)
MEAN = Kind("mean", "The posterior mean, as `model.predict` uses and `export` gives.")
PRIOR = Kind(
    "prior",
    "The prior network, without noise. The trained posterior is not covered.",
    "the prior network's",
)
NETWORK = Kind("network", "The network as it is, in inference mode.")
FILE = Kind("file", "The .tflite file that has the recorded SHA-256.", "the .tflite model's")
FUNCTION = Kind("function", "The function that was given, as it was then.")
PREDICTIONS = Kind("predictions", "The model that made the given predictions.")

IN_KERAS = {kind.name: kind for kind in (GIBBS, VOTE, DRAW, MEAN, PRIOR, NETWORK)}
KINDS = IN_KERAS | {kind.name: kind for kind in (FILE, FUNCTION, PREDICTIONS)}


def kind_named(name: str) -> Kind:
    """A later release may know more kinds. Its results still print."""
    return KINDS.get(name, Kind(name, name))
