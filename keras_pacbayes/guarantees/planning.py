"""`rows_needed`, and how many of the rows train the network."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import betaincc

from keras_pacbayes import _checks as checks
from keras_pacbayes.bounds import classical, sampling

FEWEST_TO_SPLIT = 20

# Numbers of rows, and the best shares for them on power-law learning curves.
_FROM_SCRATCH = {200: 0.6, 100_000: 0.85}
_PRETRAINED = 0.6

# The nearer the first model is to one trained on all rows, the less the two disagree.
_LEAST_FOR_A_TRANSFER = {500: 0.7, 2000: 0.8}

_CHANCE, _MOST_ROWS, _PASSES = 0.9, 10**12, 100
_HOLD_OUT = "holdout"


def default_prior_fraction(
    wanted: Any, n: int, is_from_scratch: bool, is_transferred: bool
) -> float:
    """`wanted` is the user's argument."""

    def at(curve: dict[int, float]) -> float:
        return float(np.interp(math.log(n), np.log([*curve]), [*curve.values()]))

    if wanted is None:
        if n < FEWEST_TO_SPLIT:
            return 0.0
        share = at(_FROM_SCRATCH) if is_from_scratch else _PRETRAINED
        if is_transferred:
            share = max(share, at(_LEAST_FOR_A_TRANSFER))
        return min(share, 1 - classical.MINIMUM_ROWS / n)
    fraction = checks.probability("prior_fraction", wanted)
    if n - round(fraction * n) < classical.MINIMUM_ROWS:
        raise ValueError(
            f"`prior_fraction={fraction}` leaves fewer than {classical.MINIMUM_ROWS} of the {n:,} "
            "independent examples for the bound. Lower it."
        )
    return fraction


def rows_needed(
    target: float,
    *,
    expected_loss: float,
    kl: float = 0.0,
    delta: float = 0.05,
    method: str | None = None,
    passes: int = _PASSES,
    prior_fraction: float = 0.0,
    prior_source: str | None = None,
) -> int:
    """Estimates how many independent examples it takes to certify a loss of at most `target`.

    If the model's true loss is `expected_loss`, that many or more reach the target at least 90%
    of the time. Divide both by the largest loss if that is not 1.

    Args:
        target: the bound to reach.
        expected_loss: your guess at the model's mean loss, such as its validation error.
        kl: for `certify`, your guess at the KL. It is near 0 with a learnt prior, and thousands
            with a random one.
        delta: the whole failure probability.
        method: "holdout" for an error rate from `fit_and_certify` or `holdout_bound`, and
            "holdout-kl" for another loss or for groups. Or a method of `certify`: "kl", "mixture",
            "catoni" or "mcallester". The default is "holdout", or with a `kl` "mixture".
        passes: for `certify`, the Monte Carlo draws for each example.
        prior_fraction: the share of the examples that goes to training. They are counted too.
        prior_source: "untrained" or "pretrained", as you will give it to `fit_and_certify`. The
            share that it chooses to train on is then counted.

    Example:

    >>> rows_needed(0.05, expected_loss=0.03)
    900
    """
    target = checks.fraction("target", target, 0.05)
    loss = checks.probability("expected_loss", expected_loss)
    kl = 0.0 if kl == 0 else checks.positive("kl", kl)
    delta = checks.fraction("delta", delta, 0.05)
    if prior_fraction != 0:
        prior_fraction = checks.fraction("prior_fraction", prior_fraction, 0.5)
    if prior_source is not None:
        checks.choice("prior_source", prior_source, ["untrained", "pretrained"])
    chooses_share = prior_source is not None and not prior_fraction
    if chooses_share and prior_source == "pretrained":
        delta /= 2  # It may certify the network as it is too, and pays for both.
    bound = _bound(method, kl, delta, checks.integer("passes", passes))
    if loss >= target or bound(loss * _MOST_ROWS, _MOST_ROWS) > target:
        raise ValueError(
            f"No number of rows certifies {target:g} at an expected loss of {loss:g}, because a "
            "bound lies above the measured loss. Raise `target`, or improve the model."
        )

    def rows_allowing(errors: int) -> int:
        fewest = max(classical.MINIMUM_ROWS, math.ceil(errors / target))
        return _first(lambda n: bound(errors, n) <= target, fewest)

    def is_enough(errors: int) -> bool:
        """More rows bring more errors, so the chance falls until one more error is allowed."""
        return bool(betaincc(errors + 1, rows_allowing(errors + 1) - errors, loss) >= _CHANCE)

    certified = rows_allowing(_first(is_enough, 0))
    if not chooses_share:
        return math.ceil(certified / (1 - prior_fraction))

    def leaves_enough(n: int) -> bool:
        share = default_prior_fraction(None, n, prior_source == "untrained", False)
        return n * (1 - share) >= certified

    return _first(leaves_enough, max(certified, FEWEST_TO_SPLIT))


def _bound(
    method: str | None, kl: float, delta: float, passes: int
) -> Callable[[float, int], float]:
    """As a function of the summed loss and n."""
    if method is None:
        method = "mixture" if kl else _HOLD_OUT
    checks.choice("method", method, [_HOLD_OUT, f"{_HOLD_OUT}-kl", *classical.FORMULAS])
    if kl and method not in classical.FORMULAS:
        raise ValueError("A hold-out bound has no KL. Leave out `kl`, or `method`.")
    if passes != _PASSES and method not in classical.FORMULAS:
        raise ValueError("A hold-out bound meets each row once. Leave out `passes`.")
    if method == _HOLD_OUT:
        return lambda errors, n: sampling.clopper_pearson(errors, n, delta)
    if method not in classical.FORMULAS:
        return lambda errors, n: sampling.chernoff_kl(errors / n, n, delta)
    formula, spent = classical.FORMULAS[method], classical.split_delta(delta)

    def pac_bayes(errors: float, n: int) -> float:
        risk = sampling.chernoff_kl(errors / n, passes * n, spent["monte_carlo"])
        return formula.bound(classical.Terms(risk, kl, n, spent["pac_bayes"]))

    return pac_bayes


def _first(holds: Callable[[int], bool], start: int) -> int:
    """The least number from `start` on for which it holds, as it then does for all larger ones."""
    step = 1
    while not holds(start + step):
        step *= 2
    return start + bisect.bisect_left(range(start, start + step), True, key=holds)
