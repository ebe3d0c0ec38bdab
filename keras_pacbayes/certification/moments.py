"""What PAC-Bayes-Chernoff measures on the rows: exactly for a draw, with its error for Gibbs."""

import abc
import math
from collections.abc import Callable, Mapping

import numpy as np
from keras import ops

from keras_pacbayes import _backend
from keras_pacbayes._devices import Resident
from keras_pacbayes._typing import Nest, Tensor
from keras_pacbayes.bounds import chernoff
from keras_pacbayes.certification import monte_carlo
from keras_pacbayes.certification.draw import take_draw
from keras_pacbayes.certification.fixed import fixed_means, row_means
from keras_pacbayes.certification.gibbs import Job
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.cumulants import Cumulant, Weights
from keras_pacbayes.models.inference import FixedWeights, FreshDraws
from keras_pacbayes.models.input_gradients import squared_gradient_norms


class Moments(abc.ABC):
    """`kl` is None for a draw. Losses are in the units of `Sample.losses`."""

    kl: float | None
    digests: Mapping[str, str]

    def __init__(self, job: Job) -> None:
        self._job = job

    @abc.abstractmethod
    def losses(self, second_moment: float | None, bound_square: bool) -> dict[str, float]:
        """The entries "risk" and "square_risk", and the terms that bound them from above.

        Args:
            second_moment: the declared one, if the loss is unbounded.
        """

    @abc.abstractmethod
    def weights(self) -> Weights: ...

    @abc.abstractmethod
    def gradient(self, cumulant: Cumulant) -> float:
        """An upper bound on the mean squared gradient norm, in the loss's own units."""

    def _gradient_norms(
        self, forward: Callable[..., tuple[Nest, Nest]], axes: int
    ) -> Callable[..., np.ndarray]:
        job = self._job
        loss, shapes = job.sample.loss
        if not loss.is_smooth():
            raise CertificationError(
                f"The loss {loss.name!r} has no gradient, and so no log-Sobolev inequality."
            )

        def traced(x: Tensor, y: Nest, *more: Tensor) -> Tensor:
            return squared_gradient_norms(
                lambda moved: loss.rows(y, *forward(moved, *more)).values, x, axes
            )

        compiled = _backend.compiled(traced, job.model.variables)

        def norms(x: Nest, y: Nest, noise: np.random.Generator, *more: Tensor) -> np.ndarray:
            key = ops.convert_to_tensor(_backend.new_key(noise))
            found = np.asarray(compiled(*_backend.to_tensors((x, y)), *more, key), np.float64)
            return np.where(np.isnan(found), np.inf, found) * loss.unit(shapes) ** 2

        return norms


class DrawMoments(Moments):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._draw, self._fixed, self.digests = take_draw(job)
        self.kl = None

    def losses(self, second_moment: float | None, bound_square: bool) -> dict[str, float]:
        job = self._job
        means = fixed_means(
            self._fixed, job.sample, job.usage, job.work, job.batch_size, lambda v: [v, v * v]
        )
        risk, square = means.max(axis=1).tolist()
        if bound_square:
            risk, square = min(risk, 1.0), min(square, 1.0)
        return {"risk": risk, "square_risk": square, "log_ratio": self._draw.log_ratio}

    def weights(self) -> Weights:
        flat = np.concatenate([value.ravel() for value in self._draw.values]).astype(np.float64)
        return Weights(flat, np.zeros_like(flat))

    def gradient(self, cumulant: Cumulant) -> float:
        job, (network, weights) = self._job, self._fixed
        norms = self._gradient_norms(FixedWeights(network, [v for v, _ in weights]).forward, 1)
        values = Resident([value for _, value in weights])
        size = job.usage.independent_batch_size(job.batch_size)

        def score(rows: Batch, noise: np.random.Generator) -> np.ndarray:
            return norms(rows.x, rows.y, noise, values.here())[None]

        return float(row_means(job.sample, score, size, job.work, "Measuring gradients").max())


class GibbsMoments(Moments):
    def __init__(self, job: Job, spent: dict[str, float]) -> None:
        super().__init__(job)
        self.kl, self.digests, self._spent = job.model.kl(), {}, spent

    def losses(self, second_moment: float | None, bound_square: bool) -> dict[str, float]:
        job, delta, draws = self._job, self._spent["monte_carlo"], self._job.draws()
        plan, level = job.plan(draws), 1.0
        if second_moment:
            count = plan.passes * job.sample.census.rows // plan.rows_per_draw
            level = chernoff.clip_level(second_moment, count, delta)

        def score(rows: Batch, run: monte_carlo.Run) -> np.ndarray:
            values = job.sample.losses(rows, run())
            return np.stack([np.minimum(values / level, 1), values, values * values])

        clipped, raw, squares = job.measure(draws, plan, "Certifying", score)
        upper, worst = monte_carlo.highest(clipped, delta)
        numbers = {
            "risk": raw[clipped.index(worst)].raw_mean if second_moment else worst.mean,
            "square_risk": max(each.raw_mean for each in squares),
            "rows_per_draw": plan.rows_per_draw,
            "passes": plan.passes,
        }
        if second_moment:
            numbers |= {"clipped_risk": worst.mean, **worst.record(upper, "clipped_")}
            total = level * upper + chernoff.clipped_tail(second_moment, level)
            return {**numbers, "clip": level, "second_moment": second_moment, "risk_bound": total}
        if bound_square:
            square_bound, square = monte_carlo.highest(squares, self._spent["square_monte_carlo"])
            numbers |= {"square_risk": square.mean, **square.record(square_bound, "square_")}
        return numbers | worst.record(upper)

    def weights(self) -> Weights:
        pairs = [each.mean_and_variance(np) for each in self._job.model.distributions]
        return Weights(*map(np.concatenate, zip(*pairs, strict=True)))

    def gradient(self, cumulant: Cumulant) -> float:
        job, largest = self._job, getattr(cumulant, "largest", math.inf)
        # Noise on the activations has the right law for a loss, but not for its gradient.
        draws = FreshDraws(job.model, job.usage, whole_weights=True)
        plan, norms = job.plan(draws), self._gradient_norms(draws.forward, 2)

        def score(rows: Batch, run: monte_carlo.Run) -> np.ndarray:
            values = norms(rows.grouped(plan.groups_per_batch), rows.y, run.noise)
            if values.max() > largest:
                raise CertificationError(
                    f"The squared gradient norm was declared to be at most {largest:g}, but it "
                    f'reached {values.max():.3g}. Raise `largest`, or use `predictor="draw"`.'
                )
            return values / largest

        readings = job.measure(draws, plan, "Measuring gradients", score)[0]
        return largest * monte_carlo.highest(readings, self._spent["gradient_monte_carlo"])[0]
