"""Problems that would otherwise show only after training."""

from typing import Any

import keras
import numpy as np

from keras_pacbayes.automatic.shares import FEWEST_TO_SPLIT
from keras_pacbayes.certificates.scope import MEAN, PRIOR
from keras_pacbayes.conversion import requirements
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.auditing import Audit
from keras_pacbayes.guarantees.row_checks import Seen, overlap_problems, too_few_problems, with_seen
from keras_pacbayes.guarantees.scoring import bound_loss
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.certifying import chosen_method
from keras_pacbayes.models.options import Options
from keras_pacbayes.models.predictors import Fixed
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph


def check_network(net: Any, prior_data: Any, prior_source: str | None, held_out: bool) -> list[str]:
    """What can be checked before it is adapted. Returns what `checked_declaration` does."""
    if not isinstance(net, keras.Model):
        requirements.check_model(net)
    return requirements.checked_declaration(net, prior_data, prior_source, held_out)


def check_predictor(
    audit: Audit, model: StochasticModel, options: Options, learns_all: bool
) -> None:
    if options.predictor != MEAN.name:
        chosen_method(options.theorem(), audit, options)
    elif learns_all or any(isinstance(p.layer, Stochastic) for p in graph.layers_of(model)):
        raise ValueError(
            '`predictor="mean"` and `unlabelled` need a split, and a network without `kpb.layers`. '
            f"Give at least {FEWEST_TO_SPLIT} rows and a `prior_fraction` above 0, or use "
            '`predictor="draw"`.'
        )


def check_compiled_loss(net: keras.Model, rows: Rows, options: Options) -> None:
    """The prior will train on it, which settles what a linear output means."""
    if net.built and getattr(net, "loss", None) is not None:
        bound_loss(Fixed(net), options.loss, options.from_logits, rows.probe.x)


def check_scoring(audit: Audit) -> None:
    """A user's loss can leave its range on any row, and a row can have nothing to score."""
    loss = audit.loss
    assert loss is not None
    ignores = any(part.loss.ignore_label is not None for part in loss.parts())
    if ignores or not loss.parts() or any(len(shape) > 2 for shape in loss.shapes):
        meter = audit.meter()
        meter.risks(meter.covered(PRIOR))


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
