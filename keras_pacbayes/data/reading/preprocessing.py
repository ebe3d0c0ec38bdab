"""Turning raw rows into a keras-hub Task's inputs, as its own `fit` and `predict` do."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.padding_label import PADDING_LABEL


class Preprocessing(abc.ABC):
    """What readers need to know of a Task's preprocessor.

    Args:
        function: the Task's `preprocess_samples`, or None if it has no preprocessor.
        names: those of the network's inputs.
        padding_id: for a causal language model, the token that it pads with.
    """

    def __init__(
        self, function: Callable[..., Any] | None, names: tuple[str, ...], padding_id: int | None
    ) -> None:
        self._function, self._names, self._padding_id = function, names, padding_id

    @property
    def is_language_model(self) -> bool:
        return self._padding_id is not None

    @property
    def has_preprocessor(self) -> bool:
        return self._function is not None

    def is_bypassed(self, x: Nest) -> bool:
        """Whether there is a preprocessor, and `x` has been through it. Only tokens show that."""
        is_tokens = isinstance(x, dict) and len(self._names) > 1 and set(self._names) <= set(x)
        return self.has_preprocessor and is_tokens

    def runs_on(self, x: Nest) -> bool:
        return self.has_preprocessor and not self.is_bypassed(x)

    def __call__(self, x: Nest, y: Nest) -> tuple[Nest, Nest]:
        """On arrays. A language model's padding gets `PADDING_LABEL`."""
        if not self.is_language_model:
            return self.on_batch(x)[0], y
        if (sequence := labelled_sequence(x)) and np.array_equal(sequence[0], y):
            raise ValueError(
                "`y` holds the input tokens themselves, and keras-hub does not shift them. Give "
                "each position its next token, or pass the texts."
            )
        x, y, weights = self.on_batch(x, y)
        return x, y if y is None else with_padding_marked(y, weights)

    @abc.abstractmethod
    def on_batch(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
        """`in_graph`, on arrays."""

    @abc.abstractmethod
    def in_graph(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
        """A batch of TensorFlow tensors, as Keras trains on it. Padding has a weight of 0."""


def labelled_sequence(x: Nest) -> tuple[Tensor, Tensor] | None:
    """The tokens that a language model continues, and their mask."""
    for prefix in ("", "decoder_"):
        if isinstance(x, dict) and {f"{prefix}token_ids", f"{prefix}padding_mask"} <= set(x):
            return x[f"{prefix}token_ids"], x[f"{prefix}padding_mask"]
    return None


def with_padding_marked(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if np.shape(weights) != np.shape(y) or not np.isin(weights, (0, 1)).all():
        raise ValueError(
            "A bound is on the unweighted loss, so a language model's weights may only mask "
            "tokens. Give each label a weight of 0 or 1."
        )
    return np.where(weights, np.asarray(y, np.int64), PADDING_LABEL)
