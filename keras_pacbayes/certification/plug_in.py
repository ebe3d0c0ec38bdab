"""The cumulant function as measured on rows, which gives an estimate and never a certificate."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _arguments
from keras_pacbayes.bounds import chernoff
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms
from keras_pacbayes.certification.estimates import Estimate
from keras_pacbayes.certification.sample import read_sample
from keras_pacbayes.models.inference import FixedWeights, one_draw, slices
from keras_pacbayes.models.stochastic_model import StochasticModel, network_of, require_stochastic


@dataclass(frozen=True, eq=False)
class CumulantEstimate:
    """log E exp(lambda (risk - loss)) on the rows, averaged over draws. Call it with a lambda.

    Rows miss the rare large losses that decide the true one, and training rows flatter it further.

    Attributes:
        losses: shaped (draws, rows), in the loss's own units.
    """

    losses: np.ndarray

    def __call__(self, lam: float) -> float:
        return chernoff.empirical_cumulant(self.losses, lam)

    def rate(self, gap: float) -> float:
        """The expected Cramer transform: about -log P(risk - empirical risk >= gap) / n."""
        reachable = np.mean(self.losses.mean(axis=1) - self.losses.min(axis=1))
        return chernoff.cramer(self, gap) if gap < reachable or gap <= 0 else np.inf

    def inverse_rate(self, complexity: float) -> float:
        """The gap whose rate is `complexity`."""
        return chernoff.inverse_cramer(self, _arguments.positive("complexity", complexity))[0]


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

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    >>> cumulant = estimate_cumulant(net, x, x[:, 0], loss=kpb.losses.Unbounded("squared_error"))
    >>> round(cumulant.rate(cumulant.inverse_rate(0.01)), 6)
    0.01
    """
    is_stochastic = isinstance(model, StochasticModel)
    count = _arguments.integer("draws", draws) if is_stochastic else 1
    noise = np.random.default_rng(_arguments.integer("seed", seed, minimum=0))
    sample = read_sample(model, x, y, None, "natural", loss, from_logits)
    run = FixedWeights(network_of(model), model.centres() if is_stochastic else [])
    losses = np.empty((count, sample.census.rows))
    for row in losses:
        values = one_draw(model, noise) if is_stochastic else []
        for chunk, positions in sample.chunks():
            parts = [sample.losses(part, run(values, part.x, noise)) for part in slices(chunk, 256)]
            row[positions] = np.concatenate(parts)
    return CumulantEstimate(losses * sample.loss.loss.unit(sample.loss.shapes))


def estimate(
    model: StochasticModel, x: Any, y: Any = None, *, delta: float = 0.05, **options: Any
) -> Estimate:
    """The PAC-Bayes-Chernoff bound with the measured cumulant in place of the true one.

    `options` are those of `estimate_cumulant`.
    """
    model = require_stochastic(model, "estimate")
    delta = _arguments.fraction("delta", delta, 0.05)
    cumulant = estimate_cumulant(model, x, y, **options)
    risk, n = float(cumulant.losses.mean()), cumulant.losses.shape[1]
    if n < MINIMUM_ROWS:
        raise ValueError(f"`x` must have at least {MINIMUM_ROWS} rows. It has {n}.")
    budget = chernoff.complexity(Terms(risk, model.kl(), n, delta, model.log_priors()))
    gap, lam = chernoff.inverse_cramer(cumulant, budget)
    terms = {"empirical_risk": risk, "kl": model.kl(), "n": n, "lambda": lam}
    return Estimate(risk + gap, "chernoff", terms)
