"""From bounds on rates to bounds on a classifier's metrics. See docs/bounds.md."""

import math
from collections.abc import Sequence

from keras_pacbayes.bounds.inversion import kl_inverse


def within_subset(rate: float, count: int, n: int, complexity: float, delta: float) -> float:
    """PAC-Bayes-kl for a rate among `count` of `n` rows. `complexity` is a KL or a log ratio."""
    budget = complexity + math.log(2 * math.sqrt(n)) - math.log(delta)
    return kl_inverse(rate, max(budget, 0.0) / count)


def mean_rate(rates: Sequence[float]) -> float:
    return math.fsum(rates) / len(rates)


def mean_success(failure_rates: Sequence[float]) -> float:
    return 1 - mean_rate(failure_rates)


def mean_f1(failure_rates: Sequence[float]) -> float:
    """Each rate is 1 - J, for the Jaccard index J = TP / (TP + FP + FN)."""
    return mean_rate([2 * (1 - rate) / (2 - rate) for rate in failure_rates])


def error_increase(rates: Sequence[float]) -> float:
    """From the share of rows where only the new model errs, and one minus that for the old one."""
    only_new, not_only_old = rates
    return only_new - (1 - not_only_old)
