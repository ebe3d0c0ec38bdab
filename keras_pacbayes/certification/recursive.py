"""Certifying a posterior through an earlier certificate for the predictor that it started from."""

import json
import math

import numpy as np

from keras_pacbayes.bounds import methods, recursive
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.certification import assumptions, monte_carlo
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.exporting import fixed_predictor
from keras_pacbayes.certification.gibbs import Job
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.certification.loss_record import loss_config
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.certification.scope import NEW_DATA, Scope
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.record import digest
from keras_pacbayes.models.signature import has_signature, same_signature
from keras_pacbayes.models.stochastic_model import StochasticModel

METHODS = {"kl": "recursive-kl", "mixture": "recursive-mixture"}

# In the order of `SplitBounds`.
PREFIXES = ("", "worse_", "not_better_")


def recursive_finding(job: Job, method: str, delta: float, previous: Certificate) -> Finding:
    """`delta` includes that of `previous`."""
    model, sample = job.model, job.sample
    # Each prior that was tried has an earlier certificate of its own, and any may be the lucky one.
    facts = model.record.facts
    unpaid = math.ceil(facts.candidates / max(previous.terms.get("candidates", 1), 1))
    tried = facts.parents_tried if previous.predictor == "gibbs" else unpaid
    if (carried := tried * previous.delta) >= delta:
        raise CertificationError(
            f"`delta` is the total and gives each attempt {delta:g}, but `previous` has spent "
            f"{previous.delta:g} for each of the {tried:,} priors tried. Raise `delta`, or issue "
            "the earlier certificate with a smaller one."
        )
    draws, earlier = job.draws(), job.draws(prior_noise=float(previous.predictor == "gibbs"))

    def split_losses(rows: Batch, run: monte_carlo.Run) -> np.ndarray:
        new, old = sample.losses(rows, run()), sample.losses(rows, run(earlier))
        return np.stack([new, np.maximum(new - old, 0), 1 - np.maximum(old - new, 0)])

    plan, kl = job.plan(draws), model.kl()
    measured = job.measure(draws, plan, "Certifying", split_losses)
    each = methods.split_delta(method, (delta - carried) / len(PREFIXES))
    numbers = {"rows_per_draw": plan.rows_per_draw, "passes": plan.passes}
    terms: dict[str, float] = {**numbers, "log_priors": model.log_priors()}
    spent, bounds, means = {"previous": carried}, [], []
    for prefix, readings in zip(PREFIXES, measured, strict=True):
        risk_bound, worst = monte_carlo.highest(readings, each["monte_carlo"])
        known = Terms(risk_bound, kl, sample.n, each["pac_bayes"], model.log_priors())
        bounds.append(methods.CLASSICAL[method](known))
        means.append(worst.mean)
        terms |= worst.record(risk_bound, prefix) | (
            {f"{prefix}risk": worst.mean} if prefix else {}
        )
        spent |= {prefix + name: part for name, part in each.items()}
    split = recursive.SplitBounds(*bounds)
    before = previous.bound / previous.terms.get("loss_scale", 1.0)
    terms |= {
        "previous_bound": before,
        "direct_bound": split.loss,
        "excess_bound": recursive.through_previous(split, before),
    }
    return Finding(
        recursive.recursive(split, before),
        means[0],
        kl,
        METHODS[method],
        terms,
        spent,
        {"previous": digest([json.dumps(vars(previous), sort_keys=True)])},
        [assumptions.PREVIOUS_HOLDS],
        previous.provisos,
    )


def mismatches(
    model: StochasticModel, sample: Sample, scope: Scope, previous: Certificate
) -> list[str]:
    """Why `previous` does not bound the very risk that the excess loss is measured against."""
    problems = []
    if not _is_for_the_start(model, previous):
        problems.append(
            "`previous` is not for the predictor that this model started from. Pass the Gibbs "
            "certificate of the model given to `next_stage`, as it was then, or a `holdout_bound` "
            "on this model's prior network."
        )
    losses = (previous.loss_config, loss_config(sample.loss.loss))
    if not losses[0] or len({json.dumps(each, sort_keys=True) for each in losses}) > 1:
        problems.append(
            "`previous` must be for the same built-in loss with the same settings. Certify both "
            "with one `loss=`."
        )
    if previous.attack or sample.threat:
        problems.append("`previous` cannot be combined with an attack. Leave one of them out.")
    if (previous.unit == "group") != (sample.unit == "group"):
        problems.append("Both certificates must have groups, or neither. Pass `groups=` to both.")
    population = scope.population
    # Two priors saw different rows, so those words would name two populations.
    is_shared = population == NEW_DATA or previous.predictor == "prior"
    if previous.population != population or not is_shared:
        problems.append(
            f"`previous` speaks of {previous.population!r}, and these rows of {population!r} for "
            "this model. Give each input once, or where repeats are independent examples, pass "
            '`duplicates="natural"` to `split` and to both certificates.'
        )
    return problems


def _is_for_the_start(model: StochasticModel, previous: Certificate) -> bool:
    facts = model.record.facts
    if previous.predictor == "gibbs":
        is_parent = facts.parent is not None and previous.digests.get("model") == facts.parent
        return is_parent and same_signature(
            model.network, facts.parent_signature, previous.signature
        )
    centre = fixed_predictor(model, "prior")
    has_weights = previous.digests.get("network") == centre.digest
    return has_weights and has_signature(centre, previous.signature)
