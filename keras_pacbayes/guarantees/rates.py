"""Testing a rate of failures at many thresholds, under every reading of the rows."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincc

from keras_pacbayes.bounds import gaffke, sampling, selection
from keras_pacbayes.data.census import COPIES, numbered
from keras_pacbayes.data.rows import Counting, Rows

_RATES = np.geomspace(1e-6, 1, 2000, endpoint=False)
_GROWTHS = np.geomspace(1.2, 1e4, 100)
_FEWEST_TO_JUDGE = 10


class Tested(NamedTuple):
    p_value: float
    measured: float
    n: int


class Rates(NamedTuple):
    """Its methods take each row's share that fails, and the share that the rate is `among`."""

    readings: Sequence[Counting]

    @classmethod
    def without_pilot(cls, rows: Rows) -> tuple["Rates", np.ndarray]:
        """And a mark on the rows that were set aside, the same in whatever order they come."""
        census = rows.census
        units = np.argsort(np.argsort(census.keys, kind="stable"))
        if census.groups is not None or rows.duplicates == COPIES:
            prints = census.taken if census.groups is None else census.groups
            units = np.unique(prints, return_inverse=True)[1]
        order = np.argsort(np.random.PCG64(int(census.digest, 16)).random_raw(units.max() + 1))
        is_pilot = order[units] < selection.PILOT_SHARE * len(order)
        # Read as copies, a row's repeats go with it. Read as chance, they stay.
        joined = census.joined_by(census.taken)
        gone = [np.isin(joined, joined[is_pilot])] * rows.has_repeats + [is_pilot]
        pairs = zip(rows.readings, gone, strict=True)
        return cls([each._replace(weights=each.weights * ~out) for each, out in pairs]), is_pilot

    def within(self, kept: np.ndarray) -> "Rates":
        return Rates(
            [
                Counting(numbered(units[kept]), weights[kept], n)
                for units, weights, n in self.readings
            ]
        )

    def test(self, failing: np.ndarray, among: np.ndarray, rate: float) -> Tested:
        """Against the hypothesis that the true rate is `rate` or more, by the weakest reading."""

        def tested(units: gaffke.Units) -> Tested:
            n, failures = int(units.counts.sum()), units.counts @ units.values
            if not _are_whole(units):
                return Tested(gaffke.p_value(units, rate), units.rate, n)
            p_value = betaincc(failures + 1, n - failures, rate) if failures < n else 1.0
            return Tested(float(p_value), units.rate, n)

        return max(map(tested, self._units(failing, among)))

    def bound(self, failing: np.ndarray, among: np.ndarray, delta: float) -> float:
        def bound(units: gaffke.Units) -> float:
            if not _are_whole(units):
                return gaffke.upper_bound(units, delta)
            return sampling.clopper_pearson(units.counts @ units.values, units.counts.sum(), delta)

        return max(map(bound, self._units(failing, among)))

    def _units(self, failing: np.ndarray, among: np.ndarray) -> Iterator[gaffke.Units]:
        for reading in self.readings:
            values, exposures = reading.means(failing * among.astype(bool)), reading.means(among)
            values, exposures = values[exposures > 0], exposures[exposures > 0]
            failures = np.count_nonzero(values)
            if (exposures == 1).all() and values.sum() == failures:  # This spares a sort.
                counts = np.array([len(values) - failures, failures])
                yield gaffke.Units(np.arange(2.0), np.ones(2), counts)
            else:
                yield gaffke.Units.of(np.minimum(values, exposures), exposures)


@dataclass(frozen=True)
class Search:
    """For a rate among the rows that a threshold accepts, which may rise or fall with it.

    Attributes:
        rates: those of the rows outside the pilot.
        count: the number of thresholds. Each accepts more than the one before.
        at: for a threshold's place, each row's share that is accepted and fails, and is accepted.
    """

    rates: Rates
    is_pilot: np.ndarray
    count: int
    at: Callable[[int], tuple[np.ndarray, np.ndarray]]

    def passed(self, rate: float, delta: float) -> dict[int, float]:
        """The places of those that certify `rate`, with their levels."""
        accepted, right = self._expected
        # With more rows than these, a threshold would have too many that fail.
        most = min(accepted[-1], right / (1 - rate))
        starts = selection.starts_of(accepted, most, rate, delta)
        return selection.walk(
            lambda place: self.test(place, rate).p_value, self.count, starts, delta
        )

    def test(self, place: int, rate: float) -> Tested:
        return self.rates.test(*self.at(place), rate)

    def lowest_rate(self, delta: float) -> float:
        """About the lowest that `passed` would certify."""
        place = bisect.bisect_left(_RATES, True, key=lambda rate: bool(self.passed(rate, delta)))
        return float(_RATES[place]) if place < len(_RATES) else 1.0

    def growth(self, rate: float, delta: float) -> float | None:
        """About how many times the rows would certify `rate`, if the new ones were like these."""
        _, measured, n = np.array([self.test(place, rate) for place in range(self.count)]).T
        is_hopeful = (measured < rate) & (n >= _FEWEST_TO_JUDGE)
        # Half a failure more than was seen, since the best of many thresholds was lucky.
        failures = np.outer(_GROWTHS, (measured * n + 0.5)[is_hopeful])
        rest = np.maximum(np.outer(_GROWTHS, n[is_hopeful]) - failures, 1)
        passes = (betaincc(failures + 1, rest, rate) <= delta / selection.MOST_STARTS).any(axis=1)
        return float(_GROWTHS[passes.argmax()]) if passes.any() else None

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, float]:
        """By the pilot: how many units each threshold accepts, and the last one rightly."""
        others = min(each.weights.sum() for each in self.rates.readings)
        weight = others / max(np.count_nonzero(self.is_pilot), 1)
        accepted = [self.at(place)[1][self.is_pilot].sum() for place in range(self.count)]
        right = accepted[-1] - self.at(self.count - 1)[0][self.is_pilot].sum()
        return weight * np.array(accepted), float(weight * (right + 1))


def _are_whole(units: gaffke.Units) -> bool:
    """Then Gaffke's bound is Clopper-Pearson's."""
    return bool((units.exposures == 1).all() and np.isin(units.values, (0, 1)).all())
