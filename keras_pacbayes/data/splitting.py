"""Splitting data into rows for the prior and rows for the bound, by private random streams."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import is_tf_dataset
from keras_pacbayes.data.arrays import Batch, read_lists, select_rows
from keras_pacbayes.data.census import COPIES, Probes, no_labels, reread
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given, is_dataset, open_source

VERSION = 2


def private_seed(purpose: str, *numbers: int) -> int:
    """A seed for one purpose, whose stream no ordinary seed gives. Stored certificates rely on it.

    Users shuffle and simulate their rows with `default_rng(0)`. A split drawn from that same stream
    undoes their shuffle, and weights drawn from it depend on their rows.
    """
    text = " ".join(["keras-pacbayes", purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16], "little")


def private_generator(purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng(private_seed(purpose, *numbers))


class SplitRule(NamedTuple):
    """The arguments of `split` that a certificate records, under these names."""

    prior_fraction: float
    split_seed: int
    split_version: int = VERSION


def split(
    x: Any,
    y: Any = None,
    prior_fraction: float = 0.5,
    seed: int = 0,
    groups: Any = None,
    *,
    duplicates: str | None = None,
    version: int = VERSION,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits data at random, without looking at the labels: one part to train, one to certify.

    Trying several seeds and keeping the best certificate voids it, unless `certify` is told so
    with `attempts`.

    Args:
        x: inputs, or a dataset of (inputs, labels).
        y: labels; None with a dataset, or with the texts of a language model.
        prior_fraction: the share of independent examples, or of groups, in the first part.
        seed: seeds the split.
        groups: one id per row. A group's rows all land on one side.
        duplicates: by default, identical inputs are split like any other rows. "copies" keeps
            them on one side. Pass the same when you certify.
        version: 1 gives the split that release 0.1 made, for the rows of a model stored then. Do
            not use it for new work: it undoes a shuffle by `np.random.default_rng(seed)`.

    Returns:
        The two parts: two `(x, y)` pairs, or `(x, y, groups)` triples.
        Rows keep their order and container. For a dataset, `x` is a `tf.data.Dataset` that
        streams batches of 32 from it, and `y` is None.

    Example:

    >>> x, y = np.arange(10.0)[:, None], np.arange(10) % 2
    >>> (x0, y0), (x1, y1) = split(x, y, prior_fraction=0.7, seed=0)
    >>> len(x0), len(x1)
    (7, 3)
    """
    prior_fraction = checks.fraction("prior_fraction", prior_fraction, 0.7)
    seed = checks.integer("seed", seed, minimum=0)
    if checks.integer("version", version) > VERSION:
        raise ValueError(f"`version` must be 1 or {VERSION}. Received: version={version}")
    given = Given.of(x, y, groups)
    source = open_source(given.x, given.y, needs_labels=not _is_plain_text(given.x))
    # Labels are not ours to judge here, but those of a dataset must be the same on each pass.
    rows = Rows.read(given, source, duplicates, no_labels if source.fixed else lambda y: y)
    in_prior = divide(rows, SplitRule(prior_fraction, seed, version))
    first, second = _side(rows, in_prior), _side(rows, ~in_prior)
    if groups is None:
        return (first.x, first.y), (second.x, second.y)
    return tuple(first), tuple(second)


def split_rows(rows: Rows, rule: SplitRule) -> tuple[Rows, Rows]:
    """`split`, without fingerprinting any row again."""
    in_prior = divide(rows, rule)
    return part_of(rows, in_prior), part_of(rows, ~in_prior)


def part_of(rows: Rows, kept: np.ndarray) -> Rows:
    """The `kept` rows on their own. It keeps nothing of the others."""
    given = _side(rows, kept)
    source = open_source(given.x, given.y, rows.source.form)
    census, probes = rows.census.subset(kept), Probes()
    for chunk, positions in reread(source, census, rows.read_labels):
        probes.add(chunk, census.inputs[positions])
    census = replace(census, probes=probes.batches(), one_shape=probes.one_shape)
    return Rows(given, source, census, rows.duplicates, rows.read_labels)


def split_digest(rows: Rows) -> str:
    """Equal for two sets of rows only if one rule divides them alike."""
    census = rows.census
    order = census.keys.astype("<u8").tobytes() if census.ordered else b""
    units = split_units(rows).astype("<i8").tobytes() if census.ordered else b""
    return hashlib.sha256(census.digest.encode() + order + units).hexdigest()


def split_units(rows: Rows) -> np.ndarray:
    """Numbers what a split keeps together. It reads raw inputs, as it may have no model."""
    census = rows.census
    if rows.duplicates == COPIES and census.ordered:
        return census.joined_by(census.inputs)
    if rows.duplicates == COPIES:
        return np.unique(census.inputs, return_inverse=True)[1]
    if census.ordered:
        return census.declared_units()
    # Where the order changes on each pass, rows are told apart by their content.
    return np.argsort(np.lexsort((census.keys, census.inputs)))


def split_size(rows: Rows) -> int:
    return int(split_units(rows).max()) + 1


def divide(rows: Rows, rule: SplitRule) -> np.ndarray:
    """Whether each row goes to the prior."""
    prior_fraction, seed, version = rule
    count = split_size(rows)
    wanted = round(prior_fraction * count)
    if not 0 < wanted < count:
        raise ValueError(
            f"`prior_fraction={prior_fraction}` leaves one side empty: the {rows.census.rows:,} "
            f"rows hold {count:,} independent examples or groups. Change the fraction, or add data."
        )
    if version == 1:
        # What `default_rng(seed)` gave then. NumPy keeps only this class's stream fixed.
        ranks = np.random.RandomState(np.random.PCG64(seed)).permutation(count)
    else:  # The same in every version of NumPy, and unrelated to that of any other `count`.
        bits = np.random.PCG64(private_seed("split", seed, count)).random_raw(count)
        ranks = np.argsort(bits, kind="stable")
    return ranks[split_units(rows)] < wanted


def _is_plain_text(x: Any) -> bool:
    if is_tf_dataset(x):
        from keras_pacbayes.backend import pipelines

        return pipelines.is_text(x)
    is_column = isinstance(x, list | tuple) or getattr(x, "ndim", None) == 1
    return is_column and isinstance(next(iter(x), None), str | bytes)


def _side(rows: Rows, kept: np.ndarray) -> Given:
    (x, y, groups), numbers = rows.given, np.flatnonzero(kept)
    ids = select_rows(groups, numbers)
    if is_dataset(x):
        return Given(_filtered(rows, kept), None, ids)
    x_as_columns, y_as_columns = read_lists(x, y, rows.source.form)
    return Given(select_rows(x, numbers, x_as_columns), select_rows(y, numbers, y_as_columns), ids)


def _filtered(rows: Rows, chosen: np.ndarray) -> Any:
    from keras_pacbayes.backend import pipelines

    def chunks() -> Iterator[Batch]:
        for chunk, positions in reread(rows.source, rows.census, rows.read_labels):
            yield chunk.take(chosen[positions])

    # Each part's row shape, with None where it varies between batches.
    seen = {batch.row_shapes for batch in rows.source.batches()}
    shapes = [
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*part, strict=True))
        for part in zip(*seen, strict=True)
    ]
    return pipelines.streaming(chunks, rows.source.first_rows(1), shapes, int(chosen.sum()))
