"""64-bit fingerprints of rows and group ids. Saved models hold them, so they must not change.

A row's fingerprint ignores its dtype, its shape and zeros at its end, so a row is recognised after
a cast, a reshape or different padding. A collision can only cause a refusal or a smaller n.
"""

import hashlib
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from keras_pacbayes._support import trees
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data import spelling

HALF_PRECISIONS = ("float16", "bfloat16")

KEYED = "a dict with keys"

_EXACT_IN_FLOAT32 = 2**24
_NOT_NUMBERS = "OSUMm"


def of_rows(arrays: Nest, cast: Any = None) -> np.ndarray:
    """One fingerprint per row, after a cast to one of `HALF_PRECISIONS` if that is given."""
    leaves = trees.flatten(arrays)
    prints = _of_leaf(leaves[0], cast)
    for leaf in leaves[1:]:
        prints = combine(prints, _of_leaf(leaf, cast))
    return prints


def of_values(arrays: Nest) -> np.ndarray:
    """One fingerprint per row that ignores the order of its values, and a run of one at its end.

    It recognises a row whose columns, channels or inputs were reordered, or whose padding moved.
    """
    leaves = trees.flatten(arrays)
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
    keys = list(map(spelling.canonical, names))
    for name, key in sorted(zip(names, keys, strict=True)):
        chosen.setdefault(key, name)
    return _hashed(chosen[key].encode() for key in keys)[places]


def of_group_keys(groups: Any) -> np.ndarray:
    """The same for every spelling, so that an id is recognised in other rows too."""
    names, places = _group_names(groups)
    return _hashed(spelling.canonical(name).encode() for name in names)[places]


def _group_names(groups: Any) -> tuple[list[str], np.ndarray]:
    """The distinct ids, and each row's place among them."""
    ids = np.asarray(groups, dtype=object)
    if ids.ndim == 2 and ids.shape[1] == 1:
        ids = ids[:, 0]
    if ids.ndim != 1:
        raise ValueError(f"`groups` must hold one id per row. Received: shape {ids.shape}")
    found: dict[str, int] = {}
    places = [found.setdefault(_group_name(group), len(found)) for group in ids]
    if missing := [name for name in found if spelling.is_missing(name)]:
        raise ValueError(
            f"`groups` holds {missing[0]!r}, which stands for a missing id. Give such rows their "
            "ids, or drop them. If it is an id, rename it."
        )
    return list(found), np.array(places, np.int64)


def layout(arrays: Nest) -> str:
    """How a row's parts are arranged. Fingerprints compare only within one layout."""
    leaves = trees.flatten(arrays)
    if isinstance(arrays, dict) and len(leaves) > 1:
        return f"{KEYED} {sorted(map(str, arrays))}"
    return "one array" if len(leaves) == 1 else f"a list of {len(leaves)} arrays"


def magnitudes(arrays: Nest) -> np.ndarray:
    """Each row's largest absolute value, which shows when data were rescaled."""
    leaves = trees.flatten(arrays)
    largest = np.zeros(len(leaves[0]), np.float32)
    for leaf in leaves:
        if leaf.dtype.kind not in _NOT_NUMBERS:
            flat = leaf.reshape(len(leaf), -1).astype(np.float32, copy=False)
            largest = np.maximum(largest, np.fmax.reduce(np.abs(flat), axis=1, initial=0))
    return largest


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
    text = value if isinstance(value, str) else spelling.as_text(value)
    return text.encode("utf-8", "surrogatepass")


def _group_name(group: Any) -> str:
    if isinstance(group, str | bytes):
        return _utf8(group).decode("utf-8", "backslashreplace")
    if isinstance(group, Real) and float(group).is_integer():
        return str(int(float(group)) if isinstance(group, float) else group)
    raise ValueError(
        "Each of `groups` must be a whole number or a string, and none may be missing. "
        f"Received: {group!r}"
    )
