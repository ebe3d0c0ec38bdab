"""Telling the user when a fit ends no better than a constant prediction."""

import warnings
from collections.abc import Mapping

# Drawn weights make even a poor fit a little worse or better than chance.
_SHARE_OF_CHANCE = 0.95

ADVICE = (
    "Scale the inputs to about [0, 1] and train for longer, without a `prior_scale` and at a "
    "learning rate of at most 0.01. With few rows, learning can cost more KL than it gains: use a "
    "smaller network, `kl_weight=0.1`, or a prior that is learnt, as in `fit_and_certify`."
)


def warn_if_at_chance(error: float, class_counts: Mapping[int, float], classes: int) -> None:
    """`class_counts` are those of the training rows, and empty if they are not known."""
    counts = list(class_counts.values()) or [1.0] * classes
    chance = 1 - max(counts) / sum(counts)
    if error >= _SHARE_OF_CHANCE * chance > 0:
        warnings.warn(
            f"The posterior has not learnt: its error in the last epoch was {error:.0%}, and "
            f"always predicting the commonest class gives about {chance:.0%}. {ADVICE}",
            stacklevel=4,
        )
