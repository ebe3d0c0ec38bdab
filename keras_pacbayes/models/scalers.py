"""Paying for a `Normalization` that may have been adapted on the rows to be certified.

Its statistics are rounded to a grid, and the model runs with the rounded ones. Each point of the
grid is then a prior, and the bound holds for all at once if it pays -log of a probability that was
given to that point beforehand. Stored certificates rely on these probabilities.
"""

import math
from collections import Counter
from collections.abc import Iterable

import keras
import numpy as np

from keras_pacbayes.backend import graph, keras_private
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models import declarations

# Half of the probability goes to whole numbers within about this distance of 0.
_WIDTH = 3
# A value that earlier columns had is cheaper. This many columns weigh as much as a new value.
_NOVELTY = 16


def round_and_price(network: keras.Model) -> float:
    """Rounds its adapted scalers, in place, and returns their price in nats.

    A scale becomes a power of two, and a centre a multiple of half of that scale.
    """
    nats = 0.0
    for layer, path, _ in declarations.adapted_scalers(network):
        statistics = (layer.adapt_mean, layer.adapt_variance)
        mean, variance = (np.asarray(each.numpy(), np.float64) for each in statistics)
        exponents = np.round(np.log2(np.where(variance > 0, variance, 1.0)) / 2)
        halves = np.round(mean / 2 ** (exponents - 1))
        rounded = (halves * 2 ** (exponents - 1) + 0.0, 4**exponents)  # There is no -0.
        if not all(map(np.array_equal, rounded, (mean, variance))):
            _check_is_not_shared(layer, path, network)
        for variable, values in zip(statistics, rounded, strict=True):
            variable.assign(values)
        layer.finalize_state()
        nats += code_length(exponents.flat) + code_length(halves.flat)
    return nats


def code_length(numbers: Iterable[float]) -> float:
    """-log of a probability that adds up to 1 over all sequences of whole numbers of one length."""
    whole = 2 / _WIDTH - 1 / (_WIDTH * (_WIDTH + 1))
    earlier: Counter[float] = Counter()
    nats = 0.0
    for position, number in enumerate(numbers):
        if_new = 1 / ((abs(number) + _WIDTH) * (abs(number) + _WIDTH + 1) * whole)
        nats -= math.log((earlier[number] + _NOVELTY * if_new) / (position + _NOVELTY))
        earlier[number] += 1
    return nats


def _check_is_not_shared(layer: keras.Layer, path: str, network: keras.Model) -> None:
    """Rounding would change the predictions of a model that was trained behind the same layer."""
    own = set(map(id, graph.layers_in(network)))
    holders = [each for each in graph.layers_in(network) if layer in graph.layers_in(each)]
    later = (each for holder in holders for each in keras_private.layers_after(holder))
    if any(declarations.signs_of_training(each) for each in later if id(each) not in own):
        raise CertificationError(
            f"The statistics of {path!r} must be rounded to be paid for, but a trained model uses "
            "the same layer. Adapt a new `Normalization` for this model."
        )
