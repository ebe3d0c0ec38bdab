"""Problems that would otherwise show only after training."""

import warnings

import keras
import numpy as np

from keras_pacbayes._support.text import some
from keras_pacbayes.auditing.auditor import too_few_problems
from keras_pacbayes.auditing.freshness import Seen
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.predictors.fixed import Fixed


def warn_of_idle_scalers(net: keras.Model) -> None:
    """Keras runs a `Normalization` that was never adapted as the identity, in silence."""

    def is_idle(layer: keras.Layer) -> bool:
        if not (isinstance(layer, keras.layers.Normalization) and layer.weights):
            return False
        mean, variance = layer.adapt_mean.numpy(), layer.adapt_variance.numpy()
        return bool(np.all(mean == 0) and np.all(variance == 1))

    if idle := [part.path for part in graph.layers_of(net) if is_idle(part.layer)]:
        warnings.warn(
            f"{some(idle)} is not adapted, so it leaves the inputs unscaled. Call its `adapt` on "
            "rows that are not in `x`, and pass those as `prior_data`.",
            stacklevel=3,
        )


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
