"""Bounding the posterior's empirical risk from a number of draws fixed in advance.

Every row is evaluated several times, each evaluation with a weight of at most 1, so that the
weighted losses add up, in expectation, to a known multiple of the empirical risk. The evaluations
are cut into groups of equal size, and each group has a fresh draw of the weights.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from keras_pacbayes.bounds import sampling
from keras_pacbayes.bounds.inversion import round_up
from keras_pacbayes.certification.rows import Rows
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.certification.work import BATCHES_PER_PART, Part, Work
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.models.inference import FreshDraws, Outputs

# With these, the Monte Carlo term is a small part of the PAC-Bayes term, unless cost forbids it.
_MOST_PASSES = 200
_MOST_EVALUATIONS = 600_000
_MOST_CHEAP_EVALUATIONS, _CHEAP_FLOPS = 4_000_000, 5e4
_FEWEST_EVALUATIONS = 4096
_MOST_FLOPS = 2e12

_MOST_GROUPS = 20_000
_FEWEST_GROUPS = 1_000
_MOST_RANDOM_NUMBERS = 3e9
_WEIGHTS_PER_BATCH = 2**23
_FEATURES_PER_PART = 2**26


@dataclass(frozen=True)
class Run:
    """Calling it runs a batch with fresh draws, or with those of another `FreshDraws`.

    Attributes:
        noise: for any other random numbers that a score needs.
    """

    draws: FreshDraws
    inputs: Batch
    groups: int
    classes: np.ndarray | None
    noise: np.random.Generator

    def __call__(self, draws: FreshDraws | None = None) -> Outputs:
        return (draws or self.draws)(self.inputs, self.groups, self.noise, self.classes)


Score = Callable[[Batch, Run], np.ndarray]
"""A value per row, or several stacked. Where the network has a frozen part, `x` holds features."""


@dataclass(frozen=True)
class Plan:
    """A batch has `groups_per_batch` groups of `group_size` rows."""

    passes: int
    group_size: int
    groups_per_batch: int
    per_example: bool

    @property
    def rows_per_draw(self) -> int:
        return 1 if self.per_example else self.group_size


@dataclass(frozen=True, eq=False)
class Measured:
    """Independent values. The risk is `scale` times the mean of their expectations.

    All but `raw_mean` need the values to lie in [0, 1].
    """

    values: np.ndarray
    scale: float
    per_example: bool

    @property
    def raw_mean(self) -> float:
        return self.scale * float(np.mean(self.values))

    @property
    def mean(self) -> float:
        return min(1.0, self.raw_mean)

    def upper_bound(self, delta: float) -> float:
        if self.per_example:
            bound = sampling.chernoff_kl(float(np.mean(self.values)), len(self.values), delta)
        else:
            bound = sampling.fixed_bets(self.values, delta)
        return round_up(self.scale * bound)

    def record(self, risk_bound: float, prefix: str = "") -> dict[str, float]:
        """The terms from which this step can be checked."""
        return {
            f"{prefix}risk_bound": risk_bound,
            f"{prefix}risk_scale": self.scale,
            f"{prefix}draws": len(self.values),
            f"{prefix}draw_per_row": int(self.per_example),
        }


def highest(readings: list[Measured], delta: float) -> tuple[float, Measured]:
    """The largest upper bound among a sample's readings, and the reading that has it."""
    return max(((each.upper_bound(delta), each) for each in readings), key=lambda pair: pair[0])


def make_plan(
    sample: Rows,
    draws: FreshDraws,
    passes: int | None,
    batch_size: int | None,
    groups: int | None = None,
) -> Plan:
    """Chosen from sizes alone, never from a measured loss."""
    rows, usage = sample.census.rows, draws.usage
    if passes is None:
        affordable = max(_MOST_FLOPS / max(draws.flops, 1), _FEWEST_EVALUATIONS)
        is_cheap = draws.per_example and draws.flops <= _CHEAP_FLOPS
        most = _MOST_CHEAP_EVALUATIONS if is_cheap else _MOST_EVALUATIONS
        passes = math.ceil(min(_MOST_PASSES * sample.n, most, affordable) / rows)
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
    sample: Rows, draws: FreshDraws, plan: Plan, work: Work, title: str, score: Score
) -> list[list[Measured]]:
    """For each of the stacked scores, one result for each of the sample's readings."""
    total_weight = plan.passes * sample.census.rows
    row_weights = total_weight * sample.shares
    repeats = np.ceil(row_weights.max(axis=0) * (1 - 1e-12)).astype(np.int64)
    weights = np.minimum(row_weights / repeats, 1.0)
    size, batch_size = plan.rows_per_draw, plan.group_size * plan.groups_per_batch

    def all_passes(block: Batch, positions: np.ndarray, noise: np.random.Generator) -> np.ndarray:
        block, means = block._replace(x=draws.prepared(block.x)), []
        for rows in _batches(repeats[positions], batch_size):
            scores = _scores(sample, block, rows, draws, plan, noise, score)
            weighted = weights[:, positions[rows]] * scores[:, None]
            # A short last group is filled up with zeros, which `scale` accounts for.
            filled = np.pad(weighted, ((0, 0), (0, 0), (0, -len(rows) % size)))
            means.append(filled.reshape(*filled.shape[:2], -1, size).mean(axis=3))
        return np.concatenate(means, axis=2)

    rows = min(BATCHES_PER_PART * batch_size // plan.passes, _FEATURES_PER_PART // draws.row_size)
    rows = max(rows // size, 1) * size
    parts = (
        Part(int(repeats[positions].sum()), functools.partial(all_passes, block, positions))
        for block, positions in sample.blocks(rows)
    )
    measured = work.run(title, sample, (plan, rows), parts, int(repeats.sum()))
    return [
        [Measured(values, len(values) * size / total_weight, plan.per_example) for values in each]
        for each in np.concatenate(measured, axis=2)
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
    scores = score(batch, Run(draws, batch, plan.groups_per_batch, classes, noise))
    return np.atleast_2d(scores)[:, : len(rows)]
