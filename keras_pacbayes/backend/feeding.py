"""Handing rows to Keras's `fit` and `predict`, which take fewer forms than we do."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_pacbayes._types import Nest, is_data_loader, is_tf_dataset
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.tasks import named_tensors
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.data.arrays import Batch, to_array, to_batch
from keras_pacbayes.data.classes import is_text
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.sources import is_dataset, prepare

_BATCH_SIZE = 32
_TEXTS_AT_ONCE = 512


def for_keras(x: Any, form: InputForm) -> Any:
    """Inputs or a dataset. What Keras can take as it is, is left alone."""
    item = x[0] if isinstance(x, keras.utils.PyDataset) else None
    if isinstance(item, tuple | list) and any(isinstance(part, list) for part in item):
        return _MappedItems(x, functools.partial(_with_arrays, form=form), x.use_multiprocessing)
    if is_dataset(x):
        return x
    x = form.arranged(x)
    if isinstance(x, dict):
        return {name: _one_input(part) for name, part in x.items()}
    if isinstance(x, tuple | list) and len(x) == len(form.row_shapes):
        return type(x)(part if isinstance(part, list) else _one_input(part) for part in x)
    return x if isinstance(x, list) else _one_input(x)


def peek(dataset: Any, form: InputForm) -> Batch | None:
    """A training dataset's first batch, prepared, if it is dense and reading it takes nothing."""
    if is_tf_dataset(dataset):
        from keras_pacbayes.backend import pipelines  # It loads TensorFlow.

        element = pipelines.first_element(dataset)
    elif is_data_loader(dataset):  # One without a length may be spent by reading it.
        element = next(iter(dataset)) if hasattr(dataset.dataset, "__len__") else None
    else:
        element = dataset[0]
    parts = (*element[:2],) if isinstance(element, tuple | list) else (element,)
    if element is None or (len(parts) < 2 and not form.is_language_model):
        return None
    if is_tf_dataset(dataset) and any(np.ndim(a) == 0 for a in keras.tree.flatten(parts)):
        raise ValueError("`fit` needs a dataset of batches. Add `.batch(32)` to it.")
    x, y, _ = keras.utils.unpack_x_y_sample_weight(parts)
    return prepare(to_batch(x, y, form).dense(), form)


def with_text_as_tensors(arrays: Nest) -> Nest:
    """Keras takes no NumPy array of text."""
    return keras.tree.map_structure(
        lambda leaf: to_tensors(leaf) if is_text(leaf) else leaf, arrays
    )


def preprocess_arguments(given: dict[str, Any], form: InputForm, trains: bool = False) -> None:
    """Replaces the data among the arguments of `fit`, `evaluate` or `predict` with datasets."""
    rows = (given.get("x"), given.pop("y", None), given.pop("sample_weight", None))
    size = given.pop("batch_size", None)
    if not trains:
        given["x"] = preprocessed(*rows, form, size)
        return
    validation, share = given.get("validation_data"), given.pop("validation_split", None)
    if validation is None and share:
        rows, validation = _split_off(rows, share, form)
    given["x"] = preprocessed(*rows, form, size, shuffle=bool(given.get("shuffle", True)))
    given["shuffle"] = False
    if validation is not None:
        size = given.pop("validation_batch_size", None) or size
        given["validation_data"] = preprocessed(*parts_of(validation), form, size)


def parts_of(data: Any) -> tuple[Any, Any, Any]:
    """Inputs, labels and weights. A list of texts is the inputs alone."""
    is_parts = isinstance(data, tuple | list) and not isinstance(data[0], str | bytes)
    return keras.utils.unpack_x_y_sample_weight(data if is_parts else (data,))


def preprocessed(
    x: Any, y: Any, weights: Any, form: InputForm, batch_size: int | None, shuffle: bool = False
) -> Any:
    """A dataset of what the network takes."""
    preprocessing = form.preprocessing
    assert preprocessing is not None
    if _is_stream(x) and (y is not None or weights is not None):
        raise ValueError("With a dataset as `x`, leave out `y` and `sample_weight`.")

    def of_item(item: Any) -> tuple[Any, ...]:
        return _packed(preprocessed_batch(*parts_of(item), form))

    if inspect.isgenerator(x):
        return (of_item(item) for item in x)
    if isinstance(x, keras.utils.PyDataset):
        return _MappedItems(x, of_item, may_fork=False)  # Graphs do not fork.
    if is_tf_dataset(x):
        return x.map(lambda *parts: _packed(preprocessing.in_graph(*parts))).prefetch(1)
    rows = to_batch(x, y, form).dense()
    tensors = named_tensors(*rows, weights)
    # Tokens are small, and a tokenizer in the dataset would take seconds to start in each epoch.
    if is_text := all(leaf.dtype == tf.string for leaf in keras.tree.flatten(tensors["x"])):
        pieces = []
        for start in range(0, rows.size, _TEXTS_AT_ONCE):
            piece = operator.itemgetter(slice(start, start + _TEXTS_AT_ONCE))
            texts = keras.tree.map_structure(piece, tensors)
            pieces.append(_packed(preprocessing.on_batch(**texts)))
        tensors = keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *pieces)
    dataset = tf.data.Dataset.from_tensor_slices(tensors)
    batches = (dataset.shuffle(rows.size) if shuffle else dataset).batch(batch_size or _BATCH_SIZE)
    if is_text:
        return batches
    return batches.map(lambda parts: _packed(preprocessing.in_graph(**parts))).prefetch(1)


def preprocessed_batch(x: Any, y: Any, weights: Any, form: InputForm) -> tuple[Any, Any, Any]:
    if form.preprocessing is None:
        return x, y, weights
    return form.preprocessing.on_batch(*to_batch(x, y, form).dense(), weights)


class _MappedItems(keras.utils.PyDataset):
    def __init__(
        self, dataset: keras.utils.PyDataset, function: Callable[[Any], Any], may_fork: bool
    ) -> None:
        super().__init__(dataset.workers, may_fork, dataset.max_queue_size)
        self._dataset, self._function = dataset, function

    @property
    def num_batches(self) -> int | None:
        return self._dataset.num_batches

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self._function(self._dataset[index])

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()


def _one_input(rows: Any) -> Any:
    if hasattr(rows, "iloc") or isinstance(rows, list) or is_text(rows):
        return with_text_as_tensors(to_array(rows, "x"))
    return rows


def _with_arrays(item: Any, form: InputForm) -> tuple[Any, ...]:
    """A batch that holds lists, as arrays and tuples of arrays."""
    x, *others = item
    batch = to_batch(x, others[0] if others else None, form).dense()
    parts = [part for part in (*batch, *map(np.asarray, others[1:])) if part is not None]
    return keras.tree.lists_to_tuples(with_text_as_tensors(parts))


def _is_stream(x: Any) -> bool:
    return is_dataset(x) or inspect.isgenerator(x)


def _packed(parts: tuple[Any, Any, Any]) -> tuple[Any, ...]:
    return tuple(part for part in parts if part is not None)


def _split_off(rows: tuple[Any, Any, Any], share: float, form: InputForm) -> tuple[Any, Any]:
    """As in Keras, the last rows validate."""
    x, y, weights = rows
    if _is_stream(x):
        raise ValueError("`validation_split` needs arrays. Pass a dataset as `validation_data`.")
    batch = to_batch(x, y, form)
    cut = math.floor(batch.size * (1 - share))
    if not 0 < cut < batch.size:
        raise ValueError(
            f"`validation_split={share}` leaves one side of the {batch.size:,} rows empty. Change "
            "it, or pass `validation_data`."
        )
    first, second = (
        (*batch.take(part), None if weights is None else np.asarray(weights)[part])
        for part in (slice(cut), slice(cut, None))
    )
    return first, second
