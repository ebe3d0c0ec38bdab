"""The mixture and recursive bounds, the paid grid, the subspace and the planner, as mathematics."""

import math

import mpmath
import numpy as np
import pytest
from scipy import stats
from support_numpy import inverse_kl

import keras_pacbayes as kpb
from keras_pacbayes.bounds import classical, derived
from keras_pacbayes.bounds.classical import Terms

DELTA = 0.1


def assert_coverage(failures, wrong_failures):
    assert np.sum(failures) <= stats.binom.ppf(0.999, len(failures), DELTA) < np.sum(wrong_failures)


@pytest.mark.parametrize(
    ("risk", "kl", "n"), [(0, 0, 8), (0.005, 0.1, 18_000), (0.3, 2000, 60_000), (0.98, 5, 10**7)]
)
def test_the_mixture_bound_is_where_its_wealth_reaches_the_budget(risk, kl, n):
    def log_wealth(p):
        temperatures = map(mpmath.mpf, np.geomspace(4 / math.sqrt(n), 8, 128))
        wealths = [
            (mpmath.exp(-a * risk) / (1 - p + p * mpmath.exp(-a))) ** n for a in temperatures
        ]
        return mpmath.log(mpmath.fsum(wealths) / 128)

    bound = mpmath.mpf(classical.mixture(Terms(risk, kl, n, 0.05, log_priors=1.0)))
    assert log_wealth(bound * (1 - 1e-7)) < kl + 1 + math.log(20) <= log_wealth(bound)


@pytest.mark.parametrize("n", [100, 2000, 50_000])
@pytest.mark.parametrize("risk", [0.005, 0.1, 0.4])
def test_the_mixture_lies_between_chernoffs_bound_and_pac_bayes_kl(n, risk):
    terms = Terms(risk, 0, n, 0.05)
    assert inverse_kl(risk, math.log(20) / n) < classical.mixture(terms)
    assert classical.mixture(terms) < classical.pac_bayes_kl(terms)


@pytest.mark.slow
@pytest.mark.parametrize("formula", [classical.pac_bayes_kl, classical.mixture])
def test_the_recursive_bound_covers_a_posterior_that_picks_lucky_corrections(formula):
    """Each of 10^9 hypotheses differs from the earlier one on a tenth of the inputs, to no gain."""
    generator, n, risk, changed, found = np.random.default_rng(0), 600, 0.3, 0.05, []
    worse, better = np.mgrid[: n // 5, : n // 5]
    for _ in range(60):
        errors = generator.binomial(n, risk)
        chances = stats.binom.pmf(worse, n - errors, changed / (1 - risk))
        chances *= stats.binom.pmf(better, errors, changed / risk)
        counts = generator.poisson(1e9 * chances)
        best = np.unravel_index(np.where(counts, worse - better, n).argmin(), counts.shape)
        means = np.array([errors + best[0] - best[1], best[0], n - best[1]]) / n
        # The earlier bound is as tight as can be, so that the excess loss decides.
        found.append(
            [
                derived.recursive(risk, *(formula(Terms(m, kl, n, DELTA / 3)) for m in means))[0]
                for kl in (math.log(counts.sum() / counts[best]), 0)
            ]
        )
    assert_coverage(*(np.array(found) < risk).T)


@pytest.mark.parametrize("previous", [0.1, 0.25, 0.6])
def test_no_gamma_of_the_published_theorem_beats_the_recursive_bound(previous):
    """Its thresholds on l - gamma l' are 0, 1 - gamma and 1."""
    bound, _ = derived.recursive(previous, loss=0.2, worse=0.03, not_better=0.95)
    published = [
        -gamma + np.diff([-gamma, 0, 1 - gamma, 1]) @ [0.95, 0.2, 0.03] + gamma * previous
        for gamma in np.linspace(0, 1, 11)
    ]
    assert bound == pytest.approx(min(published))


def test_a_prior_picked_from_a_grid_must_be_paid_for():
    """Each of 20 layers picks one of 4 scales, and each combination is a hypothesis of risk 1/2."""
    generator, n, priors, found = np.random.default_rng(0), 300, 4.0**20, []
    for _ in range(60):
        counts = generator.poisson(priors * stats.binom.pmf(np.arange(n + 1), n, 0.5))
        luckiest = np.flatnonzero(counts)[0] / n
        paid = (math.log(priors), math.log(4))
        found.append([classical.mixture(Terms(luckiest, 0, n, DELTA, price)) for price in paid])
    assert_coverage(*(np.array(found) < 0.5).T)


def chance_of_reaching(target, loss, n, delta=0.05):
    """By the exact test that a hold-out bound inverts."""
    allowed = stats.binom.ppf(delta, n, target) - 1
    return stats.binom.cdf(allowed, n, loss)


@pytest.mark.parametrize(
    ("target", "loss"), [(0.05, 0.03), (0.03, 0.0196), (0.01, 0.001), (0.33, 0.3), (0.9, 0.5)]
)
def test_the_planned_rows_and_any_more_reach_the_target_nine_times_in_ten(target, loss):
    n = kpb.rows_needed(target, expected_loss=loss)
    chances = chance_of_reaching(target, loss, np.arange(3 * n))
    assert chances[n:].min() >= 0.9
    assert chances[int(0.9 * n) - 3 : n].min() < 0.9


def test_the_planner_without_errors():
    assert kpb.rows_needed(0.01, expected_loss=0) == math.ceil(math.log(0.05) / math.log(0.99))
    assert kpb.rows_needed(0.99, expected_loss=0) == 8


def test_the_planner_pays_for_a_kl():
    def chance(n):
        measured = np.arange(int(0.03 * n), int(0.05 * n)) / n
        sampled = (inverse_kl(each, math.log(100) / (100 * n)) for each in measured)
        budget = (50 + math.log(2 * math.sqrt(n) / 0.04)) / n
        reached = [inverse_kl(each, budget) <= 0.05 for each in sampled]
        return stats.binom.cdf(int(0.03 * n) + sum(reached) - 1, n, 0.03)

    n = kpb.rows_needed(0.05, expected_loss=0.03, kl=50, method="kl")
    assert chance(int(0.97 * n)) < 0.9 <= chance(n)
    assert 0.8 * n < kpb.rows_needed(0.05, expected_loss=0.03, kl=50) < 1.1 * n


def test_the_planner_counts_the_rows_that_train():
    def needed(**options):
        return kpb.rows_needed(0.05, expected_loss=0.03, **options)

    assert needed(prior_fraction=0.75) == 4 * needed()
    assert needed(prior_source="pretrained") == pytest.approx(needed(delta=0.025) / 0.4, abs=1)
    n = needed(prior_source="untrained")
    share = 0.6 + 0.25 * math.log(n / 200) / math.log(500)
    assert n * (1 - share) == pytest.approx(needed(), abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected_loss": 0.05}, "No number of rows"),
        ({"expected_loss": 3}, "`expected_loss`"),
        ({"kl": -1}, "`kl`"),
        ({"kl": None}, "`kl`"),
        ({"kl": 50, "method": "holdout"}, "has no KL"),
        ({"prior_source": "random"}, "`prior_source`"),
        ({"method": "localized"}, "`method`"),
        ({"prior_fraction": 1}, "`prior_fraction`"),
    ],
)
def test_the_planner_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        kpb.rows_needed(0.05, **{"expected_loss": 0.01, **options})
