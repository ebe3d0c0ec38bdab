"""The bound for one fixed draw of the weights."""

from keras_pacbayes.bounds import predictors
from keras_pacbayes.certification.fixed import fixed_risks
from keras_pacbayes.certification.gibbs import Job
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.models.exact_draws import exact_draw
from keras_pacbayes.models.plain import fixed_at

METHOD = "single-draw"


def draw_finding(job: Job, delta: float) -> Finding:
    model, seed = job.model, job.noise.bytes(16).hex()
    values, log_ratio = exact_draw(model, int(seed, 16))
    fixed = fixed_at(model, values)
    risks = fixed_risks(fixed, job.sample, job.usage, job.noise, job.batch_size)
    risk, log_priors = float(risks.max()), model.log_priors()
    return Finding(
        predictors.single_draw(risk, log_ratio, job.sample.n, delta, log_priors),
        risk,
        None,
        METHOD,
        {"log_ratio": log_ratio, "log_priors": log_priors},
        {"pac_bayes": delta},
        {"network": fixed.digest, "draw_seed": seed},
    )
