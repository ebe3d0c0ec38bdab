"""Each guarantee for deployment on simulated data of known risk, beside a wrong formula."""

import math

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logsumexp, softmax

from keras_pacbayes.bounds import classical, derived, sampling
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given, open_source
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.rates import Rates
from keras_pacbayes.models import guarantee

DELTA = 0.1


def assert_coverage(failures, wrong_failures):
    assert np.sum(failures) <= stats.binom.ppf(0.999, len(failures), DELTA) < np.sum(wrong_failures)


def overfitted(generator, hypotheses=20_000, n=60, risk=0.5):
    """Every hypothesis has the same risk, and the posterior favours the lucky ones."""
    risks = generator.binomial(n, risk, hypotheses) / n
    return risks, softmax(-2 * n * risks)


@pytest.mark.slow
@pytest.mark.parametrize("formula", [derived.single_draw, classical.mixture])
def test_single_draw(formula):
    generator, found = np.random.default_rng(0), []
    for _ in range(150):
        risks, posterior = overfitted(generator)
        drawn = generator.choice(len(risks), p=posterior)
        log_ratio = math.log(posterior[drawn] * len(risks))
        found.append([formula(Terms(risks[drawn], r, 60, DELTA)) for r in (log_ratio, 0)])
    assert_coverage(*(np.array(found) < 0.5).T)


def test_a_negative_log_ratio_cannot_take_the_bound_below_the_measured_risk():
    assert 0.2 <= derived.single_draw(Terms(0.2, -1e3, 100, 0.05)) < 0.2 + 1e-6


def test_tandem():
    """Each weight of the posterior memorises the sample; two draws both err only if unlucky."""
    generator, n, found = np.random.default_rng(0), 400, []
    for _ in range(100):
        # Hypotheses err independently with probability 1/2, so two of them do with 1/4. The
        # posterior is the prior given that the first hundred rows are right.
        both = np.concatenate([np.zeros(100), generator.random(n - 100) < 0.25]).mean()
        right = derived.tandem(Terms(both, 100 * math.log(2), n, DELTA))
        found.append([right, sampling.chernoff_kl(both, n, DELTA)])
    assert_coverage(*(np.array(found) < 0.25).T)


@pytest.mark.parametrize("votes", [1, 2, 5, 32])
def test_vote(votes):
    generator, found = np.random.default_rng(votes), []
    for _ in range(100):
        # A draw errs with probability 0.55 on a tenth of the inputs, and rarely elsewhere.
        q = np.where(generator.random(3000) < 0.1, 0.55, 0.001)
        gibbs = classical.pac_bayes_kl(Terms(q.mean(), 0, 3000, DELTA / 2))
        tandem = derived.tandem(Terms(np.mean(q * q), 0, 3000, DELTA / 2))
        found.append([derived.vote(gibbs, tandem, votes), tandem])
    true = [0.1, 0.9] @ stats.binom.sf(math.ceil(votes / 2) - 1, votes, [0.55, 0.001])
    assert_coverage(*(np.array(found) < true).T)


def test_vote_is_attained_where_half_the_draws_err():
    assert derived.vote(0.05, 0.025, 10**9) == pytest.approx(0.1)
    assert derived.vote(0.05, 0.001, 32) == pytest.approx(4 * (31 * 0.001 + 0.05) / 32)


def test_markov_threshold_and_selective_error_hold_exactly_on_random_instances():
    generator, votes, tightest, wrong_failures = np.random.default_rng(0), 5, 0.0, 0
    counts = np.array([c for c in np.ndindex(6, 6, 6) if sum(c) == votes])
    score, wrong = 1 - counts.max(axis=1) / votes, counts.argmax(axis=1) != 0
    for _ in range(500):
        # Class 0 is the true one, at each of four inputs.
        chances = generator.dirichlet([0.6, 0.1, 0.1], 4) * 0.997 + 0.001
        weights = generator.dirichlet(np.full(4, 0.5))
        law = weights @ stats.multinomial.pmf(counts, votes, chances[:, None])
        gibbs = weights @ (1 - chances[:, 0])
        rate = generator.uniform(gibbs, 1)
        threshold = derived.markov_threshold(gibbs, rate)
        accepted = score <= threshold
        error = law[accepted & wrong].sum() / law[accepted].sum()
        assert law[~accepted].sum() <= rate
        assert error <= derived.selective_error(gibbs, threshold)
        tightest = max(tightest, error / derived.selective_error(gibbs, threshold))
        wrong_failures += error > gibbs
    assert tightest > 0.8
    assert wrong_failures > 10


GRID = np.linspace(0.02, 1, 50)


def tally(risk, wrong, whole_rows=True):
    """`risk` and `wrong` are shaped (rows, positions)."""
    given, count = Given(risk[:, :1] + np.arange(len(risk))[:, None]), len(risk)
    rows = Rows.read(given, open_source(given.x, None, needs_labels=False), None)
    at_level = np.searchsorted(GRID, risk)[..., None] == np.arange(len(GRID) + 1)
    every, errors = (
        guarantee.Positions(sparse.csc_array(chosen.sum(axis=1)), np.full(count, risk.shape[1]))
        for chosen in (at_level, at_level & wrong[..., None])
    )
    return guarantee.Tally(rows, GRID, whole_rows, every, every, errors)


@pytest.mark.slow
def test_threshold_for_a_target_error():
    """The risk is uniform and calibrated, so the accepted inputs err at half the threshold."""
    generator, found = np.random.default_rng(0), []
    for _ in range(150):
        risk = generator.random((1500, 1))
        wrong, accepted = generator.random(risk.shape) < risk, risk <= GRID
        choice = guarantee.for_error(tally(risk, wrong), 0.205, Budget.of(DELTA))
        naive = GRID[(wrong & accepted).sum(axis=0) <= 0.205 * accepted.sum(axis=0)].max()
        assert choice.error <= 0.205
        assert choice.threshold > 0.1
        fails = choice.threshold / 2 > choice.error or 1 - choice.threshold > choice.rejection_rate
        found.append([fails, naive / 2 > 0.205])
    assert_coverage(*np.array(found).T)


def test_threshold_for_pixels_that_err_together():
    generator, found = np.random.default_rng(0), []
    for _ in range(60):
        risk = generator.random((300, 1)) * np.ones(40)
        wrong = generator.random((300, 1)) < risk
        counts = tally(risk, wrong, whole_rows=False)
        pixels = tally(risk.reshape(-1, 1), wrong.reshape(-1, 1))
        bounds = [Rates(c.rows.readings).bound(*c.errors(24), DELTA) for c in (counts, pixels)]
        found.append(np.array(bounds) < GRID[24] / 2)
    assert_coverage(*np.array(found).T)


def test_threshold_for_a_rejection_rate():
    generator, found = np.random.default_rng(0), []
    for _ in range(200):
        risk = generator.random((500, 1))
        counts = tally(risk, np.zeros((500, 1), bool))
        choice = guarantee.for_rejection_rate(counts, 0.195, Budget.of(DELTA))
        naive = GRID[np.mean(risk > GRID, axis=0) <= 0.195].min()
        assert 0.05 < choice.rejection_rate <= 0.195
        found.append([1 - choice.threshold > choice.rejection_rate, 1 - naive > 0.195])
    assert_coverage(*np.array(found).T)
    with pytest.raises(CertificationError, match="Add rows"):
        guarantee.for_rejection_rate(tally(risk / 2, risk < 0), 0.001, Budget.of(DELTA))


START = np.full(len(sampling.BETS), sampling.NO_WEALTH)


@pytest.mark.parametrize("horizon", [1, 50])
def test_false_alarms_at_the_highest_normal_rate(horizon):
    generator, found = np.random.default_rng(horizon), []
    for _ in range(200):
        rejected = (generator.random(3000) < 0.1).astype(float)
        evidence = sampling.advance(START, rejected, 0.1, 0, horizon)[1]
        seen = np.arange(1, 3001)
        peeking = stats.binom.sf(np.cumsum(rejected) - 1, seen, 0.1).min() < DELTA
        found.append([evidence.max() >= -math.log(DELTA), peeking])
    assert_coverage(*np.array(found).T)
    assert horizon > 1 or np.array(found)[:, 0].any()


def test_the_wealth_is_the_plain_sum_over_change_points_however_the_stream_is_cut():
    values = np.random.default_rng(0).random(30)
    stakes = [7 / ((7 + t) * (8 + t)) for t in range(30)]
    gains = 1 + np.outer(values / 0.3 - 1, sampling.BETS)
    expected = np.mean(sum(stakes[t] * gains[t:].prod(axis=0) for t in range(30)))
    wealth, _ = sampling.advance(START, values[:11], 0.3, 0, 7)
    assert sampling.advance(wealth, values[11:], 0.3, 11, 7)[1][-1] == pytest.approx(
        math.log(expected)
    )
    assert -1e-4 < logsumexp(sampling.log_stakes(0, 10**6, 7)) <= 0


def test_a_long_quiet_spell_costs_no_speed():
    generator = np.random.default_rng(0)
    drift = (generator.random(300) < 0.6).astype(float)

    def delay(quiet):
        calm = (generator.random(quiet) < 0.05).astype(float)
        wealth, _ = sampling.advance(START, calm, 0.08, 0, 10**9)
        return np.argmax(sampling.advance(wealth, drift, 0.08, quiet, 10**9)[1] > math.log(200))

    assert 5 < delay(500_000) <= delay(10) + 2 < 60
