"""Whether the network that a user will run gives the outputs that a bound is measured on."""

import keras
import numpy as np

from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import first_cause
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.guarantees.probing import differ
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.models.finishing import inside_of
from keras_pacbayes.models.plain import plain_network
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import is_view
from keras_pacbayes.models.wrapper_use import WrapperUse
from keras_pacbayes.network import graph
from keras_pacbayes.network.adapting.adapted import base_of, merged_into_base
from keras_pacbayes.network.feeding import with_text_as_tensors
from keras_pacbayes.network.reference import Assignments, run_with
from keras_pacbayes.network.tolerance import rounding_tolerance

_PREDICTING = (
    *("predict", "predict_step", "predict_on_batch", "make_predict_function"),
    "preprocess_samples",
)
_STOCK = ("keras.src.", "keras_hub.src.utils.pipeline_model", "keras_hub.src.models.task")

_OWN_PREDICT = (
    "A bound is measured on what the model returns when it is called. Move any preprocessing or "
    "decision from `predict` and `predict_step` into `call`."
)


def deployment_problems(model: keras.Model, draw: Assignments, rows: Rows) -> list[str]:
    """The layers and `predict` of Keras and keras-hub need no trial: the tests hold them to it."""
    network, inputs = base_of(network_of(model)), rows.probe.x
    if _has_lost_a_mask(network, inputs):
        return [
            f"{network.name!r} clips or floors its outputs, which drops their mask, so padding "
            "would be scored. Pass the network inside it, with the loss that clips or floors."
        ]
    if is_view(model) and (problems := WrapperUse(network, inputs).problems()):
        return problems
    measured, deployed = network, network
    weights: Assignments = ()
    if isinstance(model, StochasticModel):
        if not (graph.has_users_code(network) or _has_own_predict(network)):
            return []
        try:
            merged = merged_into_base(model.network, draw)
            (measured, weights), deployed = merged, plain_network(*merged)
        except ValueError:  # Then `export` refuses too, and only the model itself can be run.
            if not _has_own_predict(network):
                return []
    elif not (_has_own_predict(network) or _has_stochastic_layers(network)):
        return []

    expected = run_with(measured, weights, to_tensors(inputs)).outputs
    if not _differ(expected, _called(deployed, inputs), network):
        return _predict_problems(
            deployed, rows.census.probes[0].take(slice(TRIAL_ROWS)).x, expected
        )
    if deployed is network:
        return [
            f"{network.name!r} has trained layers from `kpb.layers`, and would be measured at "
            "their prior. Pass it through `make_stochastic`, or bound a plain model."
        ]
    return [
        f"The copy of {network.name!r} that `export` makes gives other outputs on these rows than "
        "the network itself. Give each custom layer a complete `get_config`."
    ]


def _has_lost_a_mask(network: keras.Model, inputs: Nest) -> bool:
    inside = inside_of(network)
    return inside is not None and bool(run_with(inside, [], to_tensors(inputs)).masks)


def _predict_problems(network: keras.Model, inputs: Nest, expected: Nest) -> list[str]:
    if not _has_own_predict(network):
        return []
    try:
        found = network.predict(with_text_as_tensors(_as_predict_takes(network, inputs)), verbose=0)
    except Exception as error:  # The user's code can fail in any way.
        cause = first_cause(error)
        return [f"The `predict` of {network.name!r} fails on these rows: {cause} {_OWN_PREDICT}"]
    if _differ(expected, found, network):
        return [f"The `predict` of {network.name!r} differs from its `call`. {_OWN_PREDICT}"]
    return []


def _called(network: keras.Model, inputs: Nest) -> Nest:
    with keras.StatelessScope():
        return network(to_tensors(inputs), training=False)


def _differ(expected: Nest, found: Nest, network: keras.Model) -> bool:
    first, second = (
        [np.asarray(a) for a in keras.tree.flatten(each)] for each in (expected, found)
    )
    allowed = rounding_tolerance(network)
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(differ(a, b, allowed) for a, b in pairs)


def _as_predict_takes(network: keras.Model, inputs: Nest) -> Nest:
    """A Task would read a list of two columns as two rows."""
    return (
        keras.tree.lists_to_tuples(inputs) if graph.is_from_keras_hub(network, "Task") else inputs
    )


def _has_own_predict(network: keras.Model) -> bool:
    methods = (getattr(type(network), name, None) for name in _PREDICTING)
    is_replaced = any(name in vars(network) for name in _PREDICTING)
    # `functools.wraps` copies a function's module, but not its globals.
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods if method)
    return is_replaced or any(not home.startswith(_STOCK) for home in homes)


def _has_stochastic_layers(network: keras.Model) -> bool:
    return any(isinstance(part.layer, Stochastic) for part in graph.layers_of(network))
