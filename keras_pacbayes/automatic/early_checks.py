"""Refusals that would otherwise come only after training."""

from keras_pacbayes.auditing.auditor import too_few_problems
from keras_pacbayes.auditing.freshness import Seen
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.fixed import Fixed


def check_scoring(model: StochasticModel, rows: Rows, loss: ModelLoss) -> None:
    """A user's loss can leave its range on any row, and a row can have nothing to score."""
    ignores = any(part.loss.ignore_label is not None for part in loss.parts())
    if ignores or not loss.parts() or any(len(shape) > 2 for shape in loss.shapes):
        Meter.simple(model, rows, loss).fixed_risk(Fixed(model.network))


def check_split(model: StochasticModel, first: Rows, second: Rows) -> None:
    """Audits the bound's rows against those that the prior is about to see."""
    footprint = Footprint.of(first.census).merged(model.record.prior_rows, other_rows=True)
    seen = Seen(footprint, "the prior would see", "Give related rows one id in `groups`.")
    if problems := seen.problems(second.census, second.duplicates) + too_few_problems(second):
        raise CertificationError(problems)
