"""Turning a stochastic model into an ordinary Keras model with fixed weights."""

from collections.abc import Sequence

import keras

from keras_pacbayes import _graph
from keras_pacbayes._text import some
from keras_pacbayes._typing import Tensor
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.copying import faithful_copy
from keras_pacbayes.models.outputs import made_up_inputs
from keras_pacbayes.models.stochastic_model import StochasticModel


def plain_network(model: StochasticModel, values: Sequence[Tensor]) -> keras.Model:
    """A copy of the network with `values` for `model.centres()`, and nothing of this library."""
    copy = faithful_copy(model.network, made_up_inputs(model.network))
    by_id = dict(zip(map(id, model.centres()), values, strict=True))
    for original, copied in zip(*map(_graph.all_weights, (model.network, copy)), strict=True):
        if id(original) in by_id:
            copied.assign(by_id[id(original)])
            copied.trainable = True
    if _wrappers(copy):
        copy = _unwrapped(copy)
    if left := _wrappers(copy):
        raise ValueError(
            f"{some(left)} from `kpb.layers` cannot be taken out of a subclassed model. Build the "
            "model from plain Keras layers, and let `make_stochastic` convert them."
        )
    return copy


def _wrappers(network: keras.Model) -> list[str]:
    return [part.path for part in _graph.layers_of(network) if isinstance(part.layer, Stochastic)]


def _unwrapped(network: keras.Model) -> keras.Model:
    def inner(layer: keras.Layer) -> keras.Layer:
        if not isinstance(layer, Stochastic):
            return layer
        layer.layer.name = layer.name
        return layer.layer

    parts = _graph.layers_of(network)
    if not all(part.in_graph for part in parts if isinstance(part.layer, Stochastic)):
        return network
    return keras.models.clone_model(network, clone_function=inner, recursive=True)
