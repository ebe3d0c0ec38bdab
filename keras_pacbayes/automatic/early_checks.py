"""Refusals that would otherwise come only after training."""

from typing import Any

import numpy as np

from keras_pacbayes.certification.auditing import too_few_problems
from keras_pacbayes.certification.fixed import fixed_risk
from keras_pacbayes.certification.freshness import Seen
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.certification.work import Work
from keras_pacbayes.data.prior_data import footprint_of, read_declared
from keras_pacbayes.data.splitting import Labelled
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.plain import Fixed
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.usage import Usage


def check_scoring(model: StochasticModel, sample: Sample, usage: Usage) -> None:
    """A user's loss can leave its range on any row, and a row can have nothing to score."""
    loss, shapes = sample.loss
    ignores = any(part.loss.ignore_label is not None for part in loss.parts())
    if ignores or not loss.parts() or any(len(shape) > 2 for shape in shapes):
        fixed_risk(Fixed(model.network), sample, usage, Work(np.random.default_rng(0)))


def check_split(
    model: StochasticModel, first: Labelled, second: Labelled, reading: dict[str, Any]
) -> int:
    """Audits the bound's rows against those that the prior is about to see. Returns their n."""
    footprint = footprint_of(read_declared(first.as_given(), model.input_form(), "x"))
    footprint = footprint.merged(model.record.prior_rows, other_rows=True)
    seen = Seen(footprint, "the prior would see", "Give related rows one id in `groups`.")
    rows = read_sample(model, *second, **reading)
    if problems := seen.problems(rows.census, rows.duplicates) + too_few_problems(rows):
        raise CertificationError(problems)
    return rows.n
