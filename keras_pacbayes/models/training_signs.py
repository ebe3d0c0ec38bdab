"""Evidence that a network declared untrained has met data."""

import keras
import numpy as np

from keras_pacbayes import _graph, _internals
from keras_pacbayes._text import some
from keras_pacbayes.layers.weight_distribution import WeightDistribution

REMEDY = (
    "Pass the rows that it was trained or adapted on as `prior_data=`, and certify others. If they "
    'come from other data altogether, pass `prior_source="pretrained"`.'
)


def signs_of_training(network: keras.Model) -> list[str]:
    """Each entry completes "the network ..."."""
    signs = []
    layers = _graph.layers_of(network)
    optimizers = [getattr(part.layer, "optimizer", None) for part in layers]
    steps = sum(int(optimizer.iterations.numpy()) for optimizer in optimizers if optimizer)
    if steps:
        signs.append(f"has taken {steps:,} optimizer steps")
    moved = [part.path for part in layers if _has_left_initial_state(part.layer)]
    if moved:
        signs.append(f"has weights that no longer match their initialisers in {some(moved, 3)}")
    if adapted := adapted_lookups(network):
        signs.append(f"has a vocabulary or bins from outside the constructor in {some(adapted, 3)}")
    return signs


def adapted_lookups(network: keras.Model) -> list[str]:
    """The paths of layers whose vocabulary or bins seem to come from `adapt`."""

    def is_adapted(layer: keras.Layer) -> bool:
        if isinstance(layer, keras.layers.Discretization):
            return layer.num_bins is not None
        is_lookup = hasattr(layer, "adapt") and hasattr(layer, "get_vocabulary")
        return is_lookup and not _internals.was_given_vocabulary(layer)

    return [part.path for part in _graph.layers_of(network) if is_adapted(part.layer)]


def looks_new(layer: keras.Layer) -> bool:
    """Whether a layer of a pretrained network is a head that has yet to be trained."""
    is_dense = isinstance(layer, keras.layers.Dense)
    return is_dense and layer.bias is not None and not np.any(layer.bias.numpy())


def _has_left_initial_state(layer: keras.Layer) -> bool:
    if isinstance(layer, WeightDistribution):
        return layer.exact_kl() > 0
    if isinstance(layer, keras.layers.Normalization):
        constant = layer.weights
    else:
        constant = [
            weight
            for weight in layer.weights
            if isinstance(
                getattr(layer, f"{weight.name}_initializer", None),
                keras.initializers.Zeros | keras.initializers.Ones,
            )
            and getattr(layer, weight.name, None) is weight
        ]
    # An LSTM's "zero" bias holds ones too.
    return any(not np.isin(weight.numpy(), (0, 1)).all() for weight in constant)
