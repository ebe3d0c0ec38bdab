"""Whether two samples share more, or fewer, inputs than chance explains."""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

_IMPLAUSIBLE = math.log(1e-5)
_DEVIATIONS = 5

# With fewer distinct inputs, two independent samples can be equal by chance.
_DISTINCTIVE = 16


class Counts(NamedTuple):
    """How often each input occurs in the earlier sample and in the new one."""

    before: np.ndarray
    now: np.ndarray

    @classmethod
    def of(cls, inputs: np.ndarray, counts: np.ndarray, new_rows: np.ndarray) -> "Counts":
        every = np.union1d(inputs, new_rows)
        before = np.bincount(np.searchsorted(every, inputs), counts, len(every))
        return cls(before, np.bincount(np.searchsorted(every, new_rows), minlength=len(every)))

    def lack_a_common_input(self) -> bool:
        """Whether the new sample has far too few rows of an input that the earlier one repeats."""
        share, repeated = self.now.sum() / np.sum(self), self.before > 1
        chances = binom.logcdf(self.now[repeated], (self.before + self.now)[repeated], share)
        return bool(chances.min(initial=0) + math.log(max(len(chances), 1)) < _IMPLAUSIBLE)

    def were_copied_after_the_split(self) -> bool:
        """Any split would have left some of so many repeated inputs in the new sample."""
        before, now = np.count_nonzero(self.before), np.count_nonzero(self.now)
        chance = np.sum(self.before > 1) * math.log(before / (before + now))
        return bool(self.now.max() == 1 and chance < _IMPLAUSIBLE)

    def are_too_alike(self) -> bool:
        """Independent samples divide each input's rows between them like coin tosses.

        Rows that are in both make those divisions too even.
        """
        before, now = self
        total = before + now
        if np.array_equal(before, now) and len(total) >= _DISTINCTIVE:
            return True
        share = before.sum() / total.sum()
        spread = share * (1 - share)
        if before.max() == now.max() == 1:
            return bool(np.sum(total == 2) * math.log(2 * spread) < _IMPLAUSIBLE)
        for part, chance in ((before, share), (now, 1 - share)):
            is_contained = (2 * part <= total).all()
            if is_contained and binom.logcdf(total // 2, total, chance).sum() < 2 * _IMPLAUSIBLE:
                return True
        chi_square = np.sum((before - share * total) ** 2 / (total * spread))
        variance = np.sum(2 + (1 - 6 * spread) / (total * spread))
        return bool(chi_square < len(total) - 1 - _DEVIATIONS * math.sqrt(max(variance, 1)))
