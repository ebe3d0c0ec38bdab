"""Turning a stochastic model into an ordinary Keras model with fixed weights."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_pacbayes import _graph
from keras_pacbayes._text import some
from keras_pacbayes._typing import Tensor
from keras_pacbayes.layers.sharding import Assignments
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models import keras_lora
from keras_pacbayes.models.adapted import Adapted
from keras_pacbayes.models.copying import faithful_copy
from keras_pacbayes.models.outputs import made_up_inputs
from keras_pacbayes.models.record import saved_digest, weights_digest
from keras_pacbayes.models.stochastic_model import StochasticModel


class Fixed(NamedTuple):
    """A deterministic predictor: a network with other values for some of its variables."""

    network: keras.Model
    weights: Assignments = ()

    @property
    def digest(self) -> str:
        return weights_digest(self.network, self.weights)

    @property
    def digests(self) -> dict[str, str]:
        """As a certificate records them."""
        found = {"network": self.digest}
        if keras_lora.unsaved_weights(self.network):
            found["saved_network"] = saved_digest(self.network, self.weights)
        return found


def fixed_at(model: StochasticModel, values: Sequence[Tensor]) -> Fixed:
    """With `values` for `model.centres()`. Adapters are merged, as they will be when exported."""
    network, weights = model.network, list(zip(model.centres(), values, strict=True))
    if isinstance(network, Adapted):
        return Fixed(network.base, network.merged(weights))
    return Fixed(network, weights)


def plain_network(fixed: Fixed) -> keras.Model:
    """A copy that holds the weights itself, and nothing of this library."""
    copy = faithful_copy(fixed.network, made_up_inputs(fixed.network))
    by_id = {id(variable): value for variable, value in fixed.weights}
    for original, copied in zip(*map(_graph.all_weights, (fixed.network, copy)), strict=True):
        if id(original) in by_id:
            # By way of NumPy: on JAX, `predict` would delete a buffer that the two shared.
            copied.assign(np.array(by_id[id(original)]))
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
