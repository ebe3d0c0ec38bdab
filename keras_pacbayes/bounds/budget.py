"""`Budget`, through which all of delta is counted."""

import math
from dataclasses import dataclass, field, replace

from keras_pacbayes import _checks as checks

Shares = dict[str, float]
"""The parts of delta, by what they pay for."""


@dataclass(frozen=True)
class Budget:
    """The probability that a statement may be false, and what has been set aside of it.

    Attributes:
        total: the user's `delta`.
        left: what is still free for the statement itself.
        previous: what an earlier certificate has spent.
        others: the parts for statements that might have been made in its place, or beside it.
    """

    total: float
    left: float
    previous: float = 0.0
    others: Shares = field(default_factory=dict)

    @classmethod
    def of(cls, delta: float) -> "Budget":
        delta = checks.fraction("delta", delta, 0.05)
        return cls(delta, delta)

    def after(self, spent: float) -> "Budget":
        """For a statement that is false whenever an earlier one is."""
        return replace(self, left=self.left - spent, previous=self.previous + spent)

    def among(self, **counts: int) -> "Budget":
        """One equal part, by a union bound over each count in turn, as in `among(attempts=3)`."""
        left, others = self.left, self.others
        for name, count in counts.items():
            if count > 1:
                others = {f"other_{name}": left - left / count, **others}
                left /= count
        return replace(self, left=left, others=others)

    def spent_on(self, shares: Shares) -> Shares:
        """All parts of `total`, as a result records them. `shares` must use up what is left."""
        if not adds_up(shares, self.left):
            raise RuntimeError(f"The shares {shares} do not add up to a delta of {self.left}.")
        previous = {"previous": self.previous} if self.previous else {}
        return {**previous, **shares, **self.others}


def divided(delta: float, **weights: float) -> Shares:
    """Between the steps of one proof, in proportion to their weights."""
    return {name: delta * weight / sum(weights.values()) for name, weight in weights.items()}


def adds_up(shares: Shares, delta: float) -> bool:
    parts = shares.values()
    return min(parts, default=0) > 0 and math.isclose(math.fsum(parts), delta, rel_tol=1e-9)
