"""The PAC-Bayes-Chernoff bound as a training objective."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.bounds import classical, cramer
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.losses.cumulants import (
    Cumulant,
    Custom,
    Observed,
    Quadratic,
    Weights,
    check_cumulant,
)
from keras_pacbayes.losses.unbounded import NEEDS_CHERNOFF, Unbounded
from keras_pacbayes.weights.distribution import WeightDistribution

_LAMBDAS = np.geomspace(1e-12, 1e8, 2048).astype(np.float32)

# Keeps the root's gradient finite where the weights or the input gradients are all 0.
_TINY = 1e-20


class Batchwise(NamedTuple):
    """Measurements on one batch, of the loss divided by `unit`.

    Attributes:
        square: the mean of its square.
        gradient: gives the mean squared norm of its gradient in the input.
    """

    terms: Terms
    unit: float
    square: Tensor
    gradient: Callable[[], Tensor]


def checked_settings(
    objective: str, loss: Any, cumulant: Any, lam: Any
) -> tuple[Cumulant | None, float | None]:
    cumulant = check_cumulant(cumulant)
    if isinstance(loss, Unbounded) and (objective != "chernoff" or cumulant is None):
        raise ValueError(NEEDS_CHERNOFF)
    if objective != "chernoff" and (cumulant or lam is not None):
        raise ValueError('`cumulant` and `chernoff_lambda` need `objective="chernoff"`.')
    if lam is None:
        return cumulant, None
    tail = getattr(cumulant, "tail", 0)
    limit = 1 / tail if tail else getattr(cumulant, "limit", None) or np.inf
    if validate.positive("chernoff_lambda", lam) >= limit:
        raise ValueError(f"`chernoff_lambda` must be below {limit:g} for this cumulant.")
    return cumulant, float(lam)


def objective(
    distributions: Sequence[WeightDistribution],
    batch: Batchwise,
    cumulant: Cumulant | None,
    lam: float | None,
) -> Tensor:
    """With `lam`, the bound at that lambda, whose minimiser is the optimal posterior."""
    terms, unit = batch.terms, batch.unit
    budget = cramer.complexity(terms, cumulant.events if cumulant else 1)
    observed = Observed(
        lambda: _weights(distributions), lambda: unit**2 * batch.gradient(), budget, ops
    )
    if isinstance(cumulant, Custom):
        weights = observed.weights()

        def gaps(lambdas: Tensor) -> Tensor:
            return cramer.parametric_gap(cumulant.expected_psi(weights, lambdas), lambdas, budget)

        allowed = _LAMBDAS[(cumulant.limit or np.inf) > _LAMBDAS] if lam is None else [lam]
        lambdas = ops.array(allowed, "float32")
        # Psi may overflow at the other lambdas, which must not reach the gradient.
        tried = ops.stop_gradient(gaps(lambdas))
        best = ops.argmin(ops.where(ops.isfinite(tried), tried, np.inf))
        return terms.risk + gaps(ops.take(lambdas, best)[None])[0] / unit
    if isinstance(cumulant, Quadratic):
        variance, tail = cumulant.variance_proxy(observed) / unit**2, cumulant.tail / unit
    else:
        variance, tail = classical.quadratic_formula(replace(terms, risk=batch.square), ops), 0.0
    if lam is None:
        return terms.risk + cramer.sub_gamma_gap(variance + _TINY, tail, budget, ops)
    psi = cramer.sub_gamma_psi(variance, tail, lam * unit)
    return terms.risk + cramer.parametric_gap(psi, lam * unit, budget)


def _weights(distributions: Sequence[WeightDistribution]) -> Weights:
    pairs = [each.mean_and_variance(ops) for each in distributions]
    return Weights(*(ops.concatenate(list(parts)) for parts in zip(*pairs, strict=True)))
