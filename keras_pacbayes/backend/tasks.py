"""Texts, and keras-hub's Tasks, which are told by class name since it is optional."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._text import first_cause
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import graph
from keras_pacbayes.backend.adapters import base_of
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.tensors import to_dense, to_tensors
from keras_pacbayes.data.classes import PADDING_LABEL
from keras_pacbayes.data.forms import Preprocessing, labelled_sequence


def preprocessor_of(network: keras.Model) -> Any:
    """What a Task's `predict` runs first, and calling it does not. Otherwise None."""
    network = base_of(network)
    return network.preprocessor if graph.is_from_keras_hub(network, "Task") else None


def run_preprocessor(preprocessor: keras.Layer, x: Any) -> Any:
    """As a Task does. Without `y=`, keras-hub would read a pair of texts as inputs and labels."""
    if graph.is_from_keras_hub(preprocessor, "Preprocessor"):
        return preprocessor(x, y=None)
    return preprocessor(x)


def is_language_model(network: keras.Model) -> bool:
    network = base_of(network)
    is_task = graph.is_from_keras_hub(network, "Task")
    return is_task and graph.is_from_keras_hub(getattr(network, "task", network), "CausalLM")


def preprocessing_of(
    network: keras.Model, names: tuple[str, ...], with_preprocessor: bool = True
) -> Preprocessing | None:
    """None where rows reach the network as they are."""
    preprocessor, function, padding_id = preprocessor_of(network), None, None
    if preprocessor is not None and with_preprocessor:
        function = base_of(network).preprocess_samples
    if is_language_model(network):
        padding_id = getattr(getattr(preprocessor, "tokenizer", None), "pad_token_id", None) or 0
    if function is None and padding_id is None:
        return None
    return GraphPreprocessing(function, names, padding_id)


def is_compiled_by_default(network: keras.Model, copy: keras.Model) -> bool:
    """A Task compiles itself when it is made, so a new `copy` shows what it chose."""

    def settings(task: keras.Model) -> Any:
        parts = [getattr(task, name, None) for name in ("optimizer", "loss")]
        return keras.saving.serialize_keras_object(parts)

    return graph.is_from_keras_hub(network, "Task") and settings(network) == settings(copy)


def tokenizer_of(
    network: keras.Model, preprocessing: Preprocessing | None
) -> Callable[[Nest], Nest] | None:
    """A function of rows that hold text, if the network or its Task has a tokenizer."""
    if preprocessing and preprocessing.has_preprocessor:
        return lambda x: preprocessing.on_batch(x)[0]
    vectorizers = [
        layer
        for layer in graph.layers_in(network, keras.layers.TextVectorization)
        if layer.get_vocabulary(include_special_tokens=False)
    ]
    return functools.partial(_vectorized, vectorizers) if vectorizers else None


def _vectorized(vectorizers: Sequence[keras.Layer], x: Nest) -> list[np.ndarray]:
    """Which layer reads which column is not known, so each reads them all."""
    parts = []
    for leaf in keras.tree.flatten(x):
        if leaf.dtype.kind not in "OSU":
            parts.append(leaf)
            continue
        for column in leaf.reshape(len(leaf), -1).T:
            for tokens in (layer(to_tensors(column)) for layer in vectorizers):
                is_ragged = hasattr(tokens, "to_tensor")
                parts.append(np.asarray(tokens.to_tensor() if is_ragged else to_dense(tokens)))
    return parts


class GraphPreprocessing(Preprocessing):
    """It always runs in a TensorFlow graph, as `predict` does: eager tokenizers differ a little."""

    def __init__(
        self, function: Callable[..., Any] | None, names: tuple[str, ...], padding_id: int | None
    ) -> None:
        super().__init__(function, names, padding_id)
        self._graphs: dict[str, Callable[..., Any]] = {}

    def on_batch(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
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
        if (sequence := labelled_sequence(x)) is None:
            return labels != PADDING_LABEL
        tokens, mask = tf.cast(sequence[0], "int64"), tf.cast(sequence[1], "bool")
        following = tf.pad(tokens[:, 1:], [[0, 0], [0, 1]], constant_values=self._padding_id)
        is_followed = tf.pad(mask[:, 1:], [[0, 0], [0, 1]])
        return (labels != PADDING_LABEL) & mask & (is_followed | (labels != following))


def named_tensors(x: Nest, y: Nest, weights: Nest) -> dict[str, Nest]:
    """The arguments of `in_graph`, from arrays. Preprocessors take a pair of texts as a tuple."""

    def convert(leaf: Any) -> Tensor:
        array = np.asarray(leaf)
        is_text = array.dtype.kind in "OSU"
        return tf.constant(array.astype(object), tf.string) if is_text else tf.constant(array)

    weights = np.asarray(weights) if isinstance(weights, list) else weights
    given = {"x": x, "y": y, "weights": weights}
    arrays = {name: part for name, part in given.items() if part is not None}
    return keras.tree.map_structure(convert, keras.tree.lists_to_tuples(arrays))
