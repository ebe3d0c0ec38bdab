"""Counting a data set: its rows, its independent examples, its classes, and rows to probe with."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import rel_entr

from keras_pacbayes._types import Nest
from keras_pacbayes.data import fingerprints, nests
from keras_pacbayes.data.arrays import Batch, joined, rows_within
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.sources import ENDLESS, Source
from keras_pacbayes.errors import CertificationError

NO_CLASS = -1

# Whole numbers beyond this are measurements, not classes.
_MOST_CLASSES = 30_000
_FALSE_ALARM = 1e-5

_BYTES_PER_SHAPE = 2**24
_FEWEST_ROWS, _MOST_PROBES = 16, 128
_MOST_SHAPES = 16

COPIES, NATURAL, UNKNOWN = "copies", "natural", "unknown"
DUPLICATES = (COPIES, NATURAL)
"""What a user can declare repeated inputs to be."""

LabelReader = Callable[[Nest], Nest]
"""Checks a batch's labels and returns them in one canonical format."""

RowCheck = Callable[[Batch, int], None]
"""Raises if a batch has rows that cannot be used. It is also given the number of its first row."""

_CHANGING_ROWS = (
    "The dataset yields different rows on each pass, so they are not one fixed sample. Remove "
    "augmentation and any `drop_remainder=True` or `take` after a shuffle, and pass the original "
    "rows. Training may still use them."
)

# Only a generator's length is unknown. It counts as endless after this many rows in all, or
# once it has gone through the same rows this many times.
_MOST_ROWS = 5_000_000
_MOST_ROUNDS = 200
_FIRST_CHECK = 20_000
_TOKENIZED_AT_ONCE = 512


@dataclass(frozen=True)
class Census:
    """One entry per row in each array, in the order of the first pass.

    Attributes:
        inputs: fingerprints of the inputs.
        taken: the same, but of the tokens where the network has a tokenizer.
        rounded: fingerprints of the inputs cast to float16.
        coarse: the same for bfloat16.
        unordered: fingerprints of the inputs' values in any order.
        keys: fingerprints of the inputs and labels together.
        magnitudes: largest absolute input values.
        classes: the rows' classes, where the labels are such.
        columns: the names of a table's columns.
        probes: a few distinct raw rows from across the data, in one batch for each shape.
        groups: fingerprints of the group ids, if any were given.
        group_keys: the same, however the ids are spelt.
        ordered: whether every pass gives the rows in this order.
        one_shape: whether all rows have inputs of the same shape.
    """

    inputs: np.ndarray
    taken: np.ndarray
    rounded: np.ndarray
    coarse: np.ndarray
    unordered: np.ndarray
    keys: np.ndarray
    magnitudes: np.ndarray
    classes: np.ndarray
    layout: str
    columns: tuple[str, ...]
    probes: tuple[Batch, ...]
    groups: np.ndarray | None = None
    group_keys: np.ndarray | None = None
    ordered: bool = True
    one_shape: bool = True

    @property
    def rows(self) -> int:
        return len(self.inputs)

    @property
    def digest(self) -> str:
        """Identifies the rows, their labels and their groups, in any order."""
        keys = self.keys if self.groups is None else fingerprints.combine(self.keys, self.groups)
        return hashlib.sha256(np.sort(keys).astype("<u8").tobytes()).hexdigest()

    def require_one_order(self, why: str) -> None:
        if not self.ordered:
            raise CertificationError(
                f"{why}, but the dataset's order changes on each pass. Pass the dataset without "
                "its shuffle."
            )

    def subset(self, kept: np.ndarray) -> "Census":
        arrays = {k: v[kept] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def class_counts(self) -> dict[int, float]:
        units = numbered(self.inputs) if self.groups is None else self.declared_units()
        return effective_counts(self.classes, units)

    def declared_units(self) -> np.ndarray:
        """Numbers the groups from 0, or the rows where there are no groups."""
        return np.arange(self.rows) if self.groups is None else numbered(self.groups)

    def joined_by(self, prints: np.ndarray) -> np.ndarray:
        """`declared_units`, but those that share one of the rows' `prints` become one."""
        if self.groups is None:
            return numbered(prints)
        declared = self.declared_units()
        inputs = numbered(prints) + declared.max() + 1
        nodes = int(inputs.max()) + 1
        links = coo_array((np.ones(self.rows), (declared, inputs)), shape=(nodes, nodes))
        return numbered(connected_components(links, directed=False)[1][declared])


def no_labels(y: Nest) -> None:
    return None


def take_census(
    source: Source, read_labels: LabelReader, groups: Any = None, check: RowCheck | None = None
) -> Census:
    """Reads a dataset twice, to see that it is one fixed set of rows, and arrays once."""
    group_prints = None if groups is None else fingerprints.of_groups(groups)
    if source.random:
        raise CertificationError(_CHANGING_ROWS)
    census = _scan(source, read_labels, check)
    if not source.fixed:
        pieces = _exactly(source.pieces(), census.rows)
        again = np.concatenate([_keys(batch, read_labels) for batch in pieces])
        if not np.array_equal(np.sort(again), np.sort(census.keys)):
            raise CertificationError(_CHANGING_ROWS)
        census = replace(census, ordered=np.array_equal(again, census.keys))
    if group_prints is None:
        return census
    if len(group_prints) != census.rows:
        raise ValueError(
            f"`groups` has {len(group_prints)} ids for {census.rows} rows. Pass one id per row."
        )
    census.require_one_order("`groups` is matched to rows by position")
    return replace(census, groups=group_prints, group_keys=fingerprints.of_group_keys(groups))


def reread(
    source: Source, census: Census, read_labels: LabelReader
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Streams the rows again, with their positions in `census`, or fails if they changed."""
    by_key = np.argsort(census.keys)
    copies_met = np.zeros(census.rows + 1, np.int64)
    start = 0
    for chunk in _exactly(source.chunks(), census.rows):
        positions = np.arange(start, start + chunk.size)
        start += chunk.size
        if not source.fixed:
            keys = _keys(chunk, read_labels)
            if not census.ordered:
                found = np.searchsorted(census.keys, keys, sorter=by_key)
                slots = found + copies_met[found] + _earlier_equals(found)
                np.add.at(copies_met, found, 1)
                # A surplus row gets another key's slot or none, so no position is given twice.
                positions = by_key[slots[slots < census.rows]]
            if not np.array_equal(census.keys[positions], keys):
                raise CertificationError(_CHANGING_ROWS)
        yield chunk, positions


class Shift(NamedTuple):
    """A class, with its share of the earlier sample and of the new one."""

    label: int
    before: float
    now: float


def effective_counts(classes: np.ndarray, units: np.ndarray) -> dict[int, float]:
    """Rows by class, scaled down to as many independent ones as their groups are worth."""
    if (classes == NO_CLASS).any():
        return {}
    sizes = np.bincount(units).astype(np.float64)
    worth = sizes.sum() / np.square(sizes).sum()
    labels, counts = np.unique(classes, return_counts=True)
    return dict(zip(labels.tolist(), (worth * counts).tolist(), strict=True))


def largest_shift(before: Mapping[int, float], now: Mapping[int, float]) -> Shift | None:
    """The class whose two shares differ most, if no random split would give that."""
    if not before or not now:
        return None
    labels = sorted({*before, *now})
    counts = np.array([[sample.get(label, 0) for label in labels] for sample in (before, now)])
    totals = counts.sum(axis=1, keepdims=True)
    shares, pooled = counts / totals, counts.sum(axis=0) / totals.sum()
    # Chernoff's bound: the chance of so uneven a division is about exp(-surprise) at most.
    divergences = rel_entr(shares, pooled) + rel_entr(1 - shares, 1 - pooled)
    surprises = (totals * divergences).sum(axis=0)
    worst = int(np.argmax(surprises))
    if surprises[worst] < math.log(2 * len(labels) / _FALSE_ALARM):
        return None
    return Shift(labels[worst], *shares[:, worst].tolist())


class Probes:
    """For each shape of row, keeps those with the lowest fingerprints.

    They are a random choice among the distinct inputs, however the rows are sorted.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[np.ndarray, Batch]] = {}
        self._input_shapes: set[Hashable] = set()

    @property
    def one_shape(self) -> bool:
        return len(self._input_shapes) == 1

    def add(self, rows: Batch, prints: np.ndarray) -> None:
        self._input_shapes.add(Batch(rows.x, None).row_shapes)
        count = int(np.clip(rows_within(_BYTES_PER_SHAPE, rows), _FEWEST_ROWS, _MOST_PROBES))
        shape = rows.row_shapes
        prints, rows = _lowest(prints, rows, count)
        if shape in self._kept:
            earlier_prints, earlier_rows = self._kept[shape]
            together = np.concatenate([earlier_prints, prints]), joined([earlier_rows, rows])
            prints, rows = _lowest(*together, count)
        self._kept[shape] = (prints, rows)
        if len(self._kept) > _MOST_SHAPES:
            del self._kept[max(self._kept, key=self._rank)]

    def batches(self) -> tuple[Batch, ...]:
        """One for each shape, the largest first."""
        return tuple(self._kept[shape][1] for shape in sorted(self._kept, key=self._rank))

    def _rank(self, shape: Hashable) -> tuple[int, int]:
        prints, _ = self._kept[shape]
        return -len(prints), int(prints[0])


def numbered(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values from 0, in order of first appearance."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _scan(source: Source, read_labels: LabelReader, check: RowCheck | None) -> Census:
    parts: list[dict[str, np.ndarray]] = []
    rows, next_check, probes = 0, _FIRST_CHECK, Probes()
    for batch in source.pieces():
        if check:
            check(batch, rows)
        parts.append(_described(batch, read_labels, source.form))
        probes.add(batch, parts[-1]["inputs"])
        rows += batch.size
        if not source.known_to_end and rows >= next_check:
            _reject_endless(np.concatenate([part["keys"] for part in parts]))
            next_check = min(2 * rows, _MOST_ROWS)
    if not parts:
        raise ValueError("`x` is empty. Pass at least one example.")
    arrays: dict[str, Any] = {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
    return Census(
        **arrays,
        layout=fingerprints.layout(probes.batches()[0].x),
        columns=source.columns,
        probes=probes.batches(),
        one_shape=probes.one_shape,
    )


def _described(batch: Batch, read_labels: LabelReader, form: InputForm) -> dict[str, np.ndarray]:
    """The batch's part of each of the arrays of a `Census`."""
    taken = inputs = fingerprints.of_rows(batch.x)
    if form.tokenizer and any(leaf.dtype.kind in "OSU" for leaf in nests.flatten(batch.x)):
        tokens = (form.tokenizer(part.x) for part in batch.slices(_TOKENIZED_AT_ONCE))
        taken = np.concatenate([fingerprints.of_rows(part) for part in tokens])
    rounded, coarse = (fingerprints.of_rows(batch.x, cast) for cast in fingerprints.HALF_PRECISIONS)
    return {
        "inputs": inputs,
        "taken": taken,
        "rounded": rounded,
        "coarse": coarse,
        "unordered": fingerprints.of_values(batch.x),
        "keys": _keys(batch, read_labels, inputs),
        "magnitudes": fingerprints.magnitudes(batch.x),
        "classes": _classes_of(batch.y, batch.size),
    }


def _classes_of(y: Nest, rows: int) -> np.ndarray:
    """Each row's class, from numbers or one-hot rows. `NO_CLASS` for any other kind of label."""
    unknown = np.full(rows, NO_CLASS, np.int32)
    labels, *others = nests.flatten(y) or [None]
    if others or labels is None or labels.dtype.kind not in "biuf" or labels.ndim > 2:
        return unknown
    labels = labels.reshape(rows, -1)
    if labels.shape[1] > 1:
        is_one_hot = ((labels == 1).sum(axis=1) == 1) & (np.count_nonzero(labels, axis=1) == 1)
        return np.where(is_one_hot, labels.argmax(axis=1), unknown).astype(np.int32)
    numbers = labels[:, 0].astype(np.float64)
    is_class = (numbers >= 0) & (numbers < _MOST_CLASSES) & (numbers == np.floor(numbers))
    return np.where(is_class, numbers, unknown).astype(np.int32)


def _reject_endless(keys: np.ndarray) -> None:
    if len(keys) >= min(_MOST_ROWS, _MOST_ROUNDS * len(np.unique(keys))):
        raise CertificationError(
            f"{ENDLESS} It was still going after {len(keys):,} rows. If it does end, declare its "
            "length with `dataset.apply(tf.data.experimental.assert_cardinality(length))`."
        )


def _keys(batch: Batch, read_labels: LabelReader, inputs: np.ndarray | None = None) -> np.ndarray:
    inputs = fingerprints.of_rows(batch.x) if inputs is None else inputs
    labels = None if batch.y is None else read_labels(batch.y)
    return inputs if labels is None else fingerprints.combine(inputs, fingerprints.of_rows(labels))


def _exactly(batches: Iterator[Batch], rows: int) -> Iterator[Batch]:
    """Fails as soon as there are more rows than that, or at the end if there were fewer."""
    for batch in batches:
        rows -= batch.size
        if rows < 0:
            break
        yield batch
    if rows:
        raise CertificationError(_CHANGING_ROWS)


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    ranks = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks[np.argsort(order)]


def _lowest(prints: np.ndarray, rows: Batch, count: int) -> tuple[np.ndarray, Batch]:
    distinct, positions = np.unique(prints, return_index=True)
    return distinct[:count], rows.take(positions[:count])
