"""`holdout_bound`, the plain rival to a PAC-Bayes certificate."""

from typing import Any

import keras

from keras_pacbayes import _arguments
from keras_pacbayes.bounds import sampling
from keras_pacbayes.certification import assumptions, auditing, checklist, freshness
from keras_pacbayes.certification.behaviour import behaviour_problems
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.exporting import fixed_predictor
from keras_pacbayes.certification.fixed import fixed_risk
from keras_pacbayes.certification.issuing import Context, Finding, Request, issue, noise_for
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.certification.work import Work
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.attack import PGD
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.usage import trace_usage


def holdout_bound(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.05,
    loss: Any = "zero_one",
    predictor: str = "prior",
    groups: Any = None,
    attempts: int = 1,
    duplicates: str = "copies",
    from_logits: bool | None = None,
    trained_on: Any = None,
    attack: PGD | None = None,
) -> Certificate:
    """Bounds a fixed network's loss from rows that it has never seen.

    The bound is Clopper-Pearson's where each row's loss is 0 or 1, and Chernoff's otherwise.

    Args:
        model: a stochastic model, or any plain Keras model.
        predictor: for a stochastic model, "prior" is the network that it was made from, for which
            the rows given to `certify` are held out. "mean" is the trained posterior's mean, which
            needs rows that were neither trained nor certified on.
        trained_on: training rows that `model` has no record of, in any form that `prior_data`
            takes. They are checked against `x`.

    The other arguments are those of `certify`.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> holdout_bound(net, x, x[:, 0] > 0).method
    'clopper-pearson'
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
    require_bounded(loss)
    _arguments.choice("predictor", predictor, ("prior", "mean"))
    request = Request(
        predictor if isinstance(model, StochasticModel) else "network",
        _arguments.fraction("delta", delta, 0.05),
        _arguments.integer("attempts", attempts),
        seed=None,
    )
    sample = read_sample(model, x, y, groups, duplicates, loss, from_logits, attack)
    fixed = fixed_predictor(model, request.predictor)
    usage = trace_usage(fixed.network, sample.first_rows.x)
    problems = behaviour_problems(fixed.network, fixed.weights, sample.first_rows.x, usage)
    problems += _history_problems(model, request.predictor, sample, trained_on)
    if problems:
        raise CertificationError(problems)

    digest = fixed.digest
    risk = fixed_risk(fixed, sample, usage, Work(noise_for(digest, sample, None)))
    finding = _finding(risk, sample, request.delta / request.attempts)
    prior, assumed = "", [assumptions.UNUSED_ROWS]
    if isinstance(model, StochasticModel):
        prior = assumptions.declared_prior(model)
        assumed = [*assumptions.about_prior_training(model), *assumed]
    checks = checklist.for_holdout(model, request.predictor, trained_on is not None)
    return issue(
        model, finding, request, sample, Context(prior, assumed, checks, {"network": digest})
    )


def _history_problems(
    model: keras.Model, predictor: str, sample: Sample, trained_on: Any
) -> list[str]:
    census, duplicates = sample.census, sample.duplicates
    if predictor != "prior":
        return freshness.stale_rows(model, census, duplicates, trained_on)
    problems = freshness.declared_overlap(census, duplicates, trained_on)
    return problems + auditing.weight_problems(model) + auditing.prior_overlap(model, sample)


def _finding(risk: float, sample: Sample, delta: float) -> Finding:
    loss, shapes = sample.loss
    if loss.is_zero_or_one(shapes) and sample.unit == "example":
        method = "clopper-pearson"
        bound = sampling.clopper_pearson(round(risk * sample.n), sample.n, delta)
    else:
        method, bound = "holdout-kl", sampling.chernoff_kl(risk, sample.n, delta)
    return Finding(bound, risk, None, method, {}, {"holdout": delta})
