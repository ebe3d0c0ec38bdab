"""Preparing, in place, a plain Keras model whose weights are all in `kpb.layers`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some
from keras_pacbayes.conversion import selection
from keras_pacbayes.conversion.converting import seal
from keras_pacbayes.conversion.requirements import check_model
from keras_pacbayes.conversion.training_signs import signs_of_training
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.any_model import as_stochastic
from keras_pacbayes.models.companion import Companion, companion_of
from keras_pacbayes.network import graph
from keras_pacbayes.network.outputs import OutputInfo, describe_outputs, made_up_inputs
from keras_pacbayes.network.reference import run_with
from keras_pacbayes.weights import scales

_CONVERT = "Pass the model through `make_stochastic`"


def adopted(network: keras.Model) -> Companion:
    """Its companion, which the first call adds. The prior is then recorded as untrained."""
    parts = graph.layers_of(network)
    layers = [part.layer for part in parts if isinstance(part.layer, Stochastic)]
    if (companion := companion_of(network)) is not None:
        if any(layer.training_state.team != companion.token for layer in layers):
            raise ValueError(
                f"`model` has layers of another model that trains on a bound. {_CONVERT}."
            )
        _check_weights(network, layers)
        return companion
    check_model(network)
    _check_weights(network, layers)
    companion = Companion(_checked_outputs(network, layers))
    keras_private.add_sublayer(layers[0], "companion", companion)
    for layer in layers:
        companion.join(layer)
    choices, is_new = selection.choose_weights(network, None), selection.newness("untrained", False)
    learnt = selection.choose_learnt(network, choices, None, is_new, has_grid=False)
    first_scales = selection.choose_scales(network, choices, None, "absolute", is_new, learnt)
    for layer, scale in zip(layers, first_scales, strict=True):
        each = layer.weight_distribution
        each.start_at_prior(scale, scales.optimizer_gain(scale, False, each.learns_scale))
    seal(as_stochastic(network), "untrained", 1, Footprint.empty())
    companion.record.facts.unseen_training = True  # Keras's own `fit` records no rows.
    return companion


def _check_weights(network: keras.Model, layers: Sequence[Stochastic]) -> None:
    inside = {id(weight) for layer in layers for weight in layer.weights}
    outside = [
        part.path for part, own in graph.weights_of(network) if not inside >= set(map(id, own))
    ]
    if outside:
        raise CertificationError(
            f"The weights of {some(outside)} are not stochastic, so the KL would not pay for what "
            f"they learn. Wrap them in `kpb.layers.Stochastic`. {_CONVERT} if they are to stay "
            "frozen, and say there where they come from."
        )


def _checked_outputs(network: keras.Model, layers: Sequence[Stochastic]) -> list[OutputInfo]:
    if signs := signs_of_training(network):
        raise CertificationError(
            "Without conversion the prior must be untrained, but the network "
            f"{' and '.join(signs)}. {_CONVERT}, and say there what it has seen."
        )
    if (inputs := made_up_inputs(network)) is None:
        raise ValueError("`model` does not say what it takes. Start it with `keras.Input`.")
    calls: list[str] = []

    def counting(name: str, call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
        calls.append(name)
        return call(*args, **kwargs)

    with keras_private.intercept(
        (layer, functools.partial(counting, layer.name)) for layer in layers
    ):
        run_with(network, [], to_tensors(inputs))
    if len(calls) > len(layers):
        raise ValueError(
            f"`model` calls a stochastic layer twice, which needs one draw for both. {_CONVERT}."
        )
    if len(outputs := describe_outputs(network, inputs)) > 1:
        raise ValueError(f"Keras would count the KL once for each output of `model`. {_CONVERT}.")
    return outputs
