"""Measuring a Keras model, and a posterior's empirical risk from draws fixed in advance."""

from __future__ import annotations

import bisect
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import keras
import numpy as np

from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import backend, graph
from keras_pacbayes.backend.attack import Threat
from keras_pacbayes.backend.outputs import rounding_tolerance
from keras_pacbayes.backend.reference import Usage
from keras_pacbayes.backend.tensors import as_array
from keras_pacbayes.bounds import sampling
from keras_pacbayes.bounds.classical import round_up
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.predictor import (
    BATCHES_PER_PART,
    Meter,
    Outputs,
    PendingPart,
    Predictor,
    Run,
    Score,
)
from keras_pacbayes.models.distribution import Law, PriorLaw
from keras_pacbayes.models.frozen_part import FrozenPart, find_frozen_part
from keras_pacbayes.models.rules import LOCAL, WEIGHTS, local_noise
from keras_pacbayes.models.runner import Evaluator, Runner
from keras_pacbayes.models.scheduling import Scheduler

if TYPE_CHECKING:
    from keras_pacbayes.models.predictors import Fixed, KerasPredictor

# With these, the Monte Carlo term is a small part of the PAC-Bayes term, unless cost forbids it.
_MOST_PASSES = 200
_MOST_EVALUATIONS = 600_000
_MOST_CHEAP_EVALUATIONS, _CHEAP_FLOPS = 4_000_000, 5e4
_FEWEST_EVALUATIONS = 4096
_MOST_FLOPS = 2e12

# Above this much work, passes are left out that would lower the bound by less than both of these.
_FLOPS_WORTH_SAVING = 2e11
_NEGLIGIBLE_GAIN, _NEGLIGIBLE_SHARE = 0.0008, 0.02

_MOST_GROUPS = 20_000
_FEWEST_GROUPS = 1_000
_MOST_RANDOM_NUMBERS = 3e9
_WEIGHTS_PER_BATCH = 2**23
_FEATURES_PER_PART = 2**26

_ROUNDING_TRIALS = 2


@dataclass(frozen=True)
class KerasMeter(Meter):
    """With a `threat`, the loss is that on inputs attacked through the very weights in use."""

    predictor: KerasPredictor
    usage: Usage
    scheduler: Scheduler
    threat: Threat | None

    def batch_size(self, wanted: int | None = None) -> int:
        return self.usage.independent_batch_size(wanted)

    def evaluator(self, fixed: Predictor) -> tuple[Evaluator, Callable[[], list[Tensor]]]:
        """And what gives the values that its calls take, on the device in use."""
        network = cast("Fixed", fixed)
        return network.evaluator(self.threat), backend.resident(network.values)

    def runner(self, fixed: Predictor) -> Run:
        evaluator, values = self.evaluator(fixed)
        return lambda batch, noise: evaluator(batch, noise, values())

    def run_parts(self, title: str, size: int, parts: Iterable[PendingPart]) -> list[np.ndarray]:
        return self.scheduler.run(title, self.rows, size, parts, self.rows.census.rows)

    def is_random(self) -> bool:
        return bool(self.usage.written)

    def rounding_slack(self, covered: Predictor) -> float:
        """The mean change in a row's loss when each weight of a matrix moves by the tolerance."""
        fixed = cast("Fixed", covered)
        values = {id(variable): value for variable, value in fixed.weights}
        matrices = [
            weight
            for part, own in graph.weights_of(fixed.network)
            for weight in graph.parameters_among(part.layer, own)
            if len(weight.shape) > 1
        ]
        centres = [as_array(values.pop(id(weight), weight)) for weight in matrices]
        others = [variable for variable in fixed.variables if id(variable) in values]
        evaluator = Evaluator(Runner(fixed.network), given=[*matrices, *others])
        tolerance = rounding_tolerance(fixed.network)

        def moved(changes: list[np.ndarray], sign: int) -> Callable[[], list[Tensor]]:
            pairs = zip(centres, changes, strict=True)
            ends = [(centre + sign * change).astype(centre.dtype) for centre, change in pairs]
            return backend.resident([*ends, *values.values()])

        def trial() -> float:
            changes = [tolerance * self.noise.choice([-1, 1], c.shape) * c for c in centres]
            ends = moved(changes, 1), moved(changes, -1)

            def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
                up, down = (self.loss.measure(batch.y, *evaluator(batch, noise, e())) for e in ends)
                return np.abs(up - down)

            return max(self.mean_losses(self.row_values(score)))

        return max(trial() for _ in range(_ROUNDING_TRIALS))

    def monte_carlo(self, needs_inputs: bool = False, **options: Any) -> MonteCarlo:
        """With `needs_inputs`, a score is given real inputs, and not a frozen part's features."""
        return MonteCarlo(self, None if needs_inputs else self._frozen_part, **options)

    def row_losses(self, covered: Predictor) -> np.ndarray:
        if not covered.kind.is_random:
            return super().row_losses(covered)
        draws = self._draw_for_each_row()

        def score(rows: Batch, noise: np.random.Generator) -> np.ndarray:
            return draws.losses(draws.filled(rows), noise)[: rows.size]

        return self.row_values(score, draws.batch_size)

    def outputs_by_row(
        self, covered: Predictor, passes: int = 1
    ) -> Iterator[tuple[int, np.ndarray, Outputs]]:
        if not covered.kind.is_random:
            return super().outputs_by_row(covered)
        return self._draw_for_each_row().by_row(passes)

    def affordable_passes(self) -> int:
        if not self.predictor.kind.is_random:
            return 1
        draws = self.monte_carlo()
        return draws.passes if draws.per_example else 1  # Whole weights for each row are costly.

    def _draw_for_each_row(self) -> MonteCarlo:
        """One pass, in which no two rows share a draw, so that their losses are independent."""
        once = replace(self, effort=self.effort._replace(passes=1))
        return once.monte_carlo(groups=self.rows.census.rows)

    @cached_property
    def _frozen_part(self) -> FrozenPart | None:
        if self.threat or not self.rows.census.one_shape:
            return None
        network, draw = self.predictor.network, self.predictor.probing_weights()
        return find_frozen_part(network, draw, self.rows.probe.x, self.usage)


@dataclass(frozen=True, eq=False)
class Sampled:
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


def highest(readings: list[Sampled], delta: float) -> tuple[float, Sampled]:
    """The largest upper bound among a sample's readings, and the reading that has it."""
    return max(((each.upper_bound(delta), each) for each in readings), key=lambda pair: pair[0])


class MonteCarlo:
    """Fresh draws of a model's weights, laid out over the rows before any of them is made.

    Every row is evaluated several times, each time with a weight of at most 1, so that the weighted
    losses add up, in expectation, to a known multiple of the empirical risk. The evaluations are
    cut into groups of equal size, and each group has a fresh draw.

    Args:
        frozen: the layers to run only once for each row.
        prior_noise: makes the draws the prior's, and multiplies their noise.
        whole_weights: forbids drawing a layer's activations in place of its weights. That has the
            same law for one row, but not for rows together or for a gradient.
        groups: about how many independent draws to make.

    Attributes:
        passes: how often each row is evaluated.
        groups_per_batch: how many draws one call of the network has.
    """

    def __init__(
        self,
        meter: KerasMeter,
        frozen: FrozenPart | None = None,
        prior_noise: float | None = None,
        whole_weights: bool = False,
        groups: int | None = None,
    ) -> None:
        model, rows, threat = meter.predictor.model, meter.rows, meter.threat
        self._rows, self._loss, self._scheduler = rows, meter.loss, meter.scheduler
        self._frozen = frozen
        network, usage = (frozen.rest, frozen.usage) if frozen else (model.network, meter.usage)
        # Under attack the weights meet a row at every step.
        sampling = WEIGHTS if threat or whole_weights else LOCAL
        runner = Runner(network, model.distributions, usage, sampling)
        laws: list[Law] = [
            each if prior_noise is None else PriorLaw(each, prior_noise * each.stretch)
            for each in model.distributions
        ]
        self.evaluator = Evaluator(runner, laws, threat=threat)

        cost = 1 + 2 * threat.attack.steps if threat else 1
        flops, shared_weights = cost * usage.flops, 0
        for site, rule in zip(runner.sites, runner.rules, strict=True):
            if rule is not local_noise:
                shared_weights += site.distribution.size
            elif not site.distribution.scale_per_unit:
                flops += 2 * math.prod(site.layer.kernel.shape)
        self.per_example = not (shared_weights or usage.written)
        self.passes = meter.effort.passes or self._affordable_passes(flops)
        evaluations = self.passes * rows.census.rows
        self._may_shorten = not meter.effort.passes and evaluations * flops > _FLOPS_WORTH_SAVING
        batch_size = min(meter.effort.batch_size or usage.batch_size, evaluations)
        self._group_size, self.groups_per_batch = batch_size, 1
        if not self.per_example:
            weights = max(shared_weights, 1)
            affordable = _MOST_RANDOM_NUMBERS / (weights * cost)
            groups = groups or int(np.clip(affordable, _FEWEST_GROUPS, _MOST_GROUPS))
            self._group_size = int(np.clip(evaluations // groups, 1, batch_size))
            fitting = min(batch_size // self._group_size, _WEIGHTS_PER_BATCH // weights)
            self.groups_per_batch = max(1, fitting)
        self.rows_per_draw = 1 if self.per_example else self._group_size
        self.batch_size = self._group_size * self.groups_per_batch

    def filled(self, rows: Batch) -> Batch:
        """As `outputs` takes them: repeated to `batch_size`, so that one shape is compiled."""
        rows = rows._replace(x=self._frozen(rows.x)) if self._frozen else rows
        return rows.take(np.resize(np.arange(rows.size), self.batch_size))

    def shorten(self, bound: Callable[[float], float], delta: float) -> None:
        """Leaves out the passes that would hardly lower `bound`, a function of the risk's bound.

        The risk is guessed from a batch with draws of its own, which are then thrown away. So the
        number of passes is still independent of the draws that are counted.
        """
        if not self._may_shorten:
            return
        block, _ = next(self._rows.blocks(self.batch_size))
        losses = np.minimum(self.losses(self.filled(block), self._scheduler.noise), 1.0)
        means = losses.reshape(-1, self.rows_per_draw).mean(axis=1)

        def expected(passes: int) -> float:
            count = passes * _rows_per_pass(self._rows) // self.rows_per_draw
            if self.per_example:
                return bound(sampling.chernoff_kl(float(means.mean()), count, delta))
            return bound(sampling.fixed_bets(np.tile(means, max(count // len(means), 1)), delta))

        best = expected(self.passes)
        enough = best + min(_NEGLIGIBLE_GAIN, _NEGLIGIBLE_SHARE * best)
        fewer = range(1, self.passes)
        self.passes = 1 + bisect.bisect_left(fewer, True, key=lambda p: expected(p) <= enough)

    def terms(self) -> dict[str, float]:
        return {"rows_per_draw": self.rows_per_draw, "passes": self.passes}

    def outputs(self, batch: Batch, noise: np.random.Generator) -> Outputs:
        """For a batch that a score was given. Each call has fresh draws."""
        return self.evaluator(batch, noise, count=self.groups_per_batch)

    def losses(self, batch: Batch, noise: np.random.Generator) -> np.ndarray:
        return self._loss.measure(batch.y, *self.outputs(batch, noise))

    def risks(self, title: str) -> list[Sampled]:
        """The mean of `losses`, for each reading of the rows."""
        return self.measure(title, self.losses)[0]

    def by_row(self, passes: int) -> Iterator[tuple[int, np.ndarray, Outputs]]:
        """A pass's number, some rows' positions, and their outputs under fresh draws."""
        for block, positions in self._rows.blocks(self.batch_size):
            batch = self.filled(block._replace(y=None))
            real = operator.itemgetter(slice(block.size))
            for number in range(passes):
                outputs = self.outputs(batch, self._scheduler.noise)
                yield number, positions, keras.tree.map_structure(real, outputs)

    def measure(self, title: str, score: Score) -> list[list[Sampled]]:
        """For each of the stacked scores, one result for each reading of the rows."""
        total_weight = self.passes * _rows_per_pass(self._rows)
        row_weights = total_weight * self._rows.shares
        repeats = np.ceil(row_weights.max(axis=0) * (1 - 1e-12)).astype(np.int64)
        weights = np.minimum(row_weights / repeats, 1.0)
        size, batch_size = self.rows_per_draw, self.batch_size

        def all_passes(
            block: Batch, positions: np.ndarray, noise: np.random.Generator
        ) -> np.ndarray:
            if self._frozen:
                block = block._replace(x=self._frozen(block.x))
            means = []
            for rows in _batches(repeats[positions], batch_size):
                # Every batch has one shape, so that the model is compiled once.
                scores = np.atleast_2d(score(block.take(np.resize(rows, batch_size)), noise))
                weighted = weights[:, positions[rows]] * scores[:, None, : len(rows)]
                # A short last group is filled up with zeros, which `scale` accounts for.
                filled = np.pad(weighted, ((0, 0), (0, 0), (0, -len(rows) % size)))
                means.append(filled.reshape(*filled.shape[:2], -1, size).mean(axis=3))
            return np.concatenate(means, axis=2)

        room = _FEATURES_PER_PART // (self._frozen.row_size if self._frozen else 1)
        block_size = min(BATCHES_PER_PART * batch_size // self.passes, room)
        block_size = max(block_size // size, 1) * size
        parts = (
            PendingPart(
                int(repeats[positions].sum()), functools.partial(all_passes, block, positions)
            )
            for block, positions in self._rows.blocks(block_size)
        )
        layout = (self.passes, size, batch_size, self.groups_per_batch, block_size)
        measured = self._scheduler.run(title, self._rows, layout, parts, int(repeats.sum()))
        return [
            [
                Sampled(values, len(values) * size / total_weight, self.per_example)
                for values in each
            ]
            for each in np.concatenate(measured, axis=2)
        ]

    def _affordable_passes(self, flops: float) -> int:
        affordable = max(_MOST_FLOPS / max(flops, 1), _FEWEST_EVALUATIONS)
        is_cheap = self.per_example and flops <= _CHEAP_FLOPS
        most = _MOST_CHEAP_EVALUATIONS if is_cheap else _MOST_EVALUATIONS
        evaluations = min(_MOST_PASSES * self._rows.n, most, affordable)
        return math.ceil(evaluations / self._rows.census.rows)


def _rows_per_pass(rows: Rows) -> int:
    """Beside a few copies, each other row weighs a little over 1, and would be evaluated twice."""
    return min(rows.census.rows, int(1e-6 + 1 / np.median(rows.shares.max(axis=0))))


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
