"""A few outputs on made-up inputs, which tell apart networks that have the same weights.

A digest of the layers' configs would change with Keras's version, and void stored files.
"""

import keras
import numpy as np

from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.reference import Assignments, run_with
from keras_pacbayes.network.tolerance import rounding_tolerance

SAME_LAYERS = "Build it exactly as before, or load its `.keras` file."

_VALUES = 24


def signature(network: keras.Model, weights: Assignments = ()) -> list[float]:
    """Empty for a network that takes no made-up inputs, or is random in inference mode."""
    inputs = made_up_inputs(network)
    written: list[keras.Variable] = []
    if inputs is None:
        return []
    result = run_with(network, weights, to_tensors(inputs), on_write=written.append)
    values = [value for leaf in keras.tree.flatten(result.outputs) for value in sampled(leaf)]
    return [] if written else [float(f"{value:.6g}") for value in values]


def sampled(output: Tensor, count: int = _VALUES) -> list[float]:
    """Evenly spaced entries."""
    flat = np.nan_to_num(np.asarray(output, np.float32).ravel()).astype(np.float64)
    if flat.min() >= 0 and flat.max() <= 1:  # Confident probabilities hide their logits.
        flat = np.log(np.maximum(flat, 1e-20))
    return flat[np.unique(np.linspace(0, len(flat) - 1, count).astype(int))].tolist()


def has_signature(network: keras.Model, recorded: list[float]) -> bool:
    """True where none was recorded."""
    return not recorded or same_signature(network, signature(network), recorded)


def same_signature(network: keras.Model, found: list[float], recorded: list[float]) -> bool:
    if not recorded or len(found) != len(recorded):
        return not recorded
    tolerance = rounding_tolerance(network)
    return bool(np.abs(np.subtract(found, recorded)).max() <= tolerance * np.abs(recorded).max())
