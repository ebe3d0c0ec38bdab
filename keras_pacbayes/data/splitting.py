"""Splitting data into rows for the prior and rows for the bound."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes import _arguments
from keras_pacbayes._streams import private_permutation
from keras_pacbayes._tensorflow import tf
from keras_pacbayes.data import withheld
from keras_pacbayes.data.arrays import read_lists, select_rows
from keras_pacbayes.data.census import DUPLICATES, Census, reread, take_census
from keras_pacbayes.data.forms import UNKNOWN_FORM, InputForm
from keras_pacbayes.data.sources import Source, is_dataset, open_source

VERSION = 2

_BATCH_SIZE = 32


class Labelled(NamedTuple):
    """Rows in the user's containers. `y` is None for a dataset."""

    x: Any
    y: Any
    groups: Any

    @classmethod
    def of(cls, x: Any, y: Any, groups: Any) -> Labelled:
        """`x` may also be one side of `split(dataset)`."""
        if y is None and isinstance(x, tuple) and len(x) == 2 and is_dataset(x[0]):
            x, y = x
        return cls(x, y, groups)

    def as_given(self) -> tuple[Any, ...]:
        return (self.x, self.y) if self.groups is None else (self.x, self.y, self.groups)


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
    duplicates: str = "copies",
    version: int = VERSION,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits data at random, without looking at the labels, for a learnt prior.

    Trying several seeds and keeping the best certificate voids it, unless `certify` is told so
    with `attempts`.

    Args:
        x: inputs, or a dataset of (inputs, labels).
        y: labels; None with a dataset.
        prior_fraction: the share of independent examples, or of groups, that the prior gets.
        seed: seeds the split.
        groups: one id per row. A group's rows all land on one side.
        duplicates: with "copies", identical inputs land on one side. "natural" attests that
            they are independent examples, and treats them like any others.
        version: 1 gives the split that release 0.1 made, for the rows of a model stored then. Do
            not use it for new work: it undoes a shuffle by `np.random.default_rng(seed)`.

    Returns:
        The prior's part and the bound's part: two `(x, y)` pairs, or `(x, y, groups)` triples.
        Rows keep their order and container. For a dataset, `x` is a `tf.data.Dataset` that
        streams batches of 32 from it, and `y` is None.

    Example:

    >>> x, y = np.arange(10.0)[:, None], np.arange(10) % 2
    >>> (x0, y0), (x1, y1) = split(x, y, prior_fraction=0.7, seed=0)
    >>> len(x0), len(x1)
    (7, 3)
    """
    prior_fraction = _arguments.fraction("prior_fraction", prior_fraction, 0.7)
    seed = _arguments.integer("seed", seed, minimum=0)
    _arguments.choice("duplicates", duplicates, DUPLICATES)
    if _arguments.integer("version", version) > VERSION:
        raise ValueError(f"`version` must be 1 or {VERSION}. Received: version={version}")
    rule = SplitRule(prior_fraction, seed, version)
    first, second = split_rows(Labelled.of(x, y, groups), rule, duplicates, UNKNOWN_FORM)
    return first.as_given(), second.as_given()


def split_rows(
    data: Labelled, rule: SplitRule, duplicates: str, form: InputForm
) -> tuple[Labelled, Labelled]:
    """`split`, for a model that is known."""
    x, y, groups = data
    source = open_source(x, y, form)
    if source.fixed:  # Labels are not ours to judge here.
        census = take_census(source, groups, read_labels=lambda _: None)
    else:
        census = take_census(source, groups)
    in_prior = _choose(census, duplicates, rule)
    if duplicates == "copies" and (common := withheld.note_split(census, in_prior)):
        warnings.warn(
            f"One input makes up {common:,} of the {census.rows:,} rows, and they all land on one "
            "side. If it will be as common in new data, a bound from the other side does not cover "
            'it. Then pass `duplicates="natural"` here and when you certify.',
            stacklevel=3,
        )

    def side(chosen: np.ndarray) -> Labelled:
        rows = np.flatnonzero(chosen)
        ids = select_rows(groups, rows, False)
        if is_dataset(x):
            return Labelled(_filtered(source, census, chosen), None, ids)
        columns = read_lists(x, y, form)
        return Labelled(select_rows(x, rows, columns.x), select_rows(y, rows, columns.y), ids)

    return side(in_prior), side(~in_prior)


def _choose(census: Census, duplicates: str, rule: SplitRule) -> np.ndarray:
    prior_fraction, seed, version = rule
    units = census.units(duplicates)
    count = int(units.max()) + 1
    if not census.ordered:
        if duplicates == "natural":
            raise ValueError(
                'With `duplicates="natural"` rows are told apart by position, but the dataset\'s '
                "order changes on each pass. Split it before shuffling."
            )
        units = np.unique(census.inputs, return_inverse=True)[1]
    wanted = round(prior_fraction * count)
    if not 0 < wanted < count:
        raise ValueError(
            f"`prior_fraction={prior_fraction}` leaves one side empty: the {census.rows:,} rows "
            f"hold {count:,} independent examples, counting a group or identical inputs once. "
            'Change the fraction, add data, or pass `duplicates="natural"` if that is true.'
        )
    if version == 1:
        ranks = np.random.default_rng(seed).permutation(count)
    else:
        ranks = private_permutation("split", seed, count)
    return ranks[units] < wanted


def _filtered(source: Source, census: Census, chosen: np.ndarray) -> tf.data.Dataset:
    def as_element(batch: Any) -> Any:
        return keras.tree.lists_to_tuples((*batch,))

    def batches() -> Iterator[Any]:
        for chunk, positions in reread(source, census):
            yield as_element(chunk.take(chosen[positions]))

    shapes = _common_shapes(source)
    first = as_element(source.first_rows(1))
    specs = [
        tf.TensorSpec((None, *shape), tf.string if leaf.dtype.kind in "OSU" else leaf.dtype)
        for leaf, shape in zip(keras.tree.flatten(first), shapes, strict=True)
    ]
    dataset = tf.data.Dataset.from_generator(
        batches, output_signature=keras.tree.pack_sequence_as(first, specs)
    )
    if any(None in shape for shape in shapes):
        return dataset.flat_map(
            lambda *chunk: tf.data.Dataset.from_tensor_slices(chunk).batch(_BATCH_SIZE)
        )
    length = -(-int(chosen.sum()) // _BATCH_SIZE)
    return dataset.rebatch(_BATCH_SIZE).apply(tf.data.experimental.assert_cardinality(length))


def _common_shapes(source: Source) -> list[tuple[int | None, ...]]:
    """Each part's row shape, with None where it varies between batches."""
    seen = {
        tuple(leaf.shape[1:] for leaf in keras.tree.flatten((*batch,)))
        for batch in source.batches()
    }
    return [
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        for shapes in zip(*seen, strict=True)
    ]
