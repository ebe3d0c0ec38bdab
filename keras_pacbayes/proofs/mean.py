"""The bound for the posterior mean, through its disagreement with draws on unlabelled rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes.auditing.auditor import Audit, Auditor
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.bounds import predictors, sampling
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.losses.binding.decisions import NO_CLASS, DecisionRule, share_per_row
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.fixed import Mean
from keras_pacbayes.proofs.base import Bound, Measurement, Shares
from keras_pacbayes.proofs.gibbs import ThroughGibbs
from keras_pacbayes.proofs.options import Options

_DISAGREEMENT_SHARE = 0.4

_FRESH_ROWS = (
    "The unlabelled rows are independent, come from the same distribution, and had no part in "
    "training, tuning or choosing the model."
)


class MeanProof(ThroughGibbs):
    predictor = Mean
    takes_unlabelled = True
    term_labels: Mapping[str, str] = {
        "unlabelled_n": "Unlabelled examples or groups",
        "disagreement_bound": "Bound on disagreement with a draw",
    }
    share_labels: Mapping[str, str] = {"disagreement": "The bound on disagreement"}

    def check_rows(self, audit: Audit, loss: ModelLoss, options: Options) -> None:
        if DecisionRule.of(loss, '`predictor="mean"`').loss.ignore_label is not None:
            raise CertificationError(
                '`predictor="mean"` cannot use `ignore_label` or skip padding: unlabelled rows do '
                'not show which positions count. Use `predictor="draw"`.'
            )
        if (options.unlabelled_groups is None) != (audit.rows.census.groups is None):
            raise CertificationError(
                "The error and the disagreement must both have groups, or neither. Pass `groups=` "
                "and `unlabelled_groups=` together."
            )

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        share = _DISAGREEMENT_SHARE * delta
        return self.gibbs.split_delta(delta - share, meter, options) | {"disagreement": share}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        mean, fresh = Mean.of(meter.model), _audit_unlabelled(meter, options)
        found = self.gibbs.measure(meter, shares, options)
        disagreement = _disagreement(replace(meter, rows=fresh.rows, passes=1), mean)
        return replace(
            found,
            terms={**found.terms, "disagreement": disagreement, "unlabelled_n": fresh.rows.n},
            digests={**mean.digests(), "unlabelled": fresh.rows.census.digest},
            assumptions=[_FRESH_ROWS],
            provisos=fresh.scope.provisos,
        )

    def bound(self, found: Measurement) -> Bound:
        gibbs, rows = self.gibbs.bound(found).value, found.count("unlabelled_n")
        upper = sampling.chernoff_kl(
            found.terms["disagreement"], rows, found.shares["disagreement"]
        )
        steps = {"gibbs_bound": gibbs, "disagreement_bound": upper}
        return Bound(predictors.mean_network(gibbs, upper), steps)

    def unverified(self, terms: Mapping[str, float]) -> list[str]:
        return ["The unlabelled rows, and the disagreement measured on them."]


def _audit_unlabelled(meter: Meter, options: Options) -> Audit:
    given = Given(options.unlabelled, None, options.unlabelled_groups)
    with naming("unlabelled"):
        declared = options.declared._replace(rows="the unlabelled rows")
        auditor = Auditor(meter.model, Role.HELD_OUT, declared)
        rows = auditor.read_unlabelled(given, meter.rows.duplicates, "unlabelled")
        return auditor.check(rows, certified=meter.rows.census)


def _disagreement(meter: Meter, mean: Mean) -> float:
    """Each row meets a draw of its own, so that the rows stay independent."""
    rule = DecisionRule.of(meter.loss, '`predictor="mean"`')
    draws = meter.monte_carlo(groups=meter.rows.census.rows, needs_inputs=True)
    evaluator, values = mean.evaluator(), backend.resident(mean.values)

    def differs(batch: Batch, noise: np.random.Generator) -> np.ndarray:
        size = meter.usage.independent_batch_size(batch.size)
        fixed = rule.read(*evaluator.in_batches(batch, size, noise, values()))
        drawn = rule.read(*draws.outputs(batch, noise))
        differ = (fixed.classes != drawn.classes) | (fixed.classes == NO_CLASS)
        other_mask = (fixed.unmasked != drawn.unmasked).reshape(batch.size, -1).any(axis=1)
        return np.where(other_mask, 1.0, share_per_row(differ, fixed.unmasked))

    readings = draws.measure("Comparing the mean with draws", differs)[0]
    return max(reading.mean for reading in readings)
