"""How far two runs of one network may differ through rounding alone.

Recent GPUs round the factors of some matrix products to 10 bits, and which ones depends on the
batch's shape. Such errors are unrelated, so they grow with the root of a network's depth. The
tolerance is 32 of them, as a share of the largest output. The tests emulate this.
"""

import keras
import numpy as np

from keras_pacbayes.network import graph

_ROUNDINGS = 32
_TEN_BITS, _BFLOAT16 = 2.0**-11, 2.0**-8


def rounding_tolerance(network: keras.Layer) -> float:
    return _ROUNDINGS * (_TEN_BITS if graph.runs_in_float32(network) else _BFLOAT16)


def largest_value(outputs: np.ndarray) -> float:
    """What the tolerance is a share of."""
    return float(np.abs(on_a_linear_scale(outputs)).max(initial=0))


def on_a_linear_scale(outputs: np.ndarray) -> np.ndarray:
    """Confident probabilities hide any change in their logits."""
    values = np.nan_to_num(np.asarray(outputs, np.float64), posinf=0, neginf=0)
    return np.log(np.maximum(values, 1e-30)) if is_softmax(values) else values


def is_softmax(outputs: np.ndarray) -> bool:
    has_classes = outputs.ndim > 1 and outputs.shape[-1] > 1
    return has_classes and outputs.min(initial=0) >= 0 and np.allclose(outputs.sum(-1), 1, 1e-2)


def differ(first: np.ndarray, second: np.ndarray, tolerance: float, size: float = 0.0) -> bool:
    """`size` is the largest value among other rows, in case these happen to be near 0."""
    if first.shape != second.shape or first.dtype.kind in "OSU":
        return not np.array_equal(first, second)
    pair = on_a_linear_scale(np.concatenate([first, second]))
    size = max(size, np.abs(pair).max(initial=0))
    return bool(np.abs(pair[: len(first)] - pair[len(first) :]).max(initial=0) > tolerance * size)
