"""`rows_needed`."""

import bisect
import math
from collections.abc import Callable

from scipy.special import betaincc

from keras_pacbayes._support import validate
from keras_pacbayes.automatic import shares
from keras_pacbayes.bounds import methods, sampling
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms

_CHANCE, _MOST_ROWS = 0.9, 10**12
_HOLD_OUT = "holdout"


def rows_needed(
    target: float,
    *,
    expected_loss: float,
    kl: float = 0.0,
    delta: float = 0.05,
    method: str | None = None,
    passes: int = 100,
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
    target = validate.fraction("target", target, 0.05)
    loss = validate.probability("expected_loss", expected_loss)
    kl = 0.0 if kl == 0 else validate.positive("kl", kl)
    delta = validate.fraction("delta", delta, 0.05)
    if prior_fraction != 0:
        prior_fraction = validate.fraction("prior_fraction", prior_fraction, 0.5)
    if prior_source is not None:
        validate.choice("prior_source", prior_source, ["untrained", "pretrained"])
    chooses_share = prior_source is not None and not prior_fraction
    if chooses_share and prior_source == "pretrained":
        delta /= 2  # It may certify the network as it is too, and pays for both.
    bound = _bound(method, kl, delta, validate.integer("passes", passes))
    if loss >= target or bound(loss * _MOST_ROWS, _MOST_ROWS) > target:
        raise ValueError(
            f"No number of rows certifies {target:g} at an expected loss of {loss:g}, because a "
            "bound lies above the measured loss. Raise `target`, or improve the model."
        )

    def rows_allowing(errors: int) -> int:
        fewest = max(MINIMUM_ROWS, math.ceil(errors / target))
        return _first(lambda n: bound(errors, n) <= target, fewest)

    def is_enough(errors: int) -> bool:
        """More rows bring more errors, so the chance falls until one more error is allowed."""
        return bool(betaincc(errors + 1, rows_allowing(errors + 1) - errors, loss) >= _CHANCE)

    certified = rows_allowing(_first(is_enough, 0))
    if not chooses_share:
        return math.ceil(certified / (1 - prior_fraction))

    def leaves_enough(n: int) -> bool:
        share = shares.prior_fraction(None, n, prior_source == "untrained", False)
        return n * (1 - share) >= certified

    return _first(leaves_enough, max(certified, shares.FEWEST_TO_SPLIT))


def _bound(
    method: str | None, kl: float, delta: float, passes: int
) -> Callable[[float, int], float]:
    """As a function of the summed loss and n."""
    if method is None:
        method = "mixture" if kl else _HOLD_OUT
    validate.choice("method", method, [_HOLD_OUT, f"{_HOLD_OUT}-kl", *methods.FORMULAS])
    if kl and method not in methods.FORMULAS:
        raise ValueError("A hold-out bound has no KL. Leave out `kl`, or `method`.")
    if method == _HOLD_OUT:
        return lambda errors, n: sampling.clopper_pearson(errors, n, delta)
    if method not in methods.FORMULAS:
        return lambda errors, n: sampling.chernoff_kl(errors / n, n, delta)
    formula, spent = methods.FORMULAS[method], methods.split_delta(delta)

    def pac_bayes(errors: float, n: int) -> float:
        risk = sampling.chernoff_kl(errors / n, passes * n, spent["monte_carlo"])
        return formula.bound(Terms(risk, kl, n, spent["pac_bayes"]))

    return pac_bayes


def _first(holds: Callable[[int], bool], start: int) -> int:
    """The least number from `start` on for which it holds, as it then does for all larger ones."""
    step = 1
    while not holds(start + step):
        step *= 2
    return start + bisect.bisect_left(range(start, start + step), True, key=holds)
