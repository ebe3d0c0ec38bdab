import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import rel_entr, softmax
from support_numpy import inverse_kl

from keras_pacbayes.bounds import cramer, sampling
from keras_pacbayes.bounds.classical import Terms, kl_inverse
from keras_pacbayes.bounds.pac_bayes import CumulantBound
from keras_pacbayes.bounds.theorem import Measurement

sizes = st.floats(-12, 12).map(math.exp)


@given(sizes, sizes, st.one_of(st.just(0.0), sizes))
def test_the_optimised_gap_is_the_closed_form(variance, budget, scale):
    gap, lam = cramer.inverse_cramer(
        lambda lam: lam**2 * variance / 2 / (1 - scale * lam),
        budget,
        1 / scale if scale else math.inf,
    )
    expected = math.sqrt(2 * variance * budget) + scale * budget
    assert gap == pytest.approx(expected, rel=1e-6)
    assert gap >= expected * (1 - 1e-12)
    assert cramer.sub_gamma_gap(variance, scale, budget) == pytest.approx(expected)
    assert scale or lam == pytest.approx(math.sqrt(2 * budget / variance), rel=1e-4)


@pytest.mark.parametrize(("risk", "kl"), [(0.03, 100.0), (0.3, 0.0), (0.001, 2000.0)])
def test_the_cumulant_of_the_0_1_loss_gives_langford_seeger(risk, kl):
    budget = cramer.complexity(Terms(risk, kl, 30_000, 0.05))
    assert budget == pytest.approx((kl + math.log(30_000 / 0.05)) / 29_999)
    bound = inverse_kl(risk, budget)

    def cumulant(lam):
        return lam * bound + math.log1p(bound * math.expm1(-lam))

    assert risk + cramer.inverse_cramer(cumulant, budget)[0] == pytest.approx(bound, rel=1e-7)
    divergence = rel_entr(risk, bound) + rel_entr(1 - risk, 1 - bound)
    assert cramer.cramer(cumulant, bound - risk) == pytest.approx(divergence, rel=1e-7)
    assert kl_inverse(risk, budget) == pytest.approx(bound)


@pytest.mark.parametrize("lam", [1e-9, 0.5, 3.0])
def test_the_measured_cumulant_of_an_exponential_loss(lam):
    losses = stats.expon.ppf((np.arange(200_000) + 0.5) / 200_000)[None]
    expected = lam**2 / 2 if lam < 1e-6 else lam - math.log1p(lam)
    assert cramer.empirical_cumulant(losses, lam) == pytest.approx(expected, rel=1e-3)


DELTA, N, HYPOTHESES = 0.1, 50, 2000

# Each law with its second moment and a true claim about its lower tail.
LAWS = {
    "exponential": (stats.expon(), {"variance_proxy": 1.0}),
    "gamma": (stats.gamma(9), {"variance_proxy": 9.0, "sub_gamma_scale": 1.0}),
    "lognormal": (stats.lognorm(1.0), {"variance_proxy": math.exp(2)}),
    "pareto": (stats.lomax(2.5), {"variance_proxy": stats.lomax(2.5).moment(2)}),
}


def assert_coverage(found, risk):
    failures, wrong_failures = (np.array(found) < risk).sum(axis=0)
    assert failures <= stats.binom.ppf(0.999, len(found), DELTA) < wrong_failures


def bound_of(risk, terms, kl, n, spent):
    proof = CumulantBound(is_gibbs=kl is not None)
    return proof.bound(Measurement(risk, kl, n, terms, spent, is_bounded=False)).value


def lucky_posterior(law, generator):
    """All hypotheses have the same risk, and the posterior favours the lucky ones."""
    losses = law.rvs((HYPOTHESES, N), random_state=generator)
    posterior = softmax(-3 * N * losses.mean(axis=1) / law.std())
    return losses, posterior, float(rel_entr(posterior, 1 / HYPOTHESES).sum())


@pytest.mark.parametrize("name", LAWS)
def test_coverage_for_a_draw(name):
    (law, claim), generator, found = LAWS[name], np.random.default_rng(0), []
    for _ in range(40):
        losses, posterior, _ = lucky_posterior(law, generator)
        drawn = generator.choice(HYPOTHESES, p=posterior)
        terms = {"log_ratio": math.log(posterior[drawn] * HYPOTHESES), "log_priors": 0, **claim}
        risk = losses[drawn].mean()
        without_kl = risk + losses[drawn].std() * math.sqrt(-2 * math.log(DELTA) / N)
        found.append([bound_of(risk, terms, None, N, {"pac_bayes": DELTA}), without_kl])
    assert_coverage(found, law.mean())


@pytest.mark.parametrize("name", LAWS)
def test_coverage_for_gibbs_with_clipped_monte_carlo(name):
    (law, claim), generator, found = LAWS[name], np.random.default_rng(0), []
    level = cramer.clip_level(law.moment(2), 2000, DELTA / 5)
    for _ in range(40):
        losses, posterior, kl = lucky_posterior(law, generator)
        seen = losses[generator.choice(HYPOTHESES, 2000, p=posterior), np.arange(2000) % N]
        upper = sampling.chernoff_kl(np.minimum(seen / level, 1).mean(), 2000, DELTA / 5)
        risk_bound = level * upper + cramer.clipped_tail(law.moment(2), level)
        terms = {"risk_bound": risk_bound, "log_priors": 0, **claim}
        bound = bound_of(seen.mean(), terms, kl, N, {"pac_bayes": 0.8 * DELTA})
        found.append([bound, seen.mean() + seen.std() * math.sqrt(-2 * math.log(DELTA) / N)])
    assert_coverage(found, law.mean())


def test_a_rare_huge_loss_defeats_the_measured_second_moment_and_not_the_true_one():
    generator, found, spent = np.random.default_rng(0), [], {"pac_bayes": DELTA}
    for _ in range(100):
        losses = np.where(generator.random(N) < 0.01, 1000.0, 1.0)
        moments = (0.01 * 1000**2 + 0.99, np.mean(losses**2))
        claims = ({"log_ratio": 0, "log_priors": 0, "variance_proxy": v} for v in moments)
        found.append([bound_of(losses.mean(), claim, None, N, spent) for claim in claims])
    assert_coverage(found, 10.99)


def test_coverage_with_two_moments_of_a_bounded_loss():
    generator, found = np.random.default_rng(0), []
    spent = {"pac_bayes": DELTA / 2, "square_pac_bayes": DELTA / 2}
    for _ in range(100):
        losses = np.where(generator.random(200) < 0.005, 1.0, 0.001)
        terms = {"log_ratio": 0, "log_priors": 0, "square_risk": np.mean(losses**2)}
        proved = bound_of(losses.mean(), terms, None, 200, spent)
        as_measured = {**terms, "variance_proxy": terms["square_risk"]}
        wrong = bound_of(losses.mean(), as_measured, None, 200, {"pac_bayes": DELTA / 2})
        found.append([proved, wrong])
    assert_coverage(found, 0.005 + 0.995 * 0.001)
