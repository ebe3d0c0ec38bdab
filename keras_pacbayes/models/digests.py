"""Digests of weights, which stored files rely on."""

import json
from collections.abc import Sequence

import keras
import numpy as np

from keras_pacbayes._support.hashing import digest
from keras_pacbayes.models.bound_state import BoundState
from keras_pacbayes.network import graph, keras_lora
from keras_pacbayes.network.adapting.adapter import Adapter, HeadUpdate
from keras_pacbayes.network.graph import Located
from keras_pacbayes.network.reference import Assignments
from keras_pacbayes.weights.distribution import WeightDistribution
from keras_pacbayes.weights.noise import NoiseStream


def weights_digest(network: keras.Model, substituted: Assignments = ()) -> str:
    """Identifies a plain network, or the one that results from other values for some weights."""
    return digest([value for _, value in frozen_digests(network, (), substituted)])


def saved_digest(network: keras.Model, substituted: Assignments = ()) -> str:
    """`weights_digest` after saving and loading. It differs only with Keras's own LoRA."""
    return weights_digest(network, keras_lora.as_saved(network, substituted))


def network_weights(network: keras.Model) -> list[tuple[Located, list[keras.Variable]]]:
    """`weights_of`, without what `kpb.layers` keep inside a network to train it."""
    ours = WeightDistribution | NoiseStream | BoundState
    return [pair for pair in graph.weights_of(network) if not isinstance(pair[0].layer, ours)]


def frozen_digests(
    network: keras.Model, distributions: Sequence[WeightDistribution], substituted: Assignments = ()
) -> list[tuple[str, str]]:
    """The path and digest of everything that must not depend on the bound's rows."""
    values = {id(variable): value for variable, value in substituted}
    found = []
    for located, weights in network_weights(network):
        named = ((f"{located.path}/{w.name}", values.get(id(w), w)) for w in weights)
        found += [(path, digest([value])) for path, value in named if value is not None]
        if isinstance(located.layer, Adapter):
            found.append((f"{located.path}/factor", digest([np.array(located.layer.factor)])))
        if isinstance(located.layer, HeadUpdate):
            found.append((f"{located.path}/centre", digest([located.layer.centre])))
        if graph.is_lookup(located.layer):
            words = json.dumps([str(word) for word in located.layer.get_vocabulary()])
            found.append((f"{located.path}/vocabulary", digest([words])))
        if isinstance(located.layer, keras.layers.Discretization):
            edges = np.array(located.layer.bin_boundaries or (), np.float32)
            found.append((f"{located.path}/bin_boundaries", digest([edges])))
    for each in distributions:
        scales = np.array([each.initial_scale, *each.scale_grid])
        prior: list[np.ndarray | str] = [each.family_name, scales, *each.prior_shape()]
        found.append((f"{each.layer_path}/prior_scale", digest(prior)))
    return found
