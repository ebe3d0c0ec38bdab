"""The bound for the Gibbs predictor, which draws new weights for each prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from keras_pacbayes.bounds import localized, methods
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.certification import monte_carlo
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.models.inference import FreshDraws
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.usage import Usage


@dataclass(frozen=True)
class Job:
    """An audited model and its rows, with the user's settings for the Monte Carlo step."""

    model: StochasticModel
    sample: Sample
    usage: Usage
    noise: np.random.Generator
    passes: int | None
    batch_size: int | None
    verbose: bool

    def draws(self, from_prior: bool = False) -> FreshDraws:
        return FreshDraws(self.model, self.usage, from_prior, self.sample.threat)

    def measure(
        self,
        draws: FreshDraws,
        title: str,
        groups: int | None = None,
        score: monte_carlo.Score | None = None,
    ) -> tuple[list[monte_carlo.Measured], monte_carlo.Plan]:
        """The default score is the loss."""
        sample = self.sample
        score = score or (lambda rows, run: sample.losses(rows, run()))
        plan = monte_carlo.make_plan(
            sample, self.usage, draws, self.passes, self.batch_size, groups
        )
        return monte_carlo.measure(
            sample, draws, plan, self.noise, title, self.verbose, score
        ), plan


def gibbs_finding(job: Job, method: str, delta: float) -> Finding:
    model, spent = job.model, methods.split_delta(method, delta)
    risks, plan = job.measure(job.draws(), "Certifying")
    recorded: dict[str, float] = {
        "rows_per_draw": 1 if plan.per_example else plan.group_size,
        "passes": plan.passes,
        "log_priors": model.log_priors(),
    }
    partitions: Sequence[Mapping[float, float]] = [{}] * len(risks)
    if method in methods.LOCALIZED:
        partitions, recorded["prior_draws"] = _log_partitions(job, spent["partition"])
    kl, findings = model.kl(), []
    for risk, log_partitions in zip(risks, partitions, strict=True):
        risk_bound = risk.upper_bound(spent["monte_carlo"])
        terms = Terms(risk_bound, kl, job.sample.n, spent["pac_bayes"], model.log_priors())
        bound, point = methods.gibbs_bound(method, terms, log_partitions)
        numbers = {**risk.record(risk_bound), **recorded, **point}
        findings.append(Finding(bound, risk.mean, kl, method, numbers, spent))
    return max(findings, key=lambda finding: finding.bound)


def _log_partitions(job: Job, delta: float) -> tuple[list[dict[float, float]], int]:
    """Upper bounds on log Z for each reading of the sample, and the number of prior draws."""
    wanted = localized.affordable_prior_draws(job.model.stochastic_size())
    risks, _ = job.measure(job.draws(from_prior=True), "Localizing", wanted)
    bounds = [localized.log_partition_bounds(risk.scale * risk.values, delta) for risk in risks]
    return bounds, len(risks[0].values)
