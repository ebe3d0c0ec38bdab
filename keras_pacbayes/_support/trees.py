"""Nests of lists, tuples and dicts, in the order that `keras.tree` gives them, without Keras."""

from collections.abc import Callable
from typing import Any

import optree

# Keras registers its back ends' own containers under its name.
_LIKE_KERAS: dict[str, Any] = {"none_is_leaf": True, "namespace": "keras"}


def flatten(nest: Any) -> list[Any]:
    return optree.tree_leaves(nest, **_LIKE_KERAS)


def map_structure(function: Callable[..., Any], *nests: Any) -> Any:
    return optree.tree_map(function, *nests, **_LIKE_KERAS)


def is_nested(nest: Any) -> bool:
    return not optree.tree_is_leaf(nest, **_LIKE_KERAS)
