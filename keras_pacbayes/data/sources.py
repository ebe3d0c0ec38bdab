"""One way to stream rows from arrays, `tf.data`, a `PyDataset` or PyTorch's `DataLoader`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._types import is_data_loader, is_py_dataset, is_tf_dataset
from keras_pacbayes.data import classes, forms, nests
from keras_pacbayes.data.arrays import Batch, Doubles, as_arrays, joined, rows_within
from keras_pacbayes.data.forms import UNKNOWN_FORM, InputForm
from keras_pacbayes.errors import CertificationError

_CHUNK_BYTES = 2**26
_READ_BYTES = 2**23
_BATCH_SIZE = 64
# A generator may never end, which the census finds out.
_MOST_LABELS_READ = 200_000

ENDLESS = (
    "The dataset never ends, so its rows cannot be counted. Pass the examples once each, "
    "without `repeat()`."
)


class Source(abc.ABC):
    """Rows that can be read more than once.

    They are raw, and are counted and compared so. A network needs them `prepared`.
    """

    form: InputForm

    fixed = False
    """Whether every pass is certain to give the same rows in the same order."""

    known_to_end = True

    random = False
    """Whether rows are altered at random. A global seed makes that look the same on each pass."""

    columns: tuple[str, ...] = ()
    """The names of a table's columns. A dataset knows them once it has been read."""

    has_batch_mates = False
    """Whether a dataset that has been read put several rows into one batch."""

    @abc.abstractmethod
    def batches(self) -> Iterator[Batch]: ...

    def as_given(self) -> Iterator[Batch]:
        """The batches before the names of classes become numbers."""
        return self.batches()

    @cached_property
    def labels(self) -> np.ndarray | None:
        """Those that occur, as they were given, if they may be the names of classes."""
        found: set[Any] = set()
        rows, dtype = 0, np.dtype(object)
        for batch in self.as_given():
            if not classes.may_be_names(batch.y):
                return None
            dtype = dtype if classes.is_text(batch.y) else batch.y.dtype
            found.update(batch.y.ravel().tolist())
            rows += batch.size
            if not self.known_to_end and rows > _MOST_LABELS_READ:
                break
        return np.array([*found], dtype)

    def first_rows(self, count: int) -> Batch:
        for batch in _rebatched(self.batches(), lambda _: count):
            return batch
        raise ValueError("`x` is empty. Pass at least one example.")

    def trial_rows(self, count: int) -> Batch:
        """A few prepared rows, with no pass over the data: across arrays, or a dataset's first."""
        return self.prepare(self.first_rows(count))

    def prepare(self, rows: Batch) -> Batch:
        """Some of the rows, as the network takes them."""
        return prepare(rows, self.form)

    def prepared(self) -> Source:
        if not self.form.preprocessing:
            return self
        return _Derived(lambda: map(self.prepare, self.batches_of(_BATCH_SIZE)), UNKNOWN_FORM)

    def filtered(self, keep: Callable[[Batch], np.ndarray]) -> Source:
        """The rows that pass a test of each row alone."""
        return _Derived(lambda: (b.take(keep(b)) for b in self.batches()), self.form, self.fixed)

    def prepared_chunks(self, chunk: Batch) -> Iterator[Batch]:
        """A chunk in order, cut up again since preprocessing can make rows far larger."""
        alone = _Derived(lambda: iter([chunk]), self.form)
        return alone.prepared().chunks() if self.form.preprocessing else alone.batches()

    def chunks(self) -> Iterator[Batch]:
        """The rows in large pieces whose boundaries do not depend on the user's batch size."""
        return _rebatched(self.batches(), lambda batch: rows_within(_CHUNK_BYTES, batch))

    def pieces(self) -> Iterator[Batch]:
        """The rows in pieces small enough to copy freely."""
        return _rebatched(self.batches(), lambda batch: min(rows_within(_READ_BYTES, batch), 4096))

    def batches_of(self, size: int) -> Iterator[Batch]:
        return _rebatched(self.batches(), lambda _: size)


def prepare(rows: Batch, form: InputForm) -> Batch:
    return Batch(*form.preprocessing(*rows)) if form.preprocessing else rows


def is_dataset(data: Any) -> bool:
    return is_tf_dataset(data) or is_py_dataset(data) or is_data_loader(data)


class Given(NamedTuple):
    """Rows in the user's containers. `y` is None for a dataset."""

    x: Any
    y: Any = None
    groups: Any = None

    @classmethod
    def of(cls, x: Any, y: Any = None, groups: Any = None) -> Given:
        """`x` may also be one side of `split(dataset)`."""
        if y is None and isinstance(x, tuple) and len(x) == 2 and is_dataset(x[0]):
            x, y = x
        forms.check_indexes({"x": x, "y": y, "groups": groups})
        return cls(x, y, groups)


def open_source(
    x: Any, y: Any, form: InputForm = UNKNOWN_FORM, needs_labels: bool = True
) -> Source:
    x, y, _ = Given.of(x, y)
    needs_labels = needs_labels and not form.is_language_model
    if not is_dataset(x):
        if y is None and needs_labels and (hasattr(x, "__len__") or x is None):
            raise ValueError(
                "`y` is missing. Pass the inputs and the labels as two arguments, or a dataset "
                "that yields (inputs, labels)."
            )
        return _Arrays(x, y, form)
    if y is not None:
        raise ValueError("`y` must be None when `x` is a dataset, which yields its own labels.")
    return _Dataset(x, form, needs_labels)


class _Arrays(Source):
    fixed = True

    def __init__(self, x: Any, y: Any, form: InputForm) -> None:
        self._given, self.form = as_arrays(x, y, form), form
        self._rows = self._given._replace(y=classes.class_numbers(self._given.y, form.classes))
        self.columns = forms.column_names(form.arranged(x))

    def as_given(self) -> Iterator[Batch]:
        return iter([self._given])

    def batches(self) -> Iterator[Batch]:
        return map(Batch.dense, self._rows.slices(rows_within(_READ_BYTES, self._rows)))

    def trial_rows(self, count: int) -> Batch:
        rows = np.unique(np.linspace(0, self._rows.size - 1, count).astype(int))
        return self.prepare(self._rows.take(rows).dense())


class _Derived(Source):
    def __init__(
        self, batches: Callable[[], Iterator[Batch]], form: InputForm, fixed: bool = False
    ) -> None:
        self._batches, self.form, self.fixed = batches, form, fixed

    def batches(self) -> Iterator[Batch]:
        return (batch for batch in self._batches() if batch.size)


class _Dataset(Source):
    def __init__(self, dataset: Any, form: InputForm, needs_labels: bool) -> None:
        self.form, self._needs_labels = form, needs_labels
        if is_py_dataset(dataset):
            if dataset.num_batches is None:
                raise CertificationError(ENDLESS + " Give the PyDataset a `__len__`.")
            self._elements = lambda: self._items(dataset)
            return
        if is_data_loader(dataset):
            self.known_to_end = hasattr(dataset.dataset, "__len__")
            self._elements = lambda: map(self._as_element, dataset)
            return
        from keras_pacbayes.backend import pipelines

        if pipelines.repeats_forever(dataset):
            raise CertificationError(ENDLESS)
        dataset = pipelines.made_dense(dataset)
        if not pipelines.is_dense(_unpack(dataset.element_spec, needs_labels)):
            raise ValueError(
                "The dataset yields ragged tensors. Pad every row to one fixed length, or use "
                "`padded_batch` with a model that masks the padding."
            )
        self.known_to_end = bool(dataset.cardinality() >= 0)
        self.random = pipelines.alters_at_random(dataset)
        if not pipelines.is_batched(dataset, form):
            dataset = pipelines.in_batches(dataset, _BATCH_SIZE)
        self._elements = lambda: pipelines.elements(dataset)

    def batches(self) -> Iterator[Batch]:
        names = self.form.classes
        # One batch may not show whether numbers are the classes' names or their positions.
        among = self.labels if classes.has_codes(names) else None
        for x, y in self.as_given():
            yield Batch(x, classes.class_numbers(y, names, among) if names else y)

    def as_given(self) -> Iterator[Batch]:
        for element in self._elements():
            if self.form.is_language_model and isinstance(element, tuple) and len(element) == 3:
                element = (element[0], forms.with_padding_marked(*element[1:]))
            x, y = _unpack(element, self._needs_labels)
            leaves = nests.flatten(x)
            if not leaves or getattr(leaves[0], "shape", (1,))[:1] == (0,):
                continue
            batch = as_arrays(x, y, self.form).dense()
            self.columns = forms.column_names(self.form.arranged(x))
            self.has_batch_mates |= batch.size > 1
            if self.form.takes_doubles:  # `predict` rounds arrays to float32, but not a dataset.
                inputs = Batch(batch.x, None)
                marked = inputs.mapped(lambda a: a.view(Doubles) if a.dtype == np.float64 else a)
                batch = batch._replace(x=marked.x)
            yield batch

    def _items(self, dataset: Any) -> Iterator[Any]:
        dataset.on_epoch_begin()
        yield from (self._as_element(dataset[index]) for index in range(dataset.num_batches))
        dataset.on_epoch_end()

    def _as_element(self, item: Any) -> Any:
        """As in Keras, a list stands for the tuple (inputs, labels)."""
        return tuple(item) if self._is_a_pair(item) else item

    def _is_a_pair(self, item: Any) -> bool:
        if not isinstance(item, list) or len(item) not in (2, 3):
            return False
        # Without labels, a list may also hold a model's inputs.
        may_be_inputs = not self._needs_labels and len(item) == len(self.form.row_shapes)
        return not may_be_inputs or isinstance(item[0], list | tuple | dict)


def _unpack(element: Any, needs_labels: bool) -> tuple[Any, Any]:
    if isinstance(element, tuple) and len(element) == 2:
        return element
    if isinstance(element, tuple) and len(element) == 3:
        if not needs_labels:
            return element[:2]
        raise ValueError(
            "The dataset yields three items, and a bound is on the unweighted loss. Yield (inputs, "
            "labels) only; pass groups as `groups=`, and mark padding with `ignore_label`. To "
            "split a language model's rows, split its texts before you tokenize them."
        )
    # Labels inside a dict would be taken for inputs, and hide an overlap.
    if needs_labels or isinstance(element, dict):
        raise ValueError(
            "The dataset must yield (inputs, labels) tuples. Use `as_supervised=True` in "
            "`tfds.load`, or `dataset.map(lambda row: (row['image'], row['label']))`."
        )
    return element, None


def _rebatched(batches: Iterable[Batch], size_for: Callable[[Batch], int]) -> Iterator[Batch]:
    """Batches of `size_for(batch)` rows; shorter ones at the end and where the shape changes."""
    pending: list[Batch] = []
    rows = 0
    for batch in batches:
        if pending and batch.row_shapes != pending[0].row_shapes:
            yield joined(pending)
            pending, rows = [], 0
        size, start = size_for(batch), 0
        while rows + batch.size - start >= size:
            stop = start + size - rows
            whole = joined([*pending, batch.take(slice(start, stop))])
            pending, rows, start = [], 0, stop
            yield whole
        if start < batch.size:
            pending.append(batch.take(slice(start, None)))
            rows += batch.size - start
    if pending:
        yield joined(pending)
