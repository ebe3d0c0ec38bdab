"""Problems that would otherwise show only after training."""

from typing import Any

import keras
import numpy as np

from keras_pacbayes.auditing.auditor import Audit, overlap_problems, too_few_problems, with_seen
from keras_pacbayes.auditing.freshness import Seen
from keras_pacbayes.automatic.shares import FEWEST_TO_SPLIT
from keras_pacbayes.conversion import requirements
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.predictors.fixed import Fixed, Mean
from keras_pacbayes.proofs.options import Options
from keras_pacbayes.proofs.table import requested_proof
from keras_pacbayes.training.loss_setup import loss_and_outputs


def check_network(net: Any, prior_data: Any, prior_source: str | None, held_out: bool) -> list[str]:
    """What can be checked before it is adapted. Returns what `checked_declaration` does."""
    if not isinstance(net, keras.Model):
        requirements.check_model(net)
    return requirements.checked_declaration(net, prior_data, prior_source, held_out)


def check_predictor(audit: Audit, loss: ModelLoss, options: Options, learns_all: bool) -> None:
    if options.predictor != Mean.name:
        requested_proof(options).check_rows(audit, loss, options)
    elif learns_all or any(isinstance(p.layer, Stochastic) for p in graph.layers_of(audit.model)):
        raise ValueError(
            '`predictor="mean"` and `unlabelled` need a split, and a network without `kpb.layers`. '
            f"Give at least {FEWEST_TO_SPLIT} rows and a `prior_fraction` above 0, or use "
            '`predictor="draw"`.'
        )


def check_compiled_loss(net: keras.Model, rows: Rows, options: Options) -> None:
    """The prior will train on it, which settles what a linear output means."""
    if net.built and getattr(net, "loss", None) is not None:
        loss_and_outputs(net, options.loss, options.from_logits, rows.probe.x)


def check_scoring(model: StochasticModel, rows: Rows, loss: ModelLoss) -> None:
    """A user's loss can leave its range on any row, and a row can have nothing to score."""
    ignores = any(part.loss.ignore_label is not None for part in loss.parts())
    if ignores or not loss.parts() or any(len(shape) > 2 for shape in loss.shapes):
        Meter.simple(model, rows, loss).fixed_risk(Fixed(model.network))


def check_split(
    model: StochasticModel, first: Rows, second: Rows, adapted_on: Census | None
) -> None:
    """Audits the bound's rows against those that the prior is about to see."""
    if adapted_on and not np.array_equal(np.sort(adapted_on.inputs), np.sort(first.census.inputs)):
        raise CertificationError(
            "Once it is built, `net` reads other columns of `x` than it was adapted with, so the "
            "split would differ. Pass only the columns that it takes."
        )
    footprint = Footprint.of(first.census).merged(model.record.prior_rows, other_rows=True)
    seen = Seen(footprint, "the prior would see", "Give related rows one id in `groups`.")
    second = with_seen(second, [seen])
    if problems := overlap_problems(second, None, [seen], True) or too_few_problems(second):
        raise CertificationError(problems)
