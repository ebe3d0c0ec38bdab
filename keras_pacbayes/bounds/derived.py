"""Bounds that follow from others: for votes, means, stages and metrics. See docs/bounds.md."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from keras_pacbayes.bounds import classical


def single_draw(terms: classical.Terms) -> float:
    """PAC-Bayes-kl for one draw. `terms.kl` is its log posterior - log prior, of either sign."""
    return classical.pac_bayes_kl(replace(terms, kl=max(terms.kl, -terms.entry_cost)))


def tandem(terms: classical.Terms) -> float:
    """Bounds the chance that two independent draws both err. `terms.kl` is that of one draw."""
    return classical.pac_bayes_kl(replace(terms, kl=2 * terms.kl))


def vote(gibbs_bound: float, tandem_bound: float, votes: int) -> float:
    """A vote errs only if half of its draws do: Markov's inequality on that share or its square."""
    second_moment = (1 - 1 / votes) * tandem_bound + gibbs_bound / votes
    return classical.round_up(min(2 * gibbs_bound, 4 * second_moment))


def transferred(bound: float, distance_bound: float, power: int = 1) -> float:
    """The triangle inequality between two predictors. For squared errors it is on their roots."""
    return classical.round_up(
        math.fsum(each ** (1 / power) for each in (bound, distance_bound)) ** power
    )


def markov_threshold(gibbs_bound: float, rejection_rate: float) -> float:
    """Eq. 4: the estimated risk exceeds this for at most `rejection_rate` of the inputs."""
    return classical.round_up(gibbs_bound / rejection_rate)


def selective_error(gibbs_bound: float, threshold: float) -> float:
    """The error among inputs with an estimated risk up to `threshold`, if that is >= the bound."""
    return classical.round_up(gibbs_bound / max(1 - threshold, 0.5))


def recursive(previous: float, loss: float, worse: float, not_better: float) -> tuple[float, float]:
    """The bound for a new draw's loss l, and the split-kl one through the earlier predictor's, l'.

    The arguments bound the means of l', l, max(l - l', 0) and 1 - max(l' - l, 0). The bound for the
    excess loss l - gamma l' holds for all gamma in [0, 1] at once. It is linear in gamma, so one of
    the two ends is the best.
    """
    through_previous = classical.round_up(max(previous + worse - (1 - not_better), 0.0))
    return min(loss, through_previous), through_previous


def within_subset(rate: float, count: int, n: int, complexity: float, delta: float) -> float:
    """PAC-Bayes-kl for a rate among `count` of `n` rows. `complexity` is a KL or a log ratio."""
    budget = complexity + math.log(2 * math.sqrt(n)) - math.log(delta)
    return classical.kl_inverse(rate, max(budget, 0.0) / count)


def mean_success(failure_rates: Sequence[float]) -> float:
    return 1 - fmean(failure_rates)


def mean_f1(failure_rates: Sequence[float]) -> float:
    """Each rate is 1 - J, for the Jaccard index J = TP / (TP + FP + FN)."""
    return fmean([2 * (1 - rate) / (2 - rate) for rate in failure_rates])


def mean_rise(paired: Sequence[float]) -> float:
    """Each is the mean of (1 + a model's failure - its baseline's failure) / 2."""
    return 2 * fmean(paired) - 1


def mean_gain(paired: Sequence[float]) -> float:
    return -mean_rise(paired)


def mean_precision_gain(rates: Sequence[float]) -> float:
    """Six rates for each class, those of `_precision_gain`."""
    return fmean(_precision_gain(*rates[first : first + 6]) for first in range(0, len(rates), 6))


def _precision_gain(
    lost: float, added: float, old_wrong: float, old_right: float, called: float, uncalled: float
) -> float:
    """A model's precision minus its baseline's, at the worst ends of the rates' ranges.

    Of the rows that either calls positive, `lost` and `added` are the paired rates of right and
    wrong calls, and the model calls `called`. `old_right` is the baseline's precision.
    """
    lost, added = mean_rise([lost]), mean_rise([added])
    fall = max((1 - old) * lost + old * added for old in (1 - old_wrong, old_right))
    return max(-max(fall / max(share, 1e-12) for share in (1 - uncalled, called)), -1.0)


def rise_where_different(rates: Sequence[float]) -> float:
    """From the shares of rows where two models differ and agree, and a paired rate on the first."""
    different, alike, paired = rates
    return max(share * mean_rise([paired]) for share in (1 - alike, different))


def rise_from_both_sides(rates: Sequence[float]) -> float:
    """From the share of rows where only the new model errs, and one minus that for the old one."""
    only_new, not_only_old = rates
    return only_new - (1 - not_only_old)
