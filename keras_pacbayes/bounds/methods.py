"""The table of PAC-Bayes formulas with a fixed prior. Each is a `method=` of `certify`."""

from collections.abc import Callable
from typing import NamedTuple

from keras_pacbayes.bounds import classical
from keras_pacbayes.bounds.classical import Terms

_MONTE_CARLO_SHARE = 0.2


class Formula(NamedTuple):
    """`title` is what a certificate prints as its method."""

    title: str
    bound: Callable[[Terms], float]


FORMULAS = {
    "kl": Formula("PAC-Bayes-kl", classical.pac_bayes_kl),
    "mixture": Formula("Catoni's bound, averaged over lambda", classical.mixture),
    "catoni": Formula("Catoni's bound, on a fixed grid", classical.catoni),
    "mcallester": Formula("McAllester's bound", classical.mcallester),
}


def split_delta(delta: float, **fractions: float) -> dict[str, float]:
    """The Monte Carlo step and any others get their fractions, and the inequality the rest."""
    fractions = {"monte_carlo": _MONTE_CARLO_SHARE, **fractions}
    shares = {name: fraction * delta for name, fraction in fractions.items()}
    return {"pac_bayes": delta - sum(shares.values()), **shares}
