"""The bound for the posterior mean, through its disagreement with draws on unlabelled rows."""

import functools
from typing import Any

import keras
import numpy as np

from keras_pacbayes._devices import Resident
from keras_pacbayes.bounds import predictors, sampling
from keras_pacbayes.certification import assumptions, monte_carlo
from keras_pacbayes.certification.auditing import Audit, audited
from keras_pacbayes.certification.freshness import Role
from keras_pacbayes.certification.gibbs import Job, gibbs_finding
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.certification.rows import Rows, read_unlabelled
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.decisions import NO_CLASS, DecisionRule, share_per_row
from keras_pacbayes.models.inference import FixedWeights, FreshDraws, slices
from keras_pacbayes.models.plain import Fixed, fixed_at

_DISAGREEMENT_SHARE = 0.4


def mean_finding(
    job: Job, method: str, delta: float, unlabelled: Any, groups: Any, trained_on: Any
) -> Finding:
    model = job.model
    rule = DecisionRule.of(job.sample.loss.loss, '`predictor="mean"`')
    if rule.loss.ignore_label is not None:
        raise CertificationError(
            '`predictor="mean"` cannot use `ignore_label`: unlabelled rows do not show which '
            'positions count. Use `predictor="draw"`.'
        )
    mean = fixed_at(model, model.means())
    rows, audit = _fresh_rows(job, unlabelled, groups, trained_on)
    spent = _DISAGREEMENT_SHARE * delta
    gibbs = gibbs_finding(job, method, delta - spent)
    disagreement = _disagreement(job, mean, rows, rule)
    upper = sampling.chernoff_kl(disagreement, rows.n, spent)
    terms = {"disagreement": disagreement, "unlabelled_n": rows.n, "disagreement_bound": upper}
    return gibbs.extended(
        predictors.mean_network(gibbs.bound, upper), terms, {"disagreement": spent}
    )._replace(
        digests={**mean.digests, "unlabelled": rows.census.digest},
        assumptions=[assumptions.UNLABELLED_ROWS],
        provisos=audit.scope.provisos,
    )


def _fresh_rows(job: Job, unlabelled: Any, groups: Any, trained_on: Any) -> tuple[Rows, Audit]:
    model, sample = job.model, job.sample
    if (groups is None) != (sample.census.groups is None):
        raise CertificationError(
            "The error and the disagreement must both have groups, or neither. Pass `groups=` and "
            "`unlabelled_groups=` together."
        )
    read = functools.partial(
        read_unlabelled, model, unlabelled, groups, sample.duplicates, "unlabelled"
    )
    try:
        return audited(model, read, Role.HELD_OUT, trained_on, sample.census)
    except CertificationError as error:
        raise CertificationError(f"In `unlabelled`: {text}" for text in error.problems) from error
    except ValueError as error:
        raise ValueError(f"In `unlabelled`: {error}") from error


def _disagreement(job: Job, mean: Fixed, rows: Rows, rule: DecisionRule) -> float:
    """Each row meets a draw of its own, so that the rows stay independent."""
    draws = FreshDraws(job.model, job.usage)
    run_fixed = FixedWeights(mean.network, [variable for variable, _ in mean.weights])
    means = Resident([value for _, value in mean.weights])

    def differs(batch: Batch, run: monte_carlo.Run) -> np.ndarray:
        size = job.usage.independent_batch_size(batch.size)
        parts = [run_fixed(means.here(), part.x, run.noise) for part in slices(batch, size)]
        fixed = rule.read(*keras.tree.map_structure(lambda *a: np.concatenate(a), *parts))
        drawn = rule.read(*run())
        differ = (fixed.classes != drawn.classes) | (fixed.classes == NO_CLASS)
        other_mask = (fixed.unmasked != drawn.unmasked).reshape(batch.size, -1).any(axis=1)
        return np.where(other_mask, 1.0, share_per_row(differ, fixed.unmasked))

    plan = monte_carlo.make_plan(rows, draws, 1, job.batch_size, rows.census.rows)
    title = "Comparing the mean with draws"
    readings = monte_carlo.measure(rows, draws, plan, job.work, title, differs)[0]
    return max(reading.mean for reading in readings)
