"""Measuring a Keras model, and new draws from a posterior."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import keras
import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.forward.attack import Threat
from keras_pacbayes.forward.evaluator import Evaluator
from keras_pacbayes.forward.frozen_part import FrozenPart, find_frozen_part
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.guarantees.measuring import Meter, PendingPart, Run
from keras_pacbayes.guarantees.predictor import Outputs, Predictor
from keras_pacbayes.models.monte_carlo import MonteCarlo, Sampled
from keras_pacbayes.models.scheduling import Scheduler
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import Assignments
from keras_pacbayes.network.tolerance import rounding_tolerance
from keras_pacbayes.network.usage import Usage

if TYPE_CHECKING:
    from keras_pacbayes.models.predictors import Fixed

_ROUNDING_TRIALS = 2


@dataclass(frozen=True)
class NetworkMeter(Meter):
    """With a `threat`, the loss is that on inputs attacked through the very weights in use."""

    model: keras.Model
    usage: Usage
    scheduler: Scheduler
    threat: Threat | None

    def batch_size(self, wanted: int | None = None) -> int:
        return self.usage.independent_batch_size(wanted)

    def runner(self, fixed: Predictor) -> Run:
        network = cast("Fixed", fixed)
        evaluator, values = network.evaluator(self.threat), backend.resident(network.values)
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
        centres = [np.asarray(values.pop(id(weight), weight)) for weight in matrices]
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
                return np.abs(up - down)[None]

            return float(self.row_means("Measuring", score).max())

        return max(trial() for _ in range(_ROUNDING_TRIALS))


@dataclass(frozen=True)
class PosteriorMeter(NetworkMeter):
    """It can also measure new draws. `probing_weights` are one of those."""

    model: StochasticModel
    probing_weights: Callable[[], Assignments]

    def monte_carlo(
        self,
        prior_noise: float | None = None,
        whole_weights: bool = False,
        groups: int | None = None,
        needs_inputs: bool = False,
    ) -> MonteCarlo:
        """With `needs_inputs`, a score is given real inputs, and not a frozen part's features."""
        return MonteCarlo(
            self.model,
            self.rows,
            self.usage,
            self.scheduler,
            threat=self.threat,
            prior_noise=prior_noise,
            whole_weights=whole_weights,
            frozen=None if needs_inputs else self._frozen_part,
            passes=self.effort.passes,
            batch_size=self.effort.batch_size,
            groups=groups,
        )

    def losses(self, draws: MonteCarlo, batch: Batch, noise: np.random.Generator) -> np.ndarray:
        """Each row's loss under a fresh draw."""
        return self.loss.measure(batch.y, *draws.outputs(batch, noise))

    def sampled_risks(self, draws: MonteCarlo, title: str, once: bool = False) -> list[Sampled]:
        """The mean of `losses`, for each reading of the rows."""
        return draws.measure(title, functools.partial(self.losses, draws), once)[0]

    def risks(self, covered: Predictor) -> list[float]:
        if not covered.kind.is_random:
            return super().risks(covered)
        sampled = self.sampled_risks(self._draw_for_each_row(), "Measuring", once=True)
        return [each.mean for each in sampled]

    def outputs_by_row(
        self, covered: Predictor, passes: int = 1
    ) -> Iterator[tuple[int, np.ndarray, Outputs]]:
        if not covered.kind.is_random:
            return super().outputs_by_row(covered)
        return self._draw_for_each_row().by_row(passes)

    def affordable_passes(self) -> int:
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
        draw = self.probing_weights()
        return find_frozen_part(self.model.network, draw, self.rows.probe.x, self.usage)
