"""The quantities that `PacBayesLoss` can minimise. On a batch each is only an estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.bounds import classical, paper
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.bounds.localized import GridPoint, phi_estimate

PHI = "localized-phi"

_FINE_TEMPERATURES = np.geomspace(1e-5, 30, 4096).astype(np.float32)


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
        terms = self.terms
        risk, kl = ops.stop_gradient(terms.risk), ops.stop_gradient(terms.kl)
        risks, log_ratios, occupied = self.shards
        return self._replace(
            terms=Terms(risk, kl, terms.n, terms.delta, terms.log_priors),
            shards=paper.Shards(ops.stop_gradient(risks), ops.stop_gradient(log_ratios), occupied),
        )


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
    point = GridPoint(step.phi_lam, step.xi * step.phi_lam, log_partition)
    return phi_estimate(step.terms, point, ops)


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
