"""Turning a network, with other values for some of its variables, into an ordinary Keras model."""

import keras

from keras_pacbayes._support.text import some
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.network import graph
from keras_pacbayes.network.copying import assign_to_copy, faithful_copy
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.reference import Assignments


def plain_network(network: keras.Model, weights: Assignments) -> keras.Model:
    """A copy that holds the weights itself, and nothing of this library."""
    copy = faithful_copy(network, made_up_inputs(network))
    assign_to_copy(network, copy, weights)
    learnt = {id(variable) for variable, _ in weights}
    for (part, own), (_, copied) in zip(*map(graph.weights_of, (network, copy)), strict=True):
        parameters = learnt & set(map(id, graph.parameters_among(part.layer, own)))
        for original, weight in zip(own, copied, strict=True):
            weight.trainable |= id(original) in parameters
    if _wrappers(copy):
        copy = _unwrapped(copy)
    if left := _wrappers(copy):
        raise ValueError(
            f"{some(left)} from `kpb.layers` cannot be taken out of a subclassed model. Build the "
            "model from plain Keras layers, and let `make_stochastic` convert them."
        )
    return copy


def _wrappers(network: keras.Model) -> list[str]:
    return [part.path for part in graph.layers_of(network) if isinstance(part.layer, Stochastic)]


def _unwrapped(network: keras.Model) -> keras.Model:
    def inner(layer: keras.Layer) -> keras.Layer:
        if not isinstance(layer, Stochastic):
            return layer
        layer.layer.name = layer.name
        return layer.layer

    parts = graph.layers_of(network)
    if not all(part.in_graph for part in parts if isinstance(part.layer, Stochastic)):
        return network
    return keras.models.clone_model(network, clone_function=inner, recursive=True)
