"""The cumulant function as measured on rows, which gives an estimate and never a certificate."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes.bounds import cramer
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms
from keras_pacbayes.data.sources import Given
from keras_pacbayes.guarantees.reading import Reading, read_labelled
from keras_pacbayes.models.predictors import Fixed, keras_predictor
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import as_stochastic, require_stochastic
from keras_pacbayes.training.estimates import Estimate


@dataclass(frozen=True, eq=False)
class CumulantEstimate:
    """log E exp(lambda (risk - loss)) on the rows, averaged over draws. Call it with a lambda.

    Rows miss the rare large losses that decide the true one, and training rows flatter it further.

    Attributes:
        losses: shaped (draws, rows), in the loss's own units.
    """

    losses: np.ndarray

    def __call__(self, lam: float) -> float:
        return cramer.empirical_cumulant(self.losses, lam)

    def rate(self, gap: float) -> float:
        """The expected Cramer transform: about -log P(risk - empirical risk >= gap) / n."""
        reachable = np.mean(self.losses.mean(axis=1) - self.losses.min(axis=1))
        return cramer.cramer(self, gap) if gap < reachable or gap <= 0 else np.inf

    def inverse_rate(self, complexity: float) -> float:
        """The gap whose rate is `complexity`."""
        return cramer.inverse_cramer(self, checks.positive("complexity", complexity))[0]


def estimate_cumulant(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    loss: Any,
    draws: int = 16,
    from_logits: bool | None = None,
    seed: int = 0,
) -> CumulantEstimate:
    """Measures the loss's cumulant function, for a plain model or over a posterior's `draws`.

    Args:
        model: a stochastic model, or a plain one.
        x: as for `certify`.
        y: as for `certify`.
        loss: as for `certify`.
        draws: how many networks to draw.
        from_logits: as for `certify`.
        seed: seeds the draws.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    >>> cumulant = estimate_cumulant(net, x, x[:, 0], loss=kpb.losses.Unbounded("squared_error"))
    >>> round(cumulant.rate(cumulant.inverse_rate(0.01)), 6)
    0.01
    """
    model = as_stochastic(model)
    predictor, draws = keras_predictor(model), checks.integer("draws", draws)
    noise = np.random.default_rng(checks.integer("seed", seed, minimum=0))
    rows, scoring = read_labelled(predictor, Given(x, y), Reading(loss, "natural", from_logits))
    evaluator = predictor.evaluator()
    losses = np.empty((1 if isinstance(predictor, Fixed) else draws, rows.census.rows))
    for of_draw in losses:
        values = predictor.draw(noise)
        for batch, positions in rows.blocks(256):
            of_draw[positions] = scoring.measure(batch.y, *evaluator(batch, noise, values))
    return CumulantEstimate(losses * scoring.unit)


def estimate(
    model: StochasticModel, x: Any, y: Any = None, *, delta: float = 0.05, **options: Any
) -> Estimate:
    """The PAC-Bayes-Chernoff bound with the measured cumulant in place of the true one.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`.
        y: as for `certify`.
        delta: the failure probability inside the formula.
        **options: those of `estimate_cumulant`.
    """
    model = require_stochastic(model, "estimate")
    delta = checks.fraction("delta", delta, 0.05)
    cumulant = estimate_cumulant(model, x, y, **options)
    risk, n = float(cumulant.losses.mean()), cumulant.losses.shape[1]
    if n < MINIMUM_ROWS:
        raise ValueError(f"`x` must have at least {MINIMUM_ROWS} rows. It has {n}.")
    budget = cramer.complexity(Terms(risk, model.kl(), n, delta, model.log_priors()))
    gap, lam = cramer.inverse_cramer(cumulant, budget)
    terms = {"empirical_risk": risk, "kl": model.kl(), "n": n, "lambda": lam}
    return Estimate(risk + gap, "chernoff", terms)
