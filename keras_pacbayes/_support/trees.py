"""Nests of lists, tuples and dicts, in the order that `keras.tree` gives them, without Keras."""

from collections.abc import Callable, Iterable
from typing import Any

import optree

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
