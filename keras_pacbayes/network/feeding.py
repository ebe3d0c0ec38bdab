"""Handing rows to Keras's `fit` and `predict`, which take fewer forms than the rest of this."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.loaded import is_tf_dataset
from keras_pacbayes.data.reading.arrays import Batch, to_array, to_batch
from keras_pacbayes.data.reading.class_names import is_text
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import is_dataset, prepare


def for_keras(x: Any, form: InputForm) -> Any:
    """Inputs or a dataset. What Keras can take as it is, is left alone."""
    if isinstance(x, keras.utils.PyDataset) and _holds_lists(x[0]):
        return MappedItems(x, functools.partial(_with_arrays, form=form), x.use_multiprocessing)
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
    element = _first_element(dataset) if is_tf_dataset(dataset) else dataset[0]
    parts = (*element[:2],) if isinstance(element, tuple | list) else (element,)
    if element is None or (len(parts) < 2 and not form.is_language_model):
        return None
    if is_tf_dataset(dataset) and any(np.ndim(a) == 0 for a in keras.tree.flatten(parts)):
        raise ValueError("`fit` needs a dataset of batches. Add `.batch(32)` to it.")
    x, y, _ = keras.utils.unpack_x_y_sample_weight(parts)
    return prepare(to_batch(x, y, form).dense(), form)


def _first_element(dataset: Any) -> Any:
    from keras_pacbayes.data.reading import pipelines

    if pipelines.may_share_an_iterator(dataset) or not pipelines.is_dense(dataset.element_spec):
        return None
    return next(dataset.as_numpy_iterator(), None)


def _one_input(rows: Any) -> Any:
    if hasattr(rows, "iloc") or isinstance(rows, list) or is_text(rows):
        return with_text_as_tensors(to_array(rows, "x"))
    return rows


def with_text_as_tensors(arrays: Nest) -> Nest:
    """Keras takes no NumPy array of text."""
    return keras.tree.map_structure(
        lambda leaf: to_tensors(leaf) if is_text(leaf) else leaf, arrays
    )


def _holds_lists(item: Any) -> bool:
    return isinstance(item, tuple | list) and any(isinstance(part, list) for part in item)


def _with_arrays(item: Any, form: InputForm) -> tuple[Any, ...]:
    """A batch that holds lists, as arrays and tuples of arrays."""
    x, *others = item
    batch = to_batch(x, others[0] if others else None, form).dense()
    parts = [part for part in (*batch, *map(np.asarray, others[1:])) if part is not None]
    return keras.tree.lists_to_tuples(with_text_as_tensors(parts))


class MappedItems(keras.utils.PyDataset):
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
