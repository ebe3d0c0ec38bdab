"""The quantities that `PacBayesLoss` can minimise. On a batch each is only an estimate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Tensor
from keras_pacbayes.bounds import classical, cramer
from keras_pacbayes.bounds import localized as paper
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.losses import cumulants
from keras_pacbayes.losses.regression import NEEDS_CHERNOFF, Unbounded
from keras_pacbayes.models.distribution import WeightDistribution

PHI = "localized-phi"

_FINE_TEMPERATURES = np.geomspace(1e-5, 30, 4096).astype(np.float32)

_LAMBDAS = np.geomspace(1e-12, 1e8, 2048).astype(np.float32)

# Keeps the root's gradient finite where the weights or the input gradients are all 0.
_TINY = 1e-20


class Step(NamedTuple):
    """One batch's view of the bound.

    Attributes:
        lam: lambda within the range of Eq. 3.
        phi_lam: the same place within the wider range of the Phi form.
        prior_risk: the prior's own mean loss.
        cap: the most localization, in nats, that `certify` could prove.
    """

    terms: Terms
    shards: paper.Shards
    lam: Tensor
    xi: Tensor
    phi_lam: Tensor
    grid: paper.Grid
    prior_risk: Tensor
    cap: float

    def with_fixed_posterior(self) -> "Step":
        """The same values, passing no gradient to the posterior."""
        risk, kl = map(ops.stop_gradient, (self.terms.risk, self.terms.kl))
        risks, log_ratios, occupied = self.shards
        shards = paper.Shards(ops.stop_gradient(risks), ops.stop_gradient(log_ratios), occupied)
        return self._replace(terms=replace(self.terms, risk=risk, kl=kl), shards=shards)


def safeguarded_log_partition(step: Step, lam: Tensor) -> Tensor:
    """The importance estimate of log Z, held to what is possible and provable.

    The true Z does not depend on the posterior. Unguarded, the estimate cancels the KL.
    """
    tilt = step.xi * lam
    estimate = paper.log_partition_estimate(step.with_fixed_posterior().shards, tilt, ops)
    lowest = ops.maximum(-tilt * step.prior_risk, -step.cap)
    return ops.minimum(ops.maximum(estimate, lowest), 0.0)


def localized(step: Step) -> Tensor:
    log_partition = safeguarded_log_partition(step, step.lam)
    return paper.equation3(step.terms, log_partition, step.lam, step.xi, step.grid, ops).value


def localized_phi(step: Step) -> Tensor:
    log_partition = safeguarded_log_partition(step, step.phi_lam)
    point = paper.GridPoint(step.phi_lam, step.xi * step.phi_lam, log_partition)
    return paper.phi_estimate(step.terms, point, ops)


def algorithm1(step: Step) -> Tensor:
    return paper.algorithm1(step.terms, step.shards, step.lam, step.xi, step.grid, ops).value


def kl(step: Step) -> Tensor:
    """The kl inverse as the least of Catoni's bounds, whose gradient is that of the minimiser."""
    terms = step.terms
    temperatures = ops.convert_to_tensor(_FINE_TEMPERATURES)
    bounds = classical.catoni_formula(terms.risk, terms.kl_budget, temperatures, ops)
    best = ops.take(temperatures, ops.argmin(bounds))
    return classical.catoni_formula(terms.risk, terms.kl_budget, best, ops)


def catoni(step: Step) -> Tensor:
    terms = step.terms
    complexity = terms.complexity(len(classical.TEMPERATURES))
    return classical.catoni_formula(terms.risk, complexity, step.lam / terms.n, ops)


OBJECTIVES: dict[str, Callable[[Step], Tensor]] = {
    PHI: localized_phi,
    "localized": localized,
    "algorithm1": algorithm1,
    "kl": kl,
    "quadratic": lambda step: classical.quadratic_formula(step.terms, ops),
    "mcallester": lambda step: classical.mcallester_formula(step.terms, ops),
    "catoni": catoni,
}

NAMES = (*OBJECTIVES, "chernoff", "elbo")


def evaluate(objective: str, step: Step) -> Tensor:
    """The objective's value. Where it has no use for lambda or xi, they follow Eq. 3."""
    value = OBJECTIVES[objective](step)
    if objective in (PHI, "localized", "algorithm1"):
        return value
    if objective == "catoni":
        step = step._replace(lam=ops.stop_gradient(step.lam))
    return with_followers(value, step)


def with_followers(value: Tensor, step: Step) -> Tensor:
    """`value`, with the gradient of Eq. 3 for lambda and xi."""
    equation3 = localized(step.with_fixed_posterior())
    return value + (equation3 - ops.stop_gradient(equation3))


def checked_settings(
    objective: str, loss: Any, cumulant: Any, lam: Any
) -> tuple[cumulants.Cumulant | None, float | None]:
    cumulant = cumulants.check_cumulant(cumulant)
    if isinstance(loss, Unbounded) and (objective != "chernoff" or cumulant is None):
        raise ValueError(NEEDS_CHERNOFF)
    if objective != "chernoff" and (cumulant or lam is not None):
        raise ValueError('`cumulant` and `chernoff_lambda` need `objective="chernoff"`.')
    if lam is None:
        return cumulant, None
    tail = getattr(cumulant, "tail", 0)
    limit = 1 / tail if tail else getattr(cumulant, "limit", None) or np.inf
    if checks.positive("chernoff_lambda", lam) >= limit:
        raise ValueError(f"`chernoff_lambda` must be below {limit:g} for this cumulant.")
    return cumulant, float(lam)


def chernoff(
    terms: Terms,
    unit: float,
    square: Tensor,
    gradient: Callable[[], Tensor],
    distributions: Sequence[WeightDistribution],
    cumulant: cumulants.Cumulant | None,
    lam: float | None,
) -> Tensor:
    """With `lam`, the bound at that lambda, whose minimiser is the optimal posterior.

    Of the loss divided by `unit`, `square` is the mean square, and `gradient` gives the mean
    squared norm of the gradient in the input.
    """

    def moments() -> cumulants.Weights:
        pairs = [each.mean_and_variance(ops) for each in distributions]
        return cumulants.Weights(*(ops.concatenate(list(p)) for p in zip(*pairs, strict=True)))

    budget = cramer.complexity(terms, cumulant.events if cumulant else 1)
    if isinstance(cumulant, cumulants.Custom):
        weights = moments()

        def gaps(lambdas: Tensor) -> Tensor:
            return cramer.parametric_gap(cumulant.expected_psi(weights, lambdas), lambdas, budget)

        allowed = _LAMBDAS[(cumulant.limit or np.inf) > _LAMBDAS] if lam is None else [lam]
        lambdas = ops.array(allowed, "float32")
        # Psi may overflow at the other lambdas, which must not reach the gradient.
        tried = ops.stop_gradient(gaps(lambdas))
        best = ops.argmin(ops.where(ops.isfinite(tried), tried, np.inf))
        return terms.risk + gaps(ops.take(lambdas, best)[None])[0] / unit
    if isinstance(cumulant, cumulants.Quadratic):
        observed = cumulants.Observed(moments, lambda: unit**2 * gradient(), budget, ops)
        variance, tail = cumulant.variance_proxy(observed) / unit**2, cumulant.tail / unit
    else:
        variance, tail = classical.quadratic_formula(replace(terms, risk=square), ops), 0.0
    if lam is None:
        return terms.risk + cramer.sub_gamma_gap(variance + _TINY, tail, budget, ops)
    psi = cramer.sub_gamma_psi(variance, tail, lam * unit)
    return terms.risk + cramer.parametric_gap(psi, lam * unit, budget)
