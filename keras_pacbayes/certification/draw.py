"""The bound for one fixed draw of the weights."""

from keras_pacbayes.bounds import predictors
from keras_pacbayes.certification.fixed import fixed_risk
from keras_pacbayes.certification.gibbs import Job
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.models.exact_draws import ExactDraw, exact_draw
from keras_pacbayes.models.plain import Fixed, fixed_at

METHODS = {"kl": "single-draw", "mixture": "single-draw-mixture"}


def take_draw(job: Job) -> tuple[ExactDraw, Fixed, dict[str, str]]:
    """The draw, its network, and the digests from which `export` makes it again."""
    seed = job.work.noise.bytes(16).hex()
    draw = exact_draw(job.model, int(seed, 16))
    fixed = fixed_at(job.model, draw.values)
    return draw, fixed, {**fixed.digests, "draw_seed": seed}


def draw_finding(job: Job, method: str, delta: float) -> Finding:
    (draw, fixed, digests), log_priors = take_draw(job), job.model.log_priors()
    risk = fixed_risk(fixed, job.sample, job.usage, job.work, job.batch_size)
    bound = predictors.single_draw(
        risk, draw.log_ratio, job.sample.n, delta, log_priors, method == "mixture"
    )
    terms = {"log_ratio": draw.log_ratio, "log_priors": log_priors}
    return Finding(bound, risk, None, METHODS[method], terms, {"pac_bayes": delta}, digests)
