"""`next_stage`."""

from typing import Any

from keras_pacbayes._support import validate
from keras_pacbayes.conversion import converting
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.network import graph
from keras_pacbayes.network.adapting.adapted import Adapted, merged_into_base
from keras_pacbayes.network.copying import faithful_copy
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.signature import signature
from keras_pacbayes.weights.tfp.distribution import TfpDistribution


def next_stage(
    model: StochasticModel,
    *,
    prior_data: Any = None,
    prior_candidates: int = 1,
    seed: int | None = None,
) -> StochasticModel:
    """Returns a new model whose prior is `model`'s posterior, to train and certify on other rows.

    Every row that `model` was trained or certified on counts as seen by the new prior. To carry
    its certificate over, pass that to `certify` as `previous=`.

    Args:
        model: a stochastic model. It is left as it was.
        prior_data: the rows that `model` was trained on, as for `make_stochastic`. They are needed
            only if they came in groups, or as a dataset, or in a custom loop.
        prior_candidates: how many models you will try as the prior for the same new rows.
        seed: seeds the training noise.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> next_stage(kpb.make_stochastic(net, prior_source="untrained")).kl()
    0.0
    """
    model = require_stochastic(model, "next_stage")
    candidates = validate.integer("prior_candidates", prior_candidates)
    seed = validate.optional_integer("seed", seed, minimum=0)
    _check(model, prior_data)
    record, network = model.record, model.network
    declared, _ = converting.read_prior_rows(network, prior_data)
    rows = record.prior_rows.merged(record.used_rows, other_rows=True).merged(declared)

    if isinstance(network, Adapted):
        copy = Adapted(network.base, **network.settings)
    else:
        copy = faithful_copy(network, made_up_inputs(network))
    stage = model.successor(copy, seed)
    for each, earlier in zip(stage.distributions, model.distributions, strict=True):
        each.inherit(earlier)
    source = record.facts.source
    source = None if source == "untrained" and rows.rows else source
    centre = [(variable, variable.value) for variable in model.centres()]
    converting.seal(
        stage,
        model,
        rows,
        source,
        candidates,
        adapted_elsewhere=record.facts.adapted_elsewhere,
        class_names=record.facts.class_names,
        parent=model.digest(),
        parents_tried=candidates,
        parent_signature=signature(*merged_into_base(network, centre)),
    )
    return stage


def _check(model: StochasticModel, prior_data: Any) -> None:
    if graph.layers_in(model.network, Stochastic):
        raise ValueError(
            "`next_stage` does not take layers from `kpb.layers`. Build the network from plain "
            "Keras layers, and let `make_stochastic` convert them."
        )
    if any(isinstance(each, TfpDistribution) for each in model.distributions):
        raise ValueError("`next_stage` does not take a model with `prior=` or `posterior=`.")
    if not model.is_as_converted() or model.live_statistics():
        raise CertificationError(
            "The prior, a frozen weight or a statistic of `model` changed after `make_stochastic`. "
            "`audit(model)` names it."
        )
    if model.record.facts.unseen_training and prior_data is None:
        raise CertificationError(
            "`model` was trained on a dataset or in a custom loop, so its rows were not recorded. "
            "Pass them as `prior_data`."
        )
