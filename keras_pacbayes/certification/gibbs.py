"""The bound for the Gibbs predictor, which draws new weights for each prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from keras_pacbayes.bounds import localized, methods
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.certification import monte_carlo
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.certification.work import Work
from keras_pacbayes.models.frozen_part import FrozenPart, find_frozen_part
from keras_pacbayes.models.inference import FreshDraws, probing_draw
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.usage import Usage


@dataclass(frozen=True)
class Job:
    """An audited model and its rows, with the user's settings for the Monte Carlo step."""

    model: StochasticModel
    sample: Sample
    usage: Usage
    work: Work
    passes: int | None
    batch_size: int | None

    @cached_property
    def frozen_part(self) -> FrozenPart | None:
        model, sample = self.model, self.sample
        if sample.threat or not sample.census.one_shape:
            return None
        return find_frozen_part(model.network, probing_draw(model), sample.probe.x, self.usage)

    def draws(self, prior_noise: float | None = None, whole_weights: bool = False) -> FreshDraws:
        settings = (prior_noise, self.sample.threat, whole_weights, self.frozen_part)
        return FreshDraws(self.model, self.usage, *settings)

    def plan(self, draws: FreshDraws, groups: int | None = None) -> monte_carlo.Plan:
        return monte_carlo.make_plan(self.sample, draws, self.passes, self.batch_size, groups)

    def measure(
        self,
        draws: FreshDraws,
        plan: monte_carlo.Plan,
        title: str,
        score: monte_carlo.Score | None = None,
    ) -> list[list[monte_carlo.Measured]]:
        """The default score is the loss."""
        score = score or (lambda rows, run: self.sample.losses(rows, run()))
        return monte_carlo.measure(self.sample, draws, plan, self.work, title, score)


def gibbs_finding(job: Job, method: str, delta: float) -> Finding:
    model, spent, draws = job.model, methods.split_delta(method, delta), job.draws()
    plan = job.plan(draws)
    risks = job.measure(draws, plan, "Certifying")[0]
    recorded: dict[str, float] = {
        "rows_per_draw": plan.rows_per_draw,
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
    # The draws bound Z only if all of a group's rows share them.
    draws = job.draws(prior_noise=1.0, whole_weights=True)
    risks = job.measure(draws, job.plan(draws, wanted), "Localizing")[0]
    bounds = [localized.log_partition_bounds(risk.scale * risk.values, delta) for risk in risks]
    return bounds, len(risks[0].values)
