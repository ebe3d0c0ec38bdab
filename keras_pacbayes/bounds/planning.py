"""`rows_needed`."""

import bisect
import math

from keras_pacbayes._support import validate
from keras_pacbayes.bounds import methods, sampling
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms

_MOST_ROWS = 10**12
_HOLD_OUT = "holdout"


def rows_needed(
    target: float,
    *,
    expected_loss: float,
    kl: float = 0.0,
    delta: float = 0.05,
    method: str = "mixture",
    passes: int = 100,
    prior_fraction: float = 0.0,
) -> int:
    """Estimates how many independent examples it takes to certify a loss of at most `target`.

    That many suffice if the loss measured on them is `expected_loss`. It will be higher about
    half of the time, so leave a margin. Divide both by the largest loss if that is not 1.

    Args:
        target: the bound to reach.
        expected_loss: your guess at the model's mean loss, such as its validation error.
        kl: your guess at the KL. It is near 0 with a learnt prior, and thousands with a random one.
        delta: the whole failure probability.
        method: "holdout" for an error rate from `fit_and_certify` or `holdout_bound`. Or those of
            `certify`: "kl", "mixture", "catoni" or "mcallester".
        passes: the Monte Carlo draws for each example.
        prior_fraction: the share of the examples that goes to the prior. They are counted too.

    Example:

    >>> rows_needed(0.05, expected_loss=0.03)
    1147
    """
    target = validate.fraction("target", target, 0.05)
    loss = validate.probability("expected_loss", expected_loss)
    kl = 0.0 if kl == 0 else validate.positive("kl", kl)
    validate.choice("method", method, [_HOLD_OUT, *methods.FORMULAS])
    delta = validate.fraction("delta", delta, 0.05)
    spent = methods.split_delta(delta)
    passes = validate.integer("passes", passes)
    if prior_fraction != 0:
        prior_fraction = validate.fraction("prior_fraction", prior_fraction, 0.5)

    def is_enough(n: int) -> bool:
        if method == _HOLD_OUT:
            return sampling.clopper_pearson(loss * n, n, delta) <= target
        risk = sampling.chernoff_kl(loss, passes * n, spent["monte_carlo"])
        return methods.FORMULAS[method].bound(Terms(risk, kl, n, spent["pac_bayes"])) <= target

    if not is_enough(_MOST_ROWS):
        raise ValueError(
            f"No number of rows certifies {target:g} at an expected loss of {loss:g}, because a "
            "bound lies above the measured loss. Raise `target`, or improve the model."
        )
    rows = bisect.bisect_left(range(_MOST_ROWS), True, MINIMUM_ROWS, key=is_enough)
    return math.ceil(rows / (1 - prior_fraction))
