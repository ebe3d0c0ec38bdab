"""One spelling for a formula, whether it measures on NumPy arrays or trains on tensors."""

from typing import Any

import numpy as np
from scipy import special

from keras_pacbayes._support.aliases import Namespace, Tensor


class _NumpyOps:
    """NumPy, with the functions of `keras.ops` that it lacks."""

    sigmoid = staticmethod(special.expit)
    log_sigmoid = staticmethod(special.log_expit)
    logsumexp = staticmethod(special.logsumexp)
    softmax = staticmethod(special.softmax)
    log_softmax = staticmethod(special.log_softmax)
    cast = staticmethod(np.asarray)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def one_hot(classes: np.ndarray, count: int, dtype: str) -> np.ndarray:
        return (classes[..., None] == np.arange(count)).astype(dtype)

    @staticmethod
    def sum(values: np.ndarray, **options: Any) -> np.ndarray:
        # A running total in float32 stops growing at 2^24, which a large mask can reach.
        return np.sum(values, dtype=np.float64, **options).astype(values.dtype)


NUMPY = _NumpyOps()


def namespace_of(tensor: Tensor) -> Namespace:
    """`NUMPY` for an array, and `keras.ops` for anything else."""
    if isinstance(tensor, np.ndarray | np.generic):
        return NUMPY
    from keras import ops

    return ops
