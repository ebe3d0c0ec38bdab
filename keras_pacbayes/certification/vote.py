"""The bound for a vote of fresh draws."""

import numpy as np

from keras_pacbayes.bounds import methods, predictors
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.certification import monte_carlo
from keras_pacbayes.certification.gibbs import Job, gibbs_finding
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.data.arrays import Batch


def vote_finding(job: Job, method: str, delta: float, votes: int) -> Finding:
    """The better of twice the Gibbs bound and the tandem bound, each at half of delta."""
    sample, model = job.sample, job.model

    def both_err(rows: Batch, run: monte_carlo.Run) -> np.ndarray:
        # For pixels or tokens, the smaller error rate is at least the share at which both err.
        return np.minimum(sample.losses(rows, run()), sample.losses(rows, run()))

    gibbs, spent = gibbs_finding(job, method, delta / 2), methods.split_delta("kl", delta / 2)
    draws = job.draws()
    readings = job.measure(draws, job.plan(draws), "Certifying pairs of draws", both_err)[0]
    risk_bound, measured = monte_carlo.highest(readings, spent["monte_carlo"])
    terms = Terms(risk_bound, model.kl(), sample.n, spent["pac_bayes"], model.log_priors())
    tandem = predictors.tandem(terms)
    return gibbs.extended(
        predictors.vote(gibbs.bound, tandem, votes),
        {
            "votes": votes,
            "tandem_risk": measured.mean,
            **measured.record(risk_bound, "tandem_"),
            "tandem_bound": tandem,
        },
        {f"tandem_{name}": part for name, part in spent.items()},
    )
