"""One way to stream rows from arrays, `tf.data.Dataset` and `keras.utils.PyDataset`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _internals
from keras_pacbayes._tensorflow import is_tf_dataset, tf
from keras_pacbayes.data.arrays import Batch, to_batch
from keras_pacbayes.errors import CertificationError

_CHUNK_BYTES = 2**26
_READ_BYTES = 2**23

_RANDOM_OPERATIONS = (
    "RandomUniform",
    "RandomStandardNormal",
    "TruncatedNormal",
    "SampleDistortedBoundingBox",
)

ENDLESS = (
    "The dataset never ends, so its rows cannot be counted. Pass the examples once each, "
    "without `repeat()`."
)


class Source(abc.ABC):
    """Rows that can be read more than once."""

    fixed = False
    """Whether every pass is certain to give the same rows in the same order."""

    known_to_end = True

    random = False
    """Whether rows are altered at random. A global seed makes that look the same on each pass."""

    @abc.abstractmethod
    def batches(self) -> Iterator[Batch]: ...

    def first_rows(self, count: int) -> Batch:
        for batch in _rebatched(self.batches(), lambda _: count):
            return batch
        raise ValueError("`x` is empty. Pass at least one example.")

    def chunks(self) -> Iterator[Batch]:
        """The rows in large pieces whose boundaries do not depend on the user's batch size."""
        return _rebatched(self.batches(), lambda batch: _rows_within(_CHUNK_BYTES, batch))

    def pieces(self) -> Iterator[Batch]:
        """The rows in pieces small enough to copy freely."""
        return _rebatched(self.batches(), lambda batch: min(_rows_within(_READ_BYTES, batch), 4096))

    def batches_of(self, size: int) -> Iterator[Batch]:
        return _rebatched(self.batches(), lambda _: size)


def is_dataset(data: Any) -> bool:
    return is_tf_dataset(data) or isinstance(data, keras.utils.PyDataset)


def open_source(x: Any, y: Any, needs_labels: bool = True) -> Source:
    if y is None and isinstance(x, tuple) and len(x) == 2 and is_dataset(x[0]):
        x, y = x  # One side of `split(dataset)`.
    if not is_dataset(x):
        if y is None and needs_labels and (hasattr(x, "__len__") or x is None):
            raise ValueError(
                "`y` is missing. Pass the inputs and the labels as two arguments, or a dataset "
                "that yields (inputs, labels)."
            )
        return _Arrays(to_batch(x, y))
    if y is not None:
        raise ValueError("`y` must be None when `x` is a dataset, which yields its own labels.")
    if is_tf_dataset(x):
        return _TfData(x, needs_labels)
    return _PyDataset(x, needs_labels)


def peek(dataset: Any) -> Batch | None:
    """The first batch of a training dataset, where it is dense and reading it takes nothing."""
    if is_tf_dataset(dataset):
        dense = all(type(s) is tf.TensorSpec for s in keras.tree.flatten(dataset.element_spec))
        # A generator function may hand out one shared iterator, whose first batch would be lost.
        generated = any(
            kind == "FlatMap" and stage.cardinality() == tf.data.UNKNOWN_CARDINALITY
            for kind, stage in _internals.pipeline_stages(dataset)
        )
        element = next(dataset.as_numpy_iterator(), None) if dense and not generated else None
    else:
        element = dataset[0]
    if not isinstance(element, tuple) or len(element) < 2:
        return None
    if any(np.ndim(leaf) == 0 for leaf in keras.tree.flatten(element[:2])):
        raise ValueError("`fit` needs a dataset of batches. Add `.batch(32)` to it.")
    return to_batch(element[0], element[1])


class _Arrays(Source):
    fixed = True

    def __init__(self, rows: Batch) -> None:
        self._rows = rows

    def batches(self) -> Iterator[Batch]:
        step = _rows_within(_READ_BYTES, self._rows)
        for start in range(0, self._rows.size, step):
            yield self._rows.take(slice(start, start + step))


class Filtered(Source):
    """The rows of another source that pass a test of each row alone."""

    def __init__(self, source: Source, keep: Callable[[Batch], np.ndarray]) -> None:
        self._source, self._keep, self.fixed = source, keep, source.fixed

    def batches(self) -> Iterator[Batch]:
        kept = (batch.take(self._keep(batch)) for batch in self._source.batches())
        return (batch for batch in kept if batch.size)


class _TfData(Source):
    def __init__(self, dataset: tf.data.Dataset, needs_labels: bool) -> None:
        if _repeats_forever(dataset):
            raise CertificationError(ENDLESS)
        specs = keras.tree.flatten(_unpack(dataset.element_spec, needs_labels))
        if not all(spec is None or type(spec) is tf.TensorSpec for spec in specs):
            raise ValueError(
                "The dataset yields ragged or sparse tensors. Make them dense, for example with "
                "`padded_batch`."
            )
        self.known_to_end = bool(dataset.cardinality() >= 0)
        self.random = _alters_at_random(dataset)
        self._needs_labels = needs_labels
        self._dataset = dataset if _is_batched(dataset) else _batched(dataset)

    def batches(self) -> Iterator[Batch]:
        try:
            yield from _converted(self._dataset.as_numpy_iterator(), self._needs_labels)
        except tf.errors.InvalidArgumentError as error:
            if "batch" not in error.message.partition("\n")[0].lower():
                raise
            raise ValueError(
                "The dataset batches elements of different shapes. Pad them; or if they are "
                "batches already, as those of `split` are, use `rebatch` or `unbatch`."
            ) from error


class _PyDataset(Source):
    def __init__(self, dataset: keras.utils.PyDataset, needs_labels: bool) -> None:
        if dataset.num_batches is None:
            raise CertificationError(ENDLESS + " Give the PyDataset a `__len__`.")
        self._dataset = dataset
        self._needs_labels = needs_labels

    def batches(self) -> Iterator[Batch]:
        self._dataset.on_epoch_begin()
        items = (self._dataset[index] for index in range(self._dataset.num_batches))
        yield from _converted(items, self._needs_labels)
        self._dataset.on_epoch_end()


def _unpack(element: Any, needs_labels: bool) -> tuple[Any, Any]:
    if isinstance(element, tuple) and len(element) == 2:
        return element
    if isinstance(element, tuple) and len(element) == 3:
        if not needs_labels:
            return element[:2]
        raise ValueError(
            "The dataset yields three items, and a bound is on the unweighted loss. Yield (inputs, "
            "labels) only; pass groups as `groups=`, and mark padding with `ignore_label`."
        )
    # Labels inside a dict would be taken for inputs, and hide an overlap.
    if needs_labels or isinstance(element, dict):
        raise ValueError(
            "The dataset must yield (inputs, labels) tuples. Use `as_supervised=True` in "
            "`tfds.load`, or `dataset.map(lambda row: (row['image'], row['label']))`."
        )
    return element, None


def _converted(elements: Iterable[Any], needs_labels: bool) -> Iterator[Batch]:
    for element in elements:
        x, y = _unpack(element, needs_labels)
        if getattr(keras.tree.flatten(x)[0], "shape", (1,))[:1] != (0,):
            yield to_batch(x, y)


def _repeats_forever(dataset: tf.data.Dataset) -> bool:
    # A filter after `repeat()` turns an infinite cardinality into an unknown one.
    for kind, stage in _internals.pipeline_stages(dataset):
        cardinality = stage.cardinality()
        if cardinality != tf.data.UNKNOWN_CARDINALITY:
            return bool(cardinality == tf.data.INFINITE_CARDINALITY)
        if kind.startswith(("Take", "Zip")):
            return False
    return False


def _alters_at_random(dataset: tf.data.Dataset) -> bool:
    for kind, stage in _internals.pipeline_stages(dataset):
        if kind in ("Cache", "Snapshot"):
            return False
        if any(op.startswith(_RANDOM_OPERATIONS) for op in _internals.stage_operations(stage)):
            return True
    return False


def _is_batched(dataset: tf.data.Dataset) -> bool:
    shapes = [spec.shape for spec in keras.tree.flatten(dataset.element_spec)]
    leading = {shape[0] if shape.rank else -1 for shape in shapes if shape.rank is not None}
    if -1 in leading or len(leading - {None}) > 1:
        return False
    for kind, _ in _internals.pipeline_stages(dataset):
        if "batch" in kind.lower():
            return kind != "Unbatch"
    return leading <= {None}


def _batched(dataset: tf.data.Dataset) -> tf.data.Dataset:
    specs = keras.tree.flatten(dataset.element_spec)
    return dataset.batch(64 if all(spec.shape.is_fully_defined() for spec in specs) else 1)


def _rows_within(size_in_bytes: int, batch: Batch) -> int:
    # Counted from the inputs' shape alone, so that a cast or a label format changes nothing.
    values = sum(leaf[0].size if leaf.ndim > 1 else 1 for leaf in keras.tree.flatten(batch.x))
    return int(np.clip(size_in_bytes // (4 * max(values, 1)), 1, 2**17))


def _row_shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [leaf.shape[1:] for leaf in keras.tree.flatten((*batch,)) if leaf is not None]


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return Batch(
        *keras.tree.map_structure(
            lambda *parts: None if parts[0] is None else np.concatenate(parts),
            *[(*batch,) for batch in batches],
        )
    )


def _rebatched(batches: Iterable[Batch], size_for: Callable[[Batch], int]) -> Iterator[Batch]:
    """Batches of `size_for(batch)` rows; shorter ones at the end and where the shape changes."""
    pending: list[Batch] = []
    rows = 0
    for batch in batches:
        if pending and _row_shapes(batch) != _row_shapes(pending[0]):
            yield _joined(pending)
            pending, rows = [], 0
        size, start = size_for(batch), 0
        while rows + batch.size - start >= size:
            stop = start + size - rows
            whole = _joined([*pending, batch.take(slice(start, stop))])
            pending, rows, start = [], 0, stop
            yield whole
        if start < batch.size:
            pending.append(batch.take(slice(start, None)))
            rows += batch.size - start
    if pending:
        yield _joined(pending)
