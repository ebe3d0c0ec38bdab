"""`holdout_bound`, the plain rival to a PAC-Bayes certificate."""

import functools
from typing import Any

import keras

from keras_pacbayes import _arguments
from keras_pacbayes.bounds import sampling
from keras_pacbayes.certification import assumptions
from keras_pacbayes.certification.auditing import audited
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.exporting import fixed_predictor
from keras_pacbayes.certification.fixed import fixed_risk
from keras_pacbayes.certification.freshness import Role
from keras_pacbayes.certification.issuing import Context, Finding, Request, issue, noise_for
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.certification.work import Work
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.attack import PGD
from keras_pacbayes.models.stochastic_model import StochasticModel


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
            takes. They are checked against `x`. With `groups`, every row that the model trained
            on needs its group, which `fit` does not record: pass `(x, y, groups)`.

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
    read = functools.partial(
        read_sample, model, x, y, groups, duplicates, loss, from_logits, attack
    )
    role = Role.HELD_FROM_PRIOR if request.predictor == "prior" else Role.HELD_OUT
    sample, audit = audited(model, read, role, trained_on)

    fixed = fixed_predictor(model, request.predictor)
    digests = fixed.digests
    risk = fixed_risk(fixed, sample, audit.usage, Work(noise_for(digests["network"], sample, None)))
    finding = _finding(risk, sample, request.delta / request.attempts, audit.candidates)
    prior, assumed = "", assumptions.about_candidates(audit.candidates)
    if isinstance(model, StochasticModel):
        prior = assumptions.declared_prior(model)
        assumed = [*assumptions.about_prior_training(model), *assumed]
    return issue(model, finding, request, sample, Context(audit, prior, assumed, digests))


def _finding(risk: float, sample: Sample, delta: float, candidates: int) -> Finding:
    """The rows may have picked the network from `candidates`, so each of those gets its share."""
    (loss, shapes), share = sample.loss, delta / candidates
    if loss.is_zero_or_one(shapes) and sample.unit == "example":
        method = "clopper-pearson"
        bound = sampling.clopper_pearson(round(risk * sample.n), sample.n, share)
    else:
        method, bound = "holdout-kl", sampling.chernoff_kl(risk, sample.n, share)
    if candidates == 1:
        return Finding(bound, risk, None, method, {}, {"holdout": delta})
    spent = {"holdout": share, "other_candidates": delta - share}
    return Finding(bound, risk, None, method, {"candidates": candidates}, spent)
