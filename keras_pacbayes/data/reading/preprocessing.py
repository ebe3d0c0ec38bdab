"""Turning raw rows into a keras-hub Task's inputs, as its own `fit` and `predict` do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.lazy_tensorflow import tf
from keras_pacbayes._support.padding_label import PADDING_LABEL
from keras_pacbayes._support.text import first_cause


class Preprocessing:
    """It always runs in a TensorFlow graph, as `predict` does: eager tokenizers differ a little.

    Args:
        function: the Task's `preprocess_samples`, or None if it has no preprocessor.
        names: those of the network's inputs.
        padding_id: for a causal language model, the token that it pads with.
    """

    def __init__(
        self, function: Callable[..., Any] | None, names: tuple[str, ...], padding_id: int | None
    ) -> None:
        self._function, self._names, self._padding_id = function, names, padding_id
        self._graphs: dict[str, Callable[..., Any]] = {}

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
        if (sequence := _labelled_sequence(x)) and np.array_equal(sequence[0], y):
            raise ValueError(
                "`y` holds the input tokens themselves, and keras-hub does not shift them. Give "
                "each position its next token, or pass the texts."
            )
        x, y, weights = self.on_batch(x, y)
        return x, y if y is None else with_padding_marked(y, weights)

    def on_batch(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
        """`in_graph`, on arrays."""
        tensors = named_tensors(x, y, weights)
        specs = keras.tree.map_structure(
            lambda leaf: tf.TensorSpec((None, *leaf.shape[1:]), leaf.dtype), tensors
        )
        if repr(specs) not in self._graphs:
            traced = tf.function(lambda parts: self.in_graph(**parts), autograph=False)
            self._graphs[repr(specs)] = traced.get_concrete_function(specs)
        found = self._graphs[repr(specs)](tensors)
        return keras.tree.map_structure(lambda leaf: None if leaf is None else leaf.numpy(), found)

    def in_graph(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
        """A batch of TensorFlow tensors, as Keras trains on it. Padding has a weight of 0."""
        if not self.is_language_model:
            return (self._preprocessed(x)[0] if self.runs_on(x) else x), y, weights
        if self.runs_on(x):
            if y is not None:
                raise ValueError(
                    "A language model's labels are the next tokens of its own text. Leave `y` "
                    "out, and let a dataset yield the texts alone."
                )
            x, y, is_real = self._preprocessed(x)
        elif y is None:
            return x, None, None
        else:
            is_real = self._is_real(x, y)
        y, real = tf.where(is_real, y, tf.zeros_like(y)), tf.cast(is_real, "float32")
        if weights is None:
            return x, y, real
        return x, y, real * tf.reshape(tf.cast(weights, "float32"), (tf.shape(y)[0], -1))

    def _preprocessed(self, x: Nest) -> tuple[Nest, Nest, Nest]:
        assert self._function is not None
        try:
            parts = keras.utils.unpack_x_y_sample_weight(self._function(x))
        except Exception as error:  # Each layer has its own type for rows that do not suit it.
            rows = keras.tree.map_structure(lambda t: f"{t.dtype.name} {t.shape[1:]}", x)
            raise ValueError(
                f"The Task's preprocessor cannot take rows of {rows}: {first_cause(error)} Pass "
                "what its `predict` takes: one text or image for each row, or for pairs of texts "
                "a tuple of two columns."
            ) from error
        if any(isinstance(leaf, tf.RaggedTensor) for leaf in keras.tree.flatten(parts)):
            raise ValueError(
                "The Task's preprocessor gives rows of different lengths. Give it a "
                "`sequence_length`."
            )
        x, y, weights = parts
        return x, y, None if weights is None else tf.cast(weights, "bool")

    def _is_real(self, x: Nest, y: Tensor) -> Tensor:
        """For labels that came with tokens. The last real input's label may be padding too."""
        labels = tf.cast(y, "int64")
        if (sequence := _labelled_sequence(x)) is None:
            return labels != PADDING_LABEL
        tokens, mask = tf.cast(sequence[0], "int64"), tf.cast(sequence[1], "bool")
        following = tf.pad(tokens[:, 1:], [[0, 0], [0, 1]], constant_values=self._padding_id)
        is_followed = tf.pad(mask[:, 1:], [[0, 0], [0, 1]])
        return (labels != PADDING_LABEL) & mask & (is_followed | (labels != following))


def _labelled_sequence(x: Nest) -> tuple[Tensor, Tensor] | None:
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


def named_tensors(x: Nest, y: Nest, weights: Nest) -> dict[str, Nest]:
    """The arguments of `in_graph`, from arrays. Preprocessors take a pair of texts as a tuple."""

    def convert(leaf: Any) -> Tensor:
        array = np.asarray(leaf)
        is_text = array.dtype.kind in "OSU"
        return tf.constant(array.astype(object), tf.string) if is_text else tf.constant(array)

    given = {
        "x": x,
        "y": y,
        "weights": np.asarray(weights) if isinstance(weights, list) else weights,
    }
    arrays = {name: part for name, part in given.items() if part is not None}
    return keras.tree.map_structure(convert, keras.tree.lists_to_tuples(arrays))
