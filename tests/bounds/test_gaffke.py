"""Gaffke's bound against its exact recursion, the bounds that it replaces, and known means."""

import numpy as np
import pytest
from scipy import stats

from keras_pacbayes.bounds import gaffke, sampling


def bound(values, delta=0.05):
    return gaffke.upper_bound(gaffke.Units.counted_in(gaffke.histogram_of(values)), delta)


def exact_tail(values, level):
    """Each step lets two exponentials race, one from each side of the level."""
    gaps = np.append(values, 1.0) - level
    above, below = gaps[gaps > 0], -gaps[gaps <= 0]
    row = np.zeros(len(below) + 1)
    for a in above:
        row[0] = 1
        for k, b in enumerate(below, 1):
            row[k] = (b * row[k] + a * row[k - 1]) / (a + b)
    return row[-1]


def test_known_values():
    assert bound(np.linspace(0, 0.2, 50)) == pytest.approx(0.15416000, abs=1e-8)
    paired = np.repeat([1, 0, 0.5], [40, 40, 1920])
    assert 2 * bound(paired) - 1 == pytest.approx(0.00789355, abs=1e-8)


@pytest.mark.parametrize("delta", [1e-9, 0.05, 0.4])
@pytest.mark.parametrize("count", [1, 2, 7, 150])
def test_it_is_exact_and_never_below(count, delta):
    random = np.random.default_rng(count)
    for values in (
        random.random(count),
        random.beta(0.2, 6, count),
        0.9 - random.beta(1, 9, count),
    ):
        tail = exact_tail(values, found := bound(values, delta))
        assert tail <= delta or found == 1
        assert tail > 0.99 * delta or found > 0.999


@pytest.mark.parametrize(("errors", "count"), [(0, 1), (0, 100), (5, 100), (999, 10**6)])
def test_on_zeros_and_ones_it_is_clopper_pearson(errors, count):
    expected = stats.binomtest(errors, count, alternative="less").proportion_ci().high
    assert bound(np.arange(count) < errors) == pytest.approx(expected, rel=1e-6)


def test_the_histogram_only_rounds_up_and_by_little():
    values = np.sort(0.01 * np.random.default_rng(0).normal(size=200_000) ** 2)
    units = gaffke.Units.counted_in(gaffke.histogram_of(values))
    assert len(units.values) <= 1000
    assert (np.repeat(units.values, units.counts) >= values).all()
    assert units.rate < 1.01 * values.mean()


def test_it_is_never_looser_than_the_bounds_before_it():
    random = np.random.default_rng(0)
    for count in (3, 30, 300, 6000):  # The last has too many values for the integral.
        exposures = random.random(count)
        values = exposures * random.beta(0.5, 4, count)
        units = gaffke.Units.of(values, exposures)
        found = gaffke.upper_bound(units, 0.05)
        assert (
            gaffke.lowest_bound(units.rate, count, 0.05) < found <= sampling.bets_on(*units, 0.05)
        )
        assert bound(values) <= sampling.chernoff_kl(values.mean(), count, 0.05)
        for worse, better in [(0, 0), (0, count), (1, 2), (count // 3, count // 3), (count, 0)]:
            paired = np.repeat([1, 0, 0.5], [worse, better, count - worse - better])
            two_sides = [sampling.clopper_pearson(k, count, 0.025) for k in (worse, count - better)]
            assert 2 * bound(paired) - 1 <= sum(two_sides) - 1 + 1e-9


def test_coverage_with_a_rare_large_loss():
    """A normal approximation misses the loss that most samples do not show."""
    random, failures, mean = np.random.default_rng(0), [], 0.02 + 0.98 * 0.05
    for _ in range(400):
        values = np.where(random.random(60) < 0.02, 1, random.integers(3, size=60) / 20)
        normal = values.mean() + stats.norm.isf(0.1) * values.std(ddof=1) / np.sqrt(60)
        failures.append([bound(values, 0.1) < mean, normal < mean])
    ours, normal = np.sum(failures, axis=0)
    assert ours <= stats.binom.ppf(0.999, 400, 0.1) < normal
