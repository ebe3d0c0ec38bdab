"""What is proved about a rule for abstaining."""

from dataclasses import dataclass, field
from typing import Any

from keras_pacbayes._text import confidence, printable, rounded_up, wrapped
from keras_pacbayes.certification import statement


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """With probability 1 - `delta`, both bounds hold on new data. Neither is about any one input.

    Attributes:
        rejection_rate: an upper bound on the share of predictions that are withheld.
        error: an upper bound on the error rate among the others, or None without labels.
        delta: the whole probability that either is false.
        method: "markov" for Eq. 4, or "holdout".
        n: the number of independent examples or groups behind it.
        population: the data that the bounds speak of.
        provisos: the conditions that the statement itself names.
        cautions: signs that it may say less than it seems to.
        omits_common_input: whether `population` leaves out an input that was frequent in training.
        unit: what `n` counts. Pixels, tokens and a group's rows are averaged within their unit.
        assumptions: what must be true and could not be checked.
    """

    rejection_rate: float
    error: float | None
    delta: float
    method: str
    n: int
    population: str
    provisos: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    omits_common_input: bool = False
    unit: str
    assumptions: list[str]

    def __str__(self) -> str:
        headline = (
            f"With probability at least {confidence(self.delta)}, at most "
            f"{rounded_up(self.rejection_rate, 100)}% of predictions on "
            f"{statement.data_in_words(self.population, self.unit)} are withheld"
        )
        if self.error is not None:
            headline += f", and at most {rounded_up(self.error, 100)}% of the others are wrong"
        assumed = (wrapped(text, "  - ") for text in self.assumptions)
        headline += statement.ending(self.provisos, self.unit)
        cautions = (wrapped(text, "") for text in self.cautions)
        return "\n".join([printable(headline), *cautions, "", "Assumptions", *assumed])


def out_of_range(content: dict[str, Any]) -> list[str]:
    in_range = {
        "rejection_rate": 0 < content["rejection_rate"] <= 1,
        "error": 0 <= (content["error"] or 0) <= 1,
        "delta": 0 < content["delta"] < 1,
    }
    return [name for name, holds in in_range.items() if not holds]
