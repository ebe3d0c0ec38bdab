"""Each bound is repeated on fresh data of known risk, beside a wrong formula that must fail."""

import math

import numpy as np
import pytest
from scipy import stats
from support_numpy import GIBBS_PROOFS, gibbs_bound

from keras_pacbayes.bounds import classical, localized, sampling
from keras_pacbayes.bounds.classical import Terms, kl_inverse

DELTA = 0.05


def covers(failures):
    return np.sum(failures) <= stats.binom.ppf(0.999, len(failures), DELTA)


@pytest.mark.parametrize("method", GIBBS_PROOFS)
def test_bounds_cover_the_luckiest_of_many_hypotheses(method):
    """Every hypothesis has risk 0.3, and the posterior picks the best-looking of 10^12."""
    generator, n, risk, hypotheses = np.random.default_rng(0), 400, 0.3, 1e12
    counts = np.arange(n + 1)
    failures, wrong_failures = [], []
    for _ in range(60):
        expected = hypotheses * stats.binom.pmf(counts, n, risk)
        found = generator.poisson(expected)
        best, kl = counts[found > 0][0] / n, math.log(found.sum() / found[found > 0][0])
        partitions = {
            b: math.log(found @ np.exp(-b * counts / n) / found.sum()) for b in localized.TILTS
        }
        for outcomes, paid in ((failures, kl), (wrong_failures, kl / 10)):
            outcomes.append(gibbs_bound(method, Terms(best, paid, n, DELTA), partitions) < risk)
    assert covers(failures)
    assert not covers(wrong_failures)


@pytest.mark.parametrize("method", GIBBS_PROOFS)
@pytest.mark.parametrize("risk", [0.02, 0.3])
def test_exact_failure_probability_for_one_hypothesis(method, risk):
    n = 200
    counts = np.arange(int(n * risk) + 1)

    def failure_probability(claimed_n):
        bounds = [
            gibbs_bound(
                method, Terms(k / n, 0, claimed_n, DELTA), {b: -b * k / n for b in localized.TILTS}
            )
            for k in counts
        ]
        return stats.binom.pmf(counts, n, risk) @ (np.array(bounds) < risk)

    assert failure_probability(n) <= DELTA
    assert failure_probability(784 * n) > DELTA  # Counting pixels.


@pytest.mark.parametrize("risk", [0.01, 0.1, 0.5])
def test_exact_failure_probability_of_the_hold_out_bounds(risk):
    n = 300
    counts = np.arange(n + 1)

    def failure_probability(bound):
        return stats.binom.pmf(counts, n, risk) @ [bound(int(k)) < risk for k in counts]

    assert failure_probability(lambda k: sampling.clopper_pearson(k, n, DELTA)) <= DELTA
    assert failure_probability(lambda k: sampling.chernoff_kl(k / n, n, DELTA)) <= DELTA
    wald = failure_probability(lambda k: k / n + 1.28 * math.sqrt(k * (n - k) / n**3))
    assert wald > DELTA


def test_shared_draws_count_as_groups():
    """2% of the draws err on everything."""
    generator, groups, size = np.random.default_rng(0), 100, 256
    risk = 0.02 + 0.98 * 0.01
    failures, wrong_failures = [], []
    for _ in range(300):
        values = generator.binomial(size, np.where(generator.random(groups) < 0.02, 1, 0.01)) / size
        failures.append(sampling.fixed_bets(values, DELTA) < risk)
        wrong_failures.append(sampling.chernoff_kl(values.mean(), groups * size, DELTA) < risk)
    assert covers(failures)
    assert not covers(wrong_failures)


@pytest.mark.slow
def test_sampling_bounds_cover_rows_ordered_by_difficulty():
    generator, means = np.random.default_rng(0), np.linspace(0, 0.6, 400)
    bets, chernoff, first_half = [], [], []
    for _ in range(300):
        values = generator.binomial(4, means) / 4
        bets.append(sampling.fixed_bets(values, DELTA) < 0.3)
        chernoff.append(sampling.chernoff_kl(values.mean(), 400, DELTA) < 0.3)
        first_half.append(sampling.fixed_bets(values[:200], DELTA) < 0.3)
    assert covers(bets)
    assert covers(chernoff)
    assert not covers(first_half)


def test_log_partition_bound_needs_draws_shared_by_a_minibatch():
    """Half of the prior's hypotheses are perfect, and half always err."""
    generator, draws, size = np.random.default_rng(0), 500, 64
    truth = {b: math.log((1 + math.exp(-b)) / 2) for b in localized.TILTS}

    def fails(risks):
        bounds = localized.log_partition_bounds(risks, DELTA)
        return any(bounds[b] < truth[b] for b in truth)

    assert covers([fails(generator.integers(2, size=draws)) for _ in range(300)])
    assert not covers([fails(generator.binomial(size, 0.5, draws) / size) for _ in range(300)])


def test_monte_carlo_error_must_be_bounded_before_the_pac_bayes_step():
    """Ten draws of a predictor whose true and empirical risks are both 0.2."""
    generator, n = np.random.default_rng(0), 100_000
    spent = classical.split_delta(DELTA)
    means = generator.binomial(10, 0.2, 300) / 10

    def fails(risk):
        return kl_inverse(risk, Terms(risk, 0, n, spent["pac_bayes"]).kl_budget) < 0.2

    assert covers([fails(sampling.chernoff_kl(mean, 10, spent["monte_carlo"])) for mean in means])
    assert not covers([fails(mean) for mean in means])
