"""What is proved about a rule for abstaining."""

from dataclasses import dataclass, field
from typing import Annotated

import keras
import msgspec

from keras_pacbayes._support.documents import Probability
from keras_pacbayes._support.padding_label import label_in_words
from keras_pacbayes._support.text import printable, rounded_up, wrapped
from keras_pacbayes.certificates import sentences
from keras_pacbayes.certificates.evidence import Statement
from keras_pacbayes.losses.binding.loss_record import LossConfig
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.network.outputs import output_ranks


@dataclass(frozen=True, kw_only=True)
class Guarantee(Statement):
    """With probability 1 - `delta`, both bounds hold on new data. Neither is about any one input.

    Attributes:
        rejection_rate: an upper bound on the share of predictions that are withheld.
        error: an upper bound on the error rate among the others, or None without labels.
        delta: the whole probability that either is false.
        method: "markov" for Eq. 4, or "holdout".
        n: the number of independent examples or groups behind it.
        population: the data that the bounds speak of.
        counting: how predictions are counted, where not simply one for each example.
        provisos: the conditions that the statement itself names.
        cautions: signs that it may say less than it seems to.
        omits_common_input: whether a stored `population` leaves out a frequent input.
        only_labelled: whether positions that would carry an ignored label are outside both bounds.
        unit: what `n` counts. Pixels, tokens and a group's rows are averaged within their unit.
        assumptions: what must be true and could not be checked.
    """

    rejection_rate: Annotated[float, msgspec.Meta(gt=0, le=1)]
    error: Probability | None
    counting: list[str] = field(default_factory=list)
    omits_common_input: bool = False
    only_labelled: bool = False

    def __str__(self) -> str:
        sample = f"{self.n:,} {'row' if self.unit == 'example' else self.unit}s"
        claim = (
            f"at most {rounded_up(self.rejection_rate, 100)}% of predictions on "
            f"{sentences.data(self.population, sample, self.unit)} are withheld"
        )
        if self.error is not None:
            claim += f", and at most {rounded_up(self.error, 100)}% of the others are wrong"
        if self.counting:
            claim += f" ({'; '.join(self.counting)})"
        headline = sentences.whole(self, claim)
        assumed = (wrapped(text, "  - ") for text in self.assumptions)
        cautions = (wrapped(text, "") for text in self.cautions)
        return "\n".join([printable(headline), *cautions, "", "Assumptions", *assumed])


def counting(model: keras.Model, config: LossConfig, only_labelled: bool) -> list[str]:
    """For `Guarantee`. `only_labelled`: whether the ignored label is outside both bounds."""
    if not config:
        return []
    (scored,), network, found = config, network_of(model), []
    ranks = output_ranks(network)
    if scored.get("threshold", 0.5) != 0.5:
        found.append(f"with classes decided at a threshold of {scored['threshold']}")
    if len(ranks) > 1:
        found.append(f"of the output {scored['output']!r}")
    if not ranks or ranks.get(scored["output"], max(ranks.values())) > 2:
        found.append("as shares of each example's positions, with examples counting equally")
    if (label := scored.get("ignore_label")) is not None:
        where = "for both figures" if only_labelled else "for the errors"
        found.append(f"not counting {label_in_words(label)} {where}")
    return found
