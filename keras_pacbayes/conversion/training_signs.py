"""Observed that a network declared untrained has met data."""

import math

import keras
import numpy as np
from scipy import stats

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import some
from keras_pacbayes.network import graph
from keras_pacbayes.network.graph import Located
from keras_pacbayes.weights.distribution import WeightDistribution

REMEDY = (
    "Pass the rows that it was trained on as `prior_data=`, and certify others. If they "
    'come from other data altogether, pass `prior_source="pretrained"`.'
)

_LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.IntegerLookup)

_FEWEST_TO_JUDGE = 16
_FRESH_VALUES = 1024
_MOST_OUTLIERS = 10
_FALSE_ALARM = 1e-3


def signs_of_training(network: keras.Model) -> list[str]:
    """Each entry completes "the network ..."."""
    signs = []
    layers = graph.layers_of(network)
    optimizers = [getattr(part.layer, "optimizer", None) for part in layers]
    steps = sum(int(optimizer.iterations.numpy()) for optimizer in optimizers if optimizer)
    if steps:
        signs.append(f"has taken {steps:,} optimizer steps")
    moved = [part.path for part in layers if _has_left_initial_state(part.layer)]
    if moved:
        signs.append(f"has weights that no longer match their initialisers in {some(moved, 3)}")
    return signs


def adapted_layers(network: keras.Model) -> list[Located]:
    """Those with a vocabulary, bins or statistics that no constructor was given.

    Keras keeps no trace of the rows that they came from, but a saved file still shows this much.
    """

    def is_adapted(layer: keras.Layer) -> bool:
        if is_unadapted(layer):
            return False
        if isinstance(layer, keras.layers.Normalization):
            return layer.input_mean is None and not is_idle(layer)
        if isinstance(layer, keras.layers.Discretization):
            return layer.num_bins is not None
        return graph.is_lookup(layer) and not keras_private.was_given_vocabulary(layer)

    return graph.outermost([part for part in graph.layers_of(network) if is_adapted(part.layer)])


def is_idle(layer: keras.Layer) -> bool:
    """Whether it is a `Normalization` that was never adapted, which Keras runs as the identity."""
    if not isinstance(layer, keras.layers.Normalization) or layer.input_mean is not None:
        return False
    if not layer.built:
        return True
    return bool(np.all(layer.adapt_mean.numpy() == 0) and np.all(layer.adapt_variance.numpy() == 1))


def is_unadapted(layer: keras.Layer) -> bool:
    """Whether it cannot run before `adapt`, for want of a vocabulary or bins."""
    if isinstance(layer, keras.utils.FeatureSpace):
        return keras_private.awaits_adapting(layer)
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is None
    return isinstance(layer, _LOOKUPS) and not layer.get_vocabulary(include_special_tokens=False)


def looks_new(layer: keras.Layer) -> bool:
    """Whether a layer of a pretrained network is a head that has yet to be trained."""
    if not isinstance(layer, keras.layers.Dense) or layer.quantization_mode:
        return False
    if layer.bias is None or np.any(layer.bias.numpy()):
        return False
    kernel = np.asarray(layer.kernel, np.float32)
    return not kernel.any() or _comes_from(layer.kernel_initializer, kernel)


def is_as_initialised(layer: keras.Layer, if_unknown: bool) -> bool:
    """Whether every weight is constant, or is the very draw that its initializer's seed gives."""
    for part, weights in graph.weights_of(layer):
        for weight in graph.parameters_among(part.layer, weights):
            values = np.asarray(weight.numpy(), np.float32)
            initializer = getattr(part.layer, f"{weight.name}_initializer", None)
            if np.isin(values, (0, 1)).all() and (values.ndim < 2 or np.ptp(values) == 0):
                is_new = True
            elif initializer is None:
                is_new = if_unknown
            elif isinstance(getattr(initializer, "seed", None), int):
                draw = np.asarray(initializer(values.shape, weight.dtype), np.float32)
                if isinstance(part.layer, keras.layers.EinsumDense) and draw.size > 1:
                    draw = draw * values.std() / draw.std()  # It counts its fans in its own way.
                is_new = np.allclose(draw, values, 1e-5, 1e-8)
            else:
                is_new = values.size > 1 and np.ptp(values) == 0
            if not is_new:
                return False
    return True


def _comes_from(initializer: keras.Initializer, kernel: np.ndarray) -> bool:
    if not hasattr(initializer, "seed"):
        return np.array_equal(initializer(kernel.shape), kernel)
    if isinstance(initializer.seed, int) and np.allclose(initializer(kernel.shape), kernel, 1e-2):
        return True
    # A layer that was loaded has forgotten its seed, and only the values' distribution can tell.
    if kernel.size < _FEWEST_TO_JUDGE or len(np.unique(kernel)) < kernel.size / 2:
        return False
    seeds = range(math.ceil(_FRESH_VALUES / kernel.size))
    twins = (type(initializer).from_config({**initializer.get_config(), "seed": s}) for s in seeds)
    fresh = np.concatenate([np.ravel(twin(kernel.shape)) for twin in twins])
    # On average at most one new value exceeds all of as many others.
    outliers = np.sum(np.abs(kernel) > np.abs(fresh).max())
    if outliers > _MOST_OUTLIERS or np.abs(kernel).max() > 2 * np.abs(fresh).max():
        return False
    return bool(stats.ks_2samp(kernel.ravel(), fresh, method="asymp").pvalue > _FALSE_ALARM)


def _has_left_initial_state(layer: keras.Layer) -> bool:
    if isinstance(layer, WeightDistribution):
        return bool(np.any(layer.standardised()[0]))
    constant: list[keras.Variable] = [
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
