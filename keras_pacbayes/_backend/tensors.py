"""Converting between arrays and tensors, alike on every back end."""

import keras
import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.lazy_tensorflow import tf


class _Doubles(np.ndarray):
    """The type marks them through slicing and joining."""

    __array_priority__ = 1.0


def keeping_doubles(arrays: Nest) -> Nest:
    """`predict` rounds an array of float64 to float32, and does not round a dataset's batch."""
    return keras.tree.map_structure(
        lambda array: array.view(_Doubles) if array.dtype == np.float64 else array, arrays
    )


def to_tensors(arrays: Nest) -> Nest:
    """Converts a batch of inputs the way `fit` and `predict` do."""

    def convert(array: np.ndarray) -> Tensor:
        if array.dtype.kind in "OSU":
            return tf.constant(array.astype(object), tf.string)
        if isinstance(array, _Doubles) and array.dtype == np.float64:
            return ops.convert_to_tensor(np.asarray(array))
        is_float = array.dtype.kind == "f"
        return ops.convert_to_tensor(array.astype(keras.config.floatx()) if is_float else array)

    return keras.tree.map_structure(convert, arrays)


def to_numpy(tensors: Nest) -> Nest:
    return keras.tree.map_structure(lambda t: None if t is None else np.asarray(t), tensors)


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
