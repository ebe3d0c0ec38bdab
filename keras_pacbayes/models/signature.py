"""A few outputs on made-up inputs, which tell apart networks that have the same weights.

A digest of the layers' configs would change with Keras's version, and void stored files.
"""

import keras
import numpy as np

from keras_pacbayes import _backend
from keras_pacbayes._typing import Tensor
from keras_pacbayes.layers.sharding import run_with
from keras_pacbayes.models.outputs import made_up_inputs
from keras_pacbayes.models.plain import Fixed
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.tolerance import rounding_tolerance

SAME_LAYERS = "Build it exactly as before, or load its `.keras` file."

_VALUES = 24


def signature(fixed: Fixed) -> list[float]:
    """Empty for a network that takes no made-up inputs, or is random in inference mode."""
    inputs = made_up_inputs(fixed.network)
    written: list[int] = []
    if inputs is None:
        return []
    result = run_with(
        *fixed, _backend.to_tensors(inputs), observe=lambda scope: written.extend(scope.updates)
    )
    values = [value for leaf in keras.tree.flatten(result.outputs) for value in sampled(leaf)]
    return [] if written else [float(f"{value:.6g}") for value in values]


def sampled(output: Tensor, count: int = _VALUES) -> list[float]:
    """Evenly spaced entries."""
    flat = np.nan_to_num(np.asarray(output, np.float32).ravel()).astype(np.float64)
    if flat.min() >= 0 and flat.max() <= 1:  # Confident probabilities hide their logits.
        flat = np.log(np.maximum(flat, 1e-20))
    return flat[np.unique(np.linspace(0, len(flat) - 1, count).astype(int))].tolist()


def has_signature(fixed: Fixed, recorded: list[float]) -> bool:
    return same_signature(fixed.network, signature(fixed), recorded)


def computes_as_converted(model: StochasticModel) -> bool:
    """Users' layers can read globals and attributes, which no digest covers."""
    recorded = model.record.facts.signature
    return not recorded or has_signature(Fixed(model.network), recorded)


def same_signature(network: keras.Model, found: list[float], recorded: list[float]) -> bool:
    if not recorded or len(found) != len(recorded):
        return not recorded
    tolerance = rounding_tolerance(network)
    return bool(np.abs(np.subtract(found, recorded)).max() <= tolerance * np.abs(recorded).max())
