"""Converting between arrays and tensors, alike on every back end."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.data.arrays import Doubles


def to_tensors(arrays: Nest) -> Nest:
    """Converts a batch of inputs the way `fit` and `predict` do."""

    def convert(array: np.ndarray) -> Tensor:
        if array.dtype.kind in "OSU":
            return tf.constant(array.astype(object), tf.string)
        if isinstance(array, Doubles) and array.dtype == np.float64:
            return ops.convert_to_tensor(np.asarray(array))
        is_float = array.dtype.kind == "f"
        return ops.convert_to_tensor(array.astype(keras.config.floatx()) if is_float else array)

    return keras.tree.map_structure(convert, arrays)


def as_array(value: Any, dtype: Any = None) -> np.ndarray:
    """`np.asarray`, also for a PyTorch tensor that has a gradient or is on a GPU."""
    is_torch = hasattr(type(value), "detach")
    return np.asarray(ops.convert_to_numpy(value) if is_torch else value, dtype)


def to_numpy(tensors: Nest) -> Nest:
    return keras.tree.map_structure(lambda t: None if t is None else as_array(t), tensors)


def to_dense(tensors: Nest) -> Nest:
    """Rows of a sparse tensor cannot be dealt out to shards."""

    def convert(tensor: Tensor) -> Tensor:
        is_sparse = type(tensor).__name__ in ("SparseTensor", "BCOO")
        return ops.convert_to_tensor(tensor, sparse=False) if is_sparse else tensor

    return keras.tree.map_structure(convert, tensors)


def static_shape(tensor: Tensor) -> tuple[int | None, ...]:
    """The shape known while tracing, and () where not even the rank is."""
    shape = getattr(tensor, "shape", ())
    return () if getattr(shape, "rank", 0) is None else tuple(shape)
