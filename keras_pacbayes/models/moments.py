"""What PAC-Bayes-Chernoff measures on the rows: exactly for a draw, with its error for Gibbs."""

import abc
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.bounds import cramer
from keras_pacbayes.certificates.scope import DRAW
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.forward.attack import squared_gradient_norms
from keras_pacbayes.forward.evaluator import Evaluator
from keras_pacbayes.guarantees.measuring import Score
from keras_pacbayes.guarantees.predictor import Predictor
from keras_pacbayes.losses.cumulants import Cumulant, Weights
from keras_pacbayes.models.meters import PosteriorMeter
from keras_pacbayes.models.monte_carlo import highest
from keras_pacbayes.models.predictors import OneDraw


class LossMoments(abc.ABC):
    """Losses are divided by their unit."""

    covered: Predictor

    def __init__(self, meter: PosteriorMeter, shares: Mapping[str, float]) -> None:
        self._meter, self._shares = meter, shares

    @abc.abstractmethod
    def losses(self, second_moment: float | None) -> dict[str, float]:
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
        self, evaluator: Evaluator, groups: int, values: Callable[[], list[Tensor]] = list
    ) -> Score:
        loss = self._meter.loss
        if not loss.is_smooth():
            raise CertificationError(
                f"The loss {loss.name!r} has no gradient, and so no log-Sobolev inequality."
            )

        def traced(x: Tensor, y: Nest, given: list[Tensor], key: Tensor) -> Tensor:
            return squared_gradient_norms(
                lambda moved: loss.rows(y, *evaluator.forward(moved, given, key)).values, x, axes=2
            )

        compiled = backend.compiled(traced, evaluator.variables)

        def norms(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            x, y = to_tensors((batch.grouped(groups), batch.y))
            found = np.asarray(compiled(x, y, values(), backend.new_key(noise)), np.float64)
            return np.where(np.isnan(found), np.inf, found)[None] * loss.unit**2

        return norms


class DrawMoments(LossMoments):
    def __init__(self, meter: PosteriorMeter, shares: Mapping[str, float]) -> None:
        super().__init__(meter, shares)
        self.covered = self._draw = cast(OneDraw, meter.covered(DRAW))

    def losses(self, second_moment: float | None) -> dict[str, float]:
        risk, square = self._meter.moments(self._draw).max(axis=1).tolist()
        return {"risk": risk, "square_risk": square}

    def weights(self) -> Weights:
        flat = np.concatenate([value.ravel() for value in self._draw.exact.values], dtype="f8")
        return Weights(flat, np.zeros_like(flat))

    def gradient(self, cumulant: Cumulant) -> float:
        norms = self._gradient_norms(self._draw.evaluator(), 1, backend.resident(self._draw.values))
        return float(self._meter.row_means("Measuring gradients", norms).max())


class GibbsMoments(LossMoments):
    def __init__(self, meter: PosteriorMeter, shares: Mapping[str, float]) -> None:
        super().__init__(meter, shares)
        self.covered = meter.predictor

    def losses(self, second_moment: float | None) -> dict[str, float]:
        meter, delta, level = self._meter, self._shares["monte_carlo"], 1.0
        draws = meter.monte_carlo()
        if second_moment:
            count = draws.passes * meter.rows.census.rows // draws.rows_per_draw
            level = cramer.clip_level(second_moment, count, delta)

        def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            values = meter.losses(draws, batch, noise)
            return np.stack([np.minimum(values / level, 1), values, values * values])

        clipped, raw, squares = draws.measure("Certifying", score)
        upper, worst = highest(clipped, delta)
        terms = {"square_risk": max(each.raw_mean for each in squares), **draws.terms()}
        if second_moment:
            terms |= {"risk": raw[clipped.index(worst)].raw_mean, "clipped_risk": worst.mean}
            terms |= {"clip": level, "second_moment": second_moment}
            return terms | worst.record(upper, "clipped_")
        if "square_monte_carlo" in self._shares:
            square_bound, square = highest(squares, self._shares["square_monte_carlo"])
            terms |= {"square_risk": square.mean, **square.record(square_bound, "square_")}
        return {"risk": worst.mean, **terms, **worst.record(upper)}

    def weights(self) -> Weights:
        pairs = [each.mean_and_variance(np) for each in self._meter.model.distributions]
        return Weights(*map(np.concatenate, zip(*pairs, strict=True)))

    def gradient(self, cumulant: Cumulant) -> float:
        largest = getattr(cumulant, "largest", math.inf)
        draws = replace(self._meter, threat=None).monte_carlo(whole_weights=True, needs_inputs=True)
        norms = self._gradient_norms(draws.evaluator, draws.groups_per_batch)

        def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            values = norms(batch, noise)
            if values.max() > largest:
                raise CertificationError(
                    f"The squared gradient norm was declared to be at most {largest:g}, but it "
                    f'reached {values.max():.3g}. Raise `largest`, or use `predictor="draw"`.'
                )
            return values / largest

        readings = draws.measure("Measuring gradients", score)[0]
        return largest * highest(readings, self._shares["gradient_monte_carlo"])[0]
