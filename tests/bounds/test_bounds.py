import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from support_numpy import GIBBS_PROOFS, gibbs_bound

from keras_pacbayes.bounds import classical, localized, sampling
from keras_pacbayes.bounds.classical import Terms, kl_inverse, round_up

risks = st.floats(0, 1)
kls = st.floats(0, 1e5)
sizes = st.integers(8, 10**7)
deltas = st.floats(1e-9, 0.5)
NO_LOCALIZATION = dict.fromkeys(localized.TILTS, 0.0)


def exact_kl(q, p):
    with mpmath.workdps(60):
        q, p = mpmath.mpf(q), mpmath.mpf(p)
        return sum(a * mpmath.log(a / b) for a, b in ((q, p), (1 - q, 1 - p)) if a)


def test_known_values():
    assert kl_inverse(0.03, math.log(100) / 3e5) == pytest.approx(0.03095484, abs=1e-8)
    assert classical.pac_bayes_kl(Terms(0.03, 100, 30000, 0.04)) == pytest.approx(
        0.04687673, abs=1e-8
    )
    terms, point = Terms(0.03, 100, 30000, 0.035), localized.GridPoint(12000, 12, -9)
    assert localized.phi_form(terms, point, 140) == pytest.approx(0.04615257, abs=1e-8)
    assert localized.bernstein_form(terms, point, 140) == pytest.approx(0.04983435, abs=1e-8)


@given(risks, st.floats(0, 20))
def test_kl_inverse_errs_upwards_and_barely(q, budget):
    p = kl_inverse(q, budget)
    assert q <= p <= 1
    assert p == 1 or exact_kl(q, p) >= budget
    assert p - 1e-7 <= q or exact_kl(q, p - 1e-7) <= budget


@pytest.mark.parametrize(
    ("q", "budget"), [(-0.1, 1), (1.1, 1), (0.5, -1), (math.nan, 1), (0, math.nan)]
)
def test_kl_inverse_refuses_nonsense(q, budget):
    with pytest.raises(ValueError, match="Expected"):
        kl_inverse(q, budget)


def test_a_nan_bound_is_vacuous():
    assert round_up(math.nan) == 1


@pytest.mark.parametrize("method", GIBBS_PROOFS)
@given(risk=risks, kl=kls, n=sizes, delta=deltas)
def test_bounds_exceed_the_risk_and_grow_with_each_cost(method, risk, kl, n, delta):
    def bound(*terms):
        return gibbs_bound(method, Terms(*terms), NO_LOCALIZATION)

    base = bound(risk, kl, n, delta)
    assert risk <= base <= 1
    assert bound(min(1, risk + 0.01), kl, n, delta) >= base - 1e-12
    assert bound(risk, kl + 1, n, delta) >= base - 1e-12
    assert bound(risk, kl, n, delta / 3) == pytest.approx(bound(risk, kl, n, delta, math.log(3)))
    assert bound(risk, kl, n, delta / 3) >= base - 1e-12


@given(risks, kls, sizes, deltas)
def test_relaxations_are_no_tighter_than_pac_bayes_kl(risk, kl, n, delta):
    terms = Terms(risk, kl, n, delta)
    tight = classical.pac_bayes_kl(terms) - 1e-8
    assert classical.mcallester(terms) >= tight
    assert classical.quadratic_formula(terms) >= tight


def test_catoni_at_its_best_temperature_is_the_kl_inverse():
    best = optimize.minimize_scalar(
        lambda a: classical.catoni_formula(0.1, 0.02, a), bounds=(1e-3, 5), method="bounded"
    )
    assert best.fun == pytest.approx(kl_inverse(0.1, 0.02), abs=1e-8)


def test_phi_form_without_a_tilt_is_catoni():
    terms = Terms(0.1, 40, 5000, 0.05)
    expected = classical.catoni_formula(0.1, terms.complexity(7), 0.4)
    assert localized.phi_form(terms, localized.GridPoint(2000, 0, 0), 7) == pytest.approx(expected)


def test_localization_helps_a_poor_prior():
    terms = Terms(0.03, 20, 30000, 0.035)
    partitions = localized.log_partition_bounds(np.full(100_000, 0.9), 0.005)
    bound, point = localized.best_on_grid(localized.phi_form, terms, partitions)
    assert point.tilt > 0
    assert bound < classical.pac_bayes_kl(Terms(0.03, 20, 30000, 0.04)) - 0.001
    assert min(partitions.values()) >= -localized.localization_cap(100_000, 0.005)


@pytest.mark.parametrize("form", [localized.phi_form, localized.bernstein_form])
def test_an_impossible_log_partition_gives_a_vacuous_bound(form):
    assert form(Terms(0.0, 0, 1000, 0.05), localized.GridPoint(100, 16, -50), 140) == 1


@given(st.floats(1e-6, 20))
def test_bernstein_g(x):
    with mpmath.workdps(60):
        exact = float((mpmath.expm1(x) - x) / mpmath.mpf(x) ** 2)
    assert localized.bernstein_g(x) == pytest.approx(exact, rel=1e-12)


@given(st.integers(1, 5000), risks, st.floats(1e-4, 0.4))
def test_clopper_pearson_matches_scipy(count, share, delta):
    errors = round(share * count)
    interval = stats.binomtest(errors, count, alternative="less").proportion_ci(1 - delta)
    assert sampling.clopper_pearson(errors, count, delta) == pytest.approx(interval.high, abs=1e-8)


def test_fixed_bets_gain_from_low_variance():
    values = np.random.default_rng(0).binomial(32, 0.03, 10_000) / 32
    gap = sampling.fixed_bets(values, 0.01) - values.mean()
    assert 0 < gap < (sampling.chernoff_kl(values.mean(), 10_000, 0.01) - values.mean()) / 3


@pytest.mark.parametrize("values", [[], [0.5, 1.5], [-0.1], [math.nan]])
def test_fixed_bets_refuse_values_out_of_range(values):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        sampling.fixed_bets(np.array(values), 0.05)


@pytest.mark.parametrize("method", GIBBS_PROOFS)
def test_all_of_delta_is_spent_and_no_more(method):
    parts = GIBBS_PROOFS[method].shares(0.035)
    assert sum(parts.values()) == pytest.approx(0.035, rel=1e-14)
    assert ("partition" in parts) == method.startswith("localized")
