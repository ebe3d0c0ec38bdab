"""Whole ranges of counts, since a library can be wrong at a single one."""

import mpmath
import numpy as np
import pytest
from scipy import special

import keras_pacbayes as kpb
from keras_pacbayes.bounds import sampling


def chance_of_at_most(errors, count, risk):
    """The binomial sum, from its largest term down to those that no longer matter."""
    with mpmath.workdps(30):
        p = mpmath.mpf(risk)
        largest = mpmath.binomial(count, errors) * p**errors * (1 - p) ** (count - errors)
    k = np.arange(errors, 0, -1)
    ratios = k / (count - k + 1) * (1 - risk) / risk
    return float(largest) * (1 + np.cumprod(ratios).sum())


@pytest.mark.parametrize(
    ("count", "delta"), [(300, 0.05), (2100, 1e-6), (10_095, 0.01), (70_081, 0.05), (10**7, 0.05)]
)
def test_clopper_pearson_is_exact_at_every_count(count, delta):
    for errors in range(min(count, 2100)):
        bound = sampling.clopper_pearson(errors, count, delta)
        assert bound > errors / count
        if bound < 1 - 1e-6:
            assert delta * 0.999 < chance_of_at_most(errors, count, bound) <= delta, errors


def test_the_kl_form_is_exact_at_every_count():
    count, delta = 2100, 0.05
    for errors in range(count - 10):
        q, p = mpmath.mpf(errors) / count, sampling.chernoff_kl(errors / count, count, delta)
        kl = sum(a * mpmath.log(a / b) for a, b in ((q, p), (1 - q, 1 - p)) if a)
        assert p > q
        assert 1 <= count * kl / -np.log(delta) < 1 + 1e-5, errors


def test_the_normal_quantiles_behind_a_draw_invert_their_distribution():
    chances = np.r_[np.geomspace(2.0**-60, 0.5, 600), 1 - np.geomspace(2.0**-53, 0.5, 400)]
    back = [float(mpmath.ncdf(value)) for value in special.ndtri(chances)]
    np.testing.assert_allclose(back, chances, rtol=1e-12)


def test_a_large_delta_gives_no_bound_below_the_measured_rate():
    assert sampling.clopper_pearson(30, 100, 0.99) >= 0.3


def test_exactly_999_errors():
    x = np.arange(70_081)[:, None]
    y = (x[:, 0] % 2) ^ (x[:, 0] < 999)
    assert kpb.holdout_bound(lambda rows: rows[:, 0] % 2, x, y).bound == pytest.approx(0.01501368)
