"""64-bit fingerprints of rows and group ids. Saved models hold them, so they must not change.

A row's fingerprint ignores its dtype, its shape and zeros at its end, so a row is recognised after
a cast, a reshape or different padding. A collision can only cause a refusal or a smaller n.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._types import Nest
from keras_pacbayes.data import classes, nests
from keras_pacbayes.data.arrays import Batch

HALF_PRECISIONS = ("float16", "bfloat16")

KEYED = "a dict with keys"

_EXACT_IN_FLOAT32 = 2**24
_NOT_NUMBERS = "OSUMm"

_FILLS_TRIED = 3

# A word or mark that rows begin or end with seldom comes twice in a row. Padding often does.
_SHARE_OF_LONG_RUNS = 0.2


def of_rows(arrays: Nest, cast: Any = None) -> np.ndarray:
    """One fingerprint per row, after a cast to one of `HALF_PRECISIONS` if that is given."""
    return functools.reduce(combine, (_of_leaf(leaf, cast) for leaf in nests.flatten(arrays)))


def of_values(arrays: Nest) -> np.ndarray:
    """One fingerprint per row that ignores the order of its values, and a run of one at its end.

    It recognises a row whose columns, channels or inputs were reordered, or whose padding moved.
    """
    leaves = nests.flatten(arrays)
    total = np.zeros(len(leaves[0]), np.uint64)
    for leaf in leaves:
        flat = leaf.reshape(len(leaf), -1)
        if not flat.size:
            continue
        mixed = _mixed(flat)
        run = np.argmax(mixed[:, ::-1] != mixed[:, -1:], axis=1).astype(np.uint64)
        total += mixed.sum(axis=1, dtype=np.uint64)
        total -= np.where(run > 1, run * mixed[:, -1], np.uint64(0))
    return total


def combine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first * np.uint64(0x9E3779B97F4A7C15) + second


def of_groups(groups: Any) -> np.ndarray:
    """One fingerprint per id, of one of the ways in which these rows spell it."""
    names, places = _group_names(groups)
    chosen: dict[str, str] = {}
    keys = list(map(classes.canonical, names))
    for name, key in sorted(zip(names, keys, strict=True)):
        chosen.setdefault(key, name)
    return _hashed(chosen[key].encode() for key in keys)[places]


def of_group_keys(groups: Any) -> np.ndarray:
    """The same for every spelling, so that an id is recognised in other rows too."""
    names, places = _group_names(groups)
    return _hashed(classes.canonical(name).encode() for name in names)[places]


def layout(arrays: Nest) -> str:
    """How a row's parts are arranged. Fingerprints compare only within one layout."""
    leaves = nests.flatten(arrays)
    if isinstance(arrays, dict) and len(leaves) > 1:
        return f"{KEYED} {sorted(map(str, arrays))}"
    return "one array" if len(leaves) == 1 else f"a list of {len(leaves)} arrays"


def magnitudes(arrays: Nest) -> np.ndarray:
    """Each row's largest absolute value, which shows when data were rescaled."""
    leaves = nests.flatten(arrays)
    largest = np.zeros(len(leaves[0]), np.float32)
    for leaf in leaves:
        if leaf.dtype.kind not in _NOT_NUMBERS:
            flat = leaf.reshape(len(leaf), -1).astype(np.float32, copy=False)
            largest = np.maximum(largest, np.fmax.reduce(np.abs(flat), axis=1, initial=0))
    return largest


class PaddedRow(NamedTuple):
    """One row, of whose positions along `axis` the last or first `length` are padding.

    Attributes:
        leaves: the flat positions of the inputs that have that axis, such as tokens and their mask.
    """

    x: Nest
    leaves: tuple[int, ...]
    axis: int
    at_end: bool
    length: int

    @property
    def width(self) -> int:
        return nests.flatten(self.x)[self.leaves[0]].shape[self.axis]

    def with_padding(self, length: int) -> Nest:
        positions = np.minimum(np.arange(self.width - self.length + length), self.width - 1)
        if not self.at_end:
            positions = (self.width - 1 - positions)[::-1]
        parts = [
            np.take(leaf, positions, self.axis) if number in self.leaves else leaf
            for number, leaf in enumerate(nests.flatten(self.x))
        ]
        return nests.pack_sequence_as(self.x, parts)


def padded_rows(batches: Sequence[Batch]) -> Iterator[PaddedRow]:
    """The most padded row of each batch, for each axis whose length differs between the batches.

    Of a single batch, the first axis of a row is searched.
    """
    for leaves, axis in _varying_axes(batches):
        prints = [_position_prints(batch, leaves, axis) for batch in batches]
        zero = of_rows([np.zeros((1, 1))] * len(leaves))[0]
        for at_end in (True, False):
            oriented = prints if at_end else [each[:, ::-1] for each in prints]
            for batch, lengths in zip(batches, _padding_lengths(oriented, zero), strict=False):
                row = int(np.argmax(lengths))
                if lengths[row]:
                    yield PaddedRow(batch.take([row]).x, leaves, axis, at_end, int(lengths[row]))


def _of_leaf(leaf: np.ndarray, cast: Any) -> np.ndarray:
    flat = leaf.reshape(len(leaf), -1)
    if flat.dtype.kind in _NOT_NUMBERS:
        return _hashed(b"\0".join(map(_utf8, row)).rstrip(b"\0") for row in flat)
    with np.errstate(over="ignore"):
        values = _canonical(flat if cast is None else _rounded(flat, cast))
    if flat.dtype.kind in "iu" and np.abs(values).max(initial=0) >= _EXACT_IN_FLOAT32:
        exact = (values.astype(np.float64) == flat).all(axis=1)
        rows = (
            row if fits else ids.astype("<i8")
            for row, ids, fits in zip(values, flat, exact, strict=True)
        )
        return _hashed(row.tobytes().rstrip(b"\0") for row in rows)
    return _hashed(row.tobytes().rstrip(b"\0") for row in values)


def _rounded(numbers: np.ndarray, precision: str) -> np.ndarray:
    if precision == "float16":
        return numbers.astype(np.float32).astype(np.float16)
    # To the nearest, and ties to even. ml_dtypes does the same, but takes 0.4 s to import.
    bits = _canonical(numbers).view("<u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("<f4")


def _canonical(numbers: np.ndarray) -> np.ndarray:
    """In float32, with one pattern of bits for each value."""
    with np.errstate(over="ignore"):
        values = numbers.astype("<f4", order="C") + np.float32(0)  # This turns -0.0 into 0.0.
    values[np.isnan(values)] = np.nan
    return values


def _mixed(flat: np.ndarray) -> np.ndarray:
    """Scrambles each value's bits, so that sums of different values differ. 0 stays 0."""
    if flat.dtype.kind in _NOT_NUMBERS:
        return _hashed(map(_utf8, flat.ravel())).reshape(flat.shape)
    bits = _canonical(flat).view("<u4")
    bits ^= bits >> 16
    bits *= np.uint32(0x9E3779B1)
    bits ^= bits >> 15
    return bits


def _hashed(rows: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.sha256(row).digest()[:8] for row in rows)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def _utf8(value: Any) -> bytes:
    """Dates and blanks, which a user's function may take, count as their text."""
    if isinstance(value, bytes):
        return bytes(value)
    text = value if isinstance(value, str) else classes.as_text(value)
    return text.encode("utf-8", "surrogatepass")


def _group_names(groups: Any) -> tuple[list[str], np.ndarray]:
    """The distinct ids, and each row's place among them."""
    ids = np.asarray(groups, dtype=object)
    if ids.ndim == 2 and ids.shape[1] == 1:
        ids = ids[:, 0]
    if ids.ndim != 1:
        raise ValueError(f"`groups` must hold one id per row. Received: shape {ids.shape}")
    found: dict[str, int] = {}
    places = [found.setdefault(_group_name(group), len(found)) for group in ids]
    if missing := [name for name in found if classes.is_missing(name)]:
        raise ValueError(
            f"`groups` holds {missing[0]!r}, which stands for a missing id. Give such rows their "
            "ids, or drop them. If it is an id, rename it."
        )
    return list(found), np.array(places, np.int64)


def _group_name(group: Any) -> str:
    if isinstance(group, str | bytes):
        return _utf8(group).decode("utf-8", "backslashreplace")
    if isinstance(group, Real) and float(group).is_integer():
        return str(int(float(group)) if isinstance(group, float) else group)
    raise ValueError(
        "Each of `groups` must be a whole number or a string, and none may be missing. "
        f"Received: {group!r}"
    )


def _varying_axes(batches: Sequence[Batch]) -> list[tuple[tuple[int, ...], int]]:
    """Inputs whose lengths along an axis always agree were padded together."""
    together = defaultdict(list)
    for number, parts in enumerate(zip(*(nests.flatten(b.x) for b in batches), strict=True)):
        for axis in range(1, min(part.ndim for part in parts)):
            lengths = tuple(part.shape[axis] for part in parts)
            if len(set(lengths)) > 1 or (len(batches) == 1 and axis == 1):
                together[axis, lengths].append(number)
    return [(tuple(leaves), axis) for (axis, _), leaves in together.items()]


def _position_prints(batch: Batch, leaves: tuple[int, ...], axis: int) -> np.ndarray:
    """A fingerprint of each position's values, shaped (rows, positions)."""
    parts = [np.moveaxis(nests.flatten(batch.x)[number], axis, 1) for number in leaves]
    flat = [part.reshape(part.shape[0] * part.shape[1], -1) for part in parts]
    return of_rows(flat).reshape(parts[0].shape[:2])


def _padding_lengths(prints: list[np.ndarray], zero: np.uint64) -> list[np.ndarray]:
    """For each batch, the padding at the end of each row. Empty if there is none.

    Padding is a value that ends rows in runs of unequal length, far more often than its frequency
    elsewhere explains. Unless it is `zero`, it also repeats.
    """
    ends, counts = np.unique(np.concatenate([each[:, -1] for each in prints]), return_counts=True)
    for fill in ends[np.argsort(-counts)][:_FILLS_TRIED]:
        runs = [np.cumprod(each[:, ::-1] == fill, axis=1).sum(axis=1) for each in prints]
        in_runs = sum(int(run.sum()) for run in runs)
        elsewhere = sum(int(np.sum(each == fill)) for each in prints) - in_runs
        others = sum(int(np.sum(each != fill)) for each in prints)
        by_chance = counts.sum() * elsewhere / max(others, 1)
        is_uneven = any(run.min() < run.max() for run in runs)
        lengths = np.concatenate(runs)
        is_filler = fill == zero or np.mean(lengths[lengths > 0] > 1) >= _SHARE_OF_LONG_RUNS
        if is_uneven and is_filler and in_runs > 2 * by_chance + 5 * np.sqrt(by_chance) + 2:
            widths = (each.shape[1] for each in prints)
            return [np.minimum(run, width - 1) for run, width in zip(runs, widths, strict=True)]
    return []
