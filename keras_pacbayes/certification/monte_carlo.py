"""Bounding the posterior's empirical risk from a number of draws fixed in advance.

Every row is evaluated several times, each evaluation with a weight of at most 1, so that the
weighted losses add up, in expectation, to a known multiple of the empirical risk. The evaluations
are cut into groups of equal size, and each group has a fresh draw of the weights.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_pacbayes._progress import progress_bar
from keras_pacbayes.bounds import sampling
from keras_pacbayes.bounds.inversion import round_up
from keras_pacbayes.certification.rows import Rows
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.models.inference import FreshDraws, Outputs
from keras_pacbayes.models.usage import Usage

# With these, the Monte Carlo term is a small part of the PAC-Bayes term, unless cost forbids it.
_MOST_PASSES = 200
_MOST_EVALUATIONS = 600_000
_FEWEST_EVALUATIONS = 4096
_MOST_FLOPS = 3e12

_MOST_GROUPS = 20_000
_FEWEST_GROUPS = 1_000
_MOST_RANDOM_NUMBERS = 3e9
_WEIGHTS_PER_BATCH = 2**23

Score = Callable[[Batch, Callable[[], Outputs]], np.ndarray]
"""A value in [0, 1] per row, from a function that runs those rows with fresh draws."""


@dataclass(frozen=True)
class Plan:
    """A batch has `groups_per_batch` groups of `group_size` rows."""

    passes: int
    group_size: int
    groups_per_batch: int
    per_example: bool


class Measured(NamedTuple):
    """Independent values in [0, 1]. The risk is `scale` times the mean of their expectations."""

    values: np.ndarray
    scale: float
    per_example: bool

    @property
    def mean(self) -> float:
        return min(1.0, self.scale * float(np.mean(self.values)))

    def upper_bound(self, delta: float) -> float:
        if self.per_example:
            bound = sampling.chernoff_kl(float(np.mean(self.values)), len(self.values), delta)
        else:
            bound = sampling.fixed_bets(self.values, delta)
        return round_up(self.scale * bound)

    def record(self, risk_bound: float) -> dict[str, float]:
        """The terms from which this step can be checked."""
        return {
            "risk_bound": risk_bound,
            "risk_scale": self.scale,
            "draws": len(self.values),
            "draw_per_row": int(self.per_example),
        }


def make_plan(
    sample: Rows,
    usage: Usage,
    draws: FreshDraws,
    passes: int | None,
    batch_size: int | None,
    groups: int | None = None,
) -> Plan:
    """Chosen from sizes alone, never from a measured loss."""
    rows = sample.census.rows
    if passes is None:
        affordable = max(_MOST_FLOPS / max(usage.flops * draws.cost, 1), _FEWEST_EVALUATIONS)
        passes = math.ceil(min(_MOST_PASSES * sample.n, _MOST_EVALUATIONS, affordable) / rows)
    evaluations = passes * rows
    batch_size = min(batch_size or usage.batch_size, evaluations)
    if draws.per_example:
        return Plan(passes, batch_size, 1, per_example=True)
    weights = max(draws.shared_weights, 1)
    affordable = _MOST_RANDOM_NUMBERS / (weights * draws.cost)
    groups = groups or int(np.clip(affordable, _FEWEST_GROUPS, _MOST_GROUPS))
    group_size = int(np.clip(evaluations // groups, 1, batch_size))
    groups_per_batch = max(1, min(batch_size // group_size, _WEIGHTS_PER_BATCH // weights))
    return Plan(passes, group_size, groups_per_batch, per_example=False)


def measure(
    sample: Rows,
    draws: FreshDraws,
    plan: Plan,
    noise: np.random.Generator,
    title: str,
    verbose: bool,
    score: Score,
) -> list[Measured]:
    """One result for each of the sample's readings."""
    total_weight = plan.passes * sample.census.rows
    row_weights = total_weight * sample.shares
    repeats = np.ceil(row_weights.max(axis=0) * (1 - 1e-12)).astype(np.int64)
    weights = np.minimum(row_weights / repeats, 1.0)
    size = 1 if plan.per_example else plan.group_size
    parts = []
    with progress_bar(title, int(repeats.sum()), verbose) as advance:
        for chunk, positions in sample.chunks():
            for rows in _batches(repeats[positions], plan.group_size * plan.groups_per_batch):
                scores = _scores(sample, chunk, rows, draws, plan, noise, score)
                weighted = weights[:, positions[rows]] * scores
                # A short last group is filled up with zeros, which `scale` accounts for.
                filled = np.pad(weighted, ((0, 0), (0, -len(rows) % size)))
                parts.append(filled.reshape(len(filled), -1, size).mean(axis=2))
                advance(len(rows))
    return [
        Measured(values, len(values) * size / total_weight, plan.per_example)
        for values in np.concatenate(parts, axis=1)
    ]


def _batches(repeats: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Row numbers, pass after pass, until row i has come up `repeats[i]` times."""
    pending = np.empty(0, np.int64)
    for done in range(repeats.max()):
        pending = np.concatenate([pending, np.flatnonzero(repeats > done)])
        while len(pending) >= size:
            yield pending[:size]
            pending = pending[size:]
    if len(pending):
        yield pending


def _scores(
    sample: Rows,
    chunk: Batch,
    rows: np.ndarray,
    draws: FreshDraws,
    plan: Plan,
    noise: np.random.Generator,
    score: Score,
) -> np.ndarray:
    # Every batch has one shape, so that the model is compiled once.
    layout = np.resize(rows, (plan.groups_per_batch, plan.group_size))
    batch = chunk.take(layout.ravel())
    classes = sample.attacked_classes(batch) if isinstance(sample, Sample) else None
    return score(batch, lambda: draws(batch, plan.groups_per_batch, noise, classes))[: len(rows)]
