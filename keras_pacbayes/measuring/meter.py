"""`Meter`, through which a proof sees the model and the rows."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import keras
import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.forward.attack import Threat
from keras_pacbayes.forward.evaluator import Evaluator, Outputs
from keras_pacbayes.forward.frozen_part import FrozenPart, find_frozen_part
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.monte_carlo import MonteCarlo, Sampled, Score
from keras_pacbayes.measuring.scheduling import BATCHES_PER_PART, PendingPart, Scheduler
from keras_pacbayes.models.any_model import usage_of
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.network.tolerance import rounding_tolerance
from keras_pacbayes.network.usage import Usage
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.external import External
from keras_pacbayes.predictors.fixed import Fixed, OneDraw
from keras_pacbayes.predictors.gibbs import Gibbs

_ROUNDING_TRIALS = 2


@dataclass(frozen=True)
class Meter:
    """Measures a loss on rows, and hides batching, devices and checkpoints.

    With a `threat`, the loss is that on inputs attacked through the very weights in use.
    """

    model: keras.Model
    rows: Rows
    loss: ModelLoss
    usage: Usage
    scheduler: Scheduler
    threat: Threat | None = None
    passes: int | None = None
    batch_size: int | None = None

    @classmethod
    def simple(
        cls,
        model: keras.Model,
        rows: Rows,
        loss: ModelLoss,
        noise: np.random.Generator | None = None,
    ) -> "Meter":
        """For a figure that certifies nothing."""
        usage = usage_of(model, rows.probe.x)
        return cls(model, rows, loss, usage, Scheduler(noise or np.random.default_rng(0)))

    @property
    def stochastic(self) -> StochasticModel:
        return self.model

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
            passes=self.passes,
            batch_size=self.batch_size,
            groups=groups,
        )

    def draw_for_each_row(self) -> MonteCarlo:
        """One pass, in which no two rows share a draw, so that their losses are independent."""
        return replace(self, passes=1).monte_carlo(groups=self.rows.census.rows)

    def outputs_by_row(
        self, predictor: Predictor, passes: int = 1
    ) -> Iterator[tuple[int, np.ndarray, Outputs]]:
        """A pass's number, some rows' positions, and their outputs. A fixed one has one pass."""
        if not isinstance(predictor, Fixed):
            yield from self.draw_for_each_row().by_row(passes)
            return
        evaluator, values = predictor.evaluator(), backend.resident(predictor.values)
        for block, positions in self.rows.blocks(self.usage.independent_batch_size()):
            yield 0, positions, evaluator(block, self.scheduler.noise, values())

    def losses(self, draws: MonteCarlo, batch: Batch, noise: np.random.Generator) -> np.ndarray:
        """Each row's loss under a fresh draw."""
        return self.loss.measure(batch.y, *draws.outputs(batch, noise))

    def risks(self, draws: MonteCarlo, title: str) -> list[Sampled]:
        """The mean of `losses`, for each reading of the rows."""
        return draws.measure(title, functools.partial(self.losses, draws))[0]

    def risks_of_one_pass(self) -> list[float]:
        """For each reading of the rows. Every row meets one draw, so that errors stay whole."""
        draws = self.draw_for_each_row()
        measured = draws.measure("Measuring", functools.partial(self.losses, draws), once=True)
        return [each.mean for each in measured[0]]

    def one_draw(self) -> OneDraw:
        return OneDraw.of(self.model, {"draw_seed": self.scheduler.noise.bytes(16).hex()})

    def row_means(self, title: str, score: Score) -> np.ndarray:
        """For each of a batch's stacked scores and each reading, the mean over all rows."""
        rows, size = self.rows, self.usage.independent_batch_size(self.batch_size)

        def measure(block: Batch, positions: np.ndarray, noise: np.random.Generator) -> np.ndarray:
            scores = np.concatenate([score(batch, noise) for batch in block.slices(size)], axis=1)
            return scores @ rows.shares[:, positions].T

        parts = (
            PendingPart(block.size, functools.partial(measure, block, positions))
            for block, positions in rows.blocks(BATCHES_PER_PART * size)
        )
        return np.sum(self.scheduler.run(title, rows, size, parts, rows.census.rows), axis=0)

    def fixed_moments(self, fixed: Fixed) -> tuple[float, float]:
        """The mean loss and the mean of its square, each at its highest among the readings."""
        risk, square = self._moments_by_reading(fixed).max(axis=1).tolist()
        return risk, square

    def fixed_risks(self, fixed: Fixed) -> list[float]:
        """For each reading of the rows."""
        return self._moments_by_reading(fixed)[0].tolist()

    def fixed_risk(self, fixed: Fixed) -> float:
        return max(self.fixed_risks(fixed))

    def _moments_by_reading(self, fixed: Fixed) -> np.ndarray:
        evaluator, values = fixed.evaluator(self.threat), backend.resident(fixed.values)

        def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            losses = self.loss.measure(batch.y, *evaluator(batch, noise, values()))
            return np.stack([losses, losses * losses])

        means = self.row_means("Measuring", score)
        return np.minimum(means, 1.0) if self.loss.is_bounded else means

    def rounding_slack(self, fixed: Fixed) -> float:
        """How far other hardware may move `fixed_risk`.

        It is the mean change in a row's loss when each weight of a matrix moves by the tolerance.
        """
        if isinstance(fixed, External):
            return 0.0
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
            changes = [
                tolerance * self.scheduler.noise.choice([-1, 1], c.shape) * c for c in centres
            ]
            ends = moved(changes, 1), moved(changes, -1)

            def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
                up, down = (self.loss.measure(batch.y, *evaluator(batch, noise, e())) for e in ends)
                return np.abs(up - down)[None]

            return float(self.row_means("Measuring", score).max())

        return max(trial() for _ in range(_ROUNDING_TRIALS))

    @cached_property
    def _frozen_part(self) -> FrozenPart | None:
        if self.threat or not self.rows.census.one_shape:
            return None
        draw = Gibbs(self.model).probing_weights()
        return find_frozen_part(self.model.network, draw, self.rows.probe.x, self.usage)
