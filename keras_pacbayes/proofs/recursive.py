"""Certifying a posterior through an earlier certificate for the predictor that it started from."""

import json
import math
from collections.abc import Mapping

import numpy as np

from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.auditing.scope import carried_over
from keras_pacbayes.bounds import methods, recursive
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.loss_record import loss_config
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.measuring.monte_carlo import highest
from keras_pacbayes.models.hub.preprocessor_digest import is_same_preprocessor
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.signature import same_signature
from keras_pacbayes.predictors.fixed import Prior
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.base import Bound, InconsistentError, Measurement, Proof, Shares
from keras_pacbayes.proofs.claim import Claim, claim_digest, loss_scale
from keras_pacbayes.proofs.options import Options

# In the order of `SplitBounds`.
_PREFIXES = ("", "worse_", "not_better_")

_PREVIOUS_HOLDS = (
    "The assumptions of the earlier certificate hold too, and its rows come from the same "
    "distribution as these."
)


class RecursiveProof(Proof):
    """Its delta includes that of the earlier certificate."""

    predictor = Gibbs
    takes_previous = True
    term_labels: Mapping[str, str] = {
        "previous_bound": "The earlier certificate",
        "excess_bound": "That, with the excess loss",
        "direct_bound": "From these rows alone",
    }
    share_labels: Mapping[str, str] = {
        "previous": "The earlier certificate",
        "worse_pac_bayes": "The inequality for added loss",
        "worse_monte_carlo": "The Monte Carlo step for it",
        "not_better_pac_bayes": "The inequality for saved loss",
        "not_better_monte_carlo": "The Monte Carlo step for that",
    }

    def __init__(self, method: str, title: str) -> None:
        self.method, self.name, self.title = method, f"recursive-{method}", title

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        if options.delta <= (spent := _previous(options).delta):
            raise CertificationError(
                f"`delta={options.delta:g}` is the total, and `previous` has spent {spent:g} "
                "already. Raise `delta`. To leave room for updates, give each stage a share of the "
                "total."
            )

    def check_rows(self, audit: Audit, loss: ModelLoss, options: Options) -> None:
        """`previous` must bound the very risk that the excess loss is measured against."""
        previous, problems = _previous(options), []
        if not _is_for_the_start(audit.model, previous):
            problems.append(
                "`previous` is not for the predictor that this model started from. Pass the Gibbs "
                "certificate of the model given to `next_stage`, as it was then, or a "
                "`holdout_bound` on this model's prior network."
            )
        losses = (previous.loss_config, loss_config(loss))
        if not losses[0] or len({json.dumps(each, sort_keys=True) for each in losses}) > 1:
            problems.append(
                "`previous` must be for the same built-in loss with the same settings. Certify "
                "both with one `loss=`."
            )
        if previous.attack or options.attack:
            problems.append("`previous` cannot be combined with an attack. Leave one of them out.")
        if (previous.unit == "group") != (audit.rows.unit == "group"):
            problems.append(
                "Both certificates must have groups, or neither. Pass `groups=` to both."
            )
        if "class" in previous.terms or previous.leaves_out:
            problems.append(
                f"`previous` speaks of {previous.population!r}, and not of all new data. Issue it "
                "again with `certify` or `holdout_bound`."
            )
        if problems:
            raise CertificationError(problems)

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        # Each prior that was tried has an earlier certificate, and any may be the lucky one.
        previous, facts = _previous(options), meter.stochastic.record.facts
        unpaid = math.ceil(facts.candidates / max(previous.terms.get("candidates", 1), 1))
        tried = facts.parents_tried if previous.predictor == Gibbs.name else unpaid
        if (carried := tried * previous.delta) >= delta:
            raise CertificationError(
                f"`delta` is the total and gives each attempt {delta:g}, but `previous` has spent "
                f"{previous.delta:g} for each of the {tried:,} priors tried. Raise `delta`, or "
                "issue the earlier certificate with a smaller one."
            )
        each = methods.split_delta((delta - carried) / len(_PREFIXES))
        own = {prefix + name: part for prefix in _PREFIXES for name, part in each.items()}
        return {"previous": carried, **own}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        model, previous = meter.stochastic, _previous(options)
        draws, kl = meter.monte_carlo(), model.kl()
        earlier = meter.monte_carlo(prior_noise=1.0 if previous.predictor == Gibbs.name else 0.0)

        def split_losses(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            new, old = meter.losses(draws, batch, noise), meter.losses(earlier, batch, noise)
            return np.stack([new, np.maximum(new - old, 0), 1 - np.maximum(old - new, 0)])

        terms = {**draws.terms(), "log_priors": model.log_priors()}
        terms["previous_bound"] = previous.bound / loss_scale(previous)
        measured = draws.measure("Certifying", split_losses)
        for prefix, readings in zip(_PREFIXES, measured, strict=True):
            upper, worst = highest(readings, shares[f"{prefix}monte_carlo"])
            terms |= {f"{prefix}risk": worst.mean, **worst.record(upper, prefix)}
        return Measurement(
            risk=terms.pop("risk"),
            kl=kl,
            n=meter.rows.n,
            terms=terms,
            shares=shares,
            digests={"previous": claim_digest(previous)},
            assumptions=[_PREVIOUS_HOLDS],
            provisos=carried_over(previous.provisos, "the prior network", "the earlier rows"),
        )

    def bound(self, found: Measurement) -> Bound:
        formula, before = methods.FORMULAS[self.method].bound, found.terms["previous_bound"]
        split = recursive.SplitBounds(*(formula(found.pac_bayes_terms(p)) for p in _PREFIXES))
        steps = {
            "direct_bound": split.loss,
            "excess_bound": recursive.through_previous(split, before),
        }
        return Bound(recursive.recursive(split, before), steps)

    def check_record(self, found: Measurement) -> None:
        if "previous" not in found.shares:
            raise InconsistentError("the earlier certificate's delta is not counted")
        for prefix in _PREFIXES:
            found.check_monte_carlo(prefix)

    def unverified(self, terms: Mapping[str, float]) -> list[str]:
        return ["The earlier certificate, whose bound and delta are recorded."]


def _previous(options: Options) -> Claim:
    assert options.previous is not None
    return options.previous


def _is_for_the_start(model: StochasticModel, previous: Claim) -> bool:
    if not is_same_preprocessor(previous.digests, model.network):
        return False
    facts = model.record.facts
    if previous.predictor == Gibbs.name:
        is_parent = facts.parent is not None and previous.digests.get("model") == facts.parent
        return is_parent and same_signature(
            model.network, facts.parent_signature, previous.signature
        )
    centre = Prior.of(model)
    has_weights = previous.digests.get("network") == centre.digest
    return has_weights and centre.has_signature(previous.signature)
