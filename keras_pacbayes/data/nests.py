"""Nests of arrays and tensors, handled without loading Keras."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optree
from scipy import special

from keras_pacbayes._types import Namespace, Tensor

# Keras registers its back ends' own containers under its name.
_LIKE_KERAS: dict[str, Any] = {"none_is_leaf": True, "namespace": "keras"}


def flatten(nest: Any) -> list[Any]:
    return optree.tree_leaves(nest, **_LIKE_KERAS)


def pack_sequence_as(nest: Any, leaves: Iterable[Any]) -> Any:
    return optree.tree_structure(nest, **_LIKE_KERAS).unflatten(leaves)


def map_structure(function: Callable[..., Any], *nests: Any) -> Any:
    def on_leaves(*leaves: Any) -> Any:
        if any(map(is_nested, leaves[1:])):  # optree lets the later nests be deeper.
            raise ValueError("Structures don't have the same nested structure.")
        return function(*leaves)

    return optree.tree_map(on_leaves, *nests, **_LIKE_KERAS)


def is_nested(nest: Any) -> bool:
    return not optree.tree_is_leaf(nest, **_LIKE_KERAS)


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


def from_torch(value: Any) -> Any:
    """NumPy itself takes no PyTorch tensor that has a gradient, is on a GPU or is of bfloat16."""
    if not hasattr(type(value), "detach"):
        return value
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


def namespace_of(tensor: Tensor) -> Namespace:
    """`NUMPY` for an array, and `keras.ops` for anything else."""
    if isinstance(tensor, np.ndarray | np.generic):
        return NUMPY
    from keras import ops

    return ops
