"""`Rows`: a data set that has been read and fingerprinted once."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import (
    DUPLICATES,
    NATURAL,
    UNKNOWN,
    Census,
    LabelReader,
    RowCheck,
    no_labels,
    numbered,
    reread,
    take_census,
)
from keras_pacbayes.data.sources import Given, Source

TRIAL_ROWS = 16


class Counting(NamedTuple):
    """One way to read rows as independent units.

    Attributes:
        units: each row's, numbered from 0.
        weights: each row's share of its unit, or 0 if it is left out.
        n: the number of units.
    """

    units: np.ndarray
    weights: np.ndarray
    n: int

    @classmethod
    def of(cls, units: np.ndarray, kept: np.ndarray | None = None) -> "Counting":
        kept = np.ones(len(units), bool) if kept is None else kept
        numbers, weights = np.zeros(len(units), np.int64), np.zeros(len(units))
        numbers[kept] = numbered(units[kept])
        sizes = np.bincount(numbers[kept])
        weights[kept] = 1 / sizes[numbers[kept]]
        return cls(numbers, weights, len(sizes))

    def means(self, values: np.ndarray) -> np.ndarray:
        """For each unit."""
        return np.minimum(np.bincount(self.units, self.weights * values), 1.0)


@dataclass(frozen=True)
class Rows:
    """A source with its census.

    Attributes:
        read_labels: checks labels, and gives them in the format that the census has.
        seen: those of `census.taken` that training saw too.
    """

    given: Given
    source: Source
    census: Census
    duplicates: str
    read_labels: LabelReader
    seen: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def read(
        cls,
        given: Given,
        source: Source,
        duplicates: str | None,
        read_labels: LabelReader = no_labels,
        check: RowCheck | None = None,
    ) -> "Rows":
        """`source` is `given`, opened."""
        if duplicates not in (None, UNKNOWN):
            checks.choice("duplicates", duplicates, DUPLICATES)
        census = take_census(source, read_labels, given.groups, check)
        return cls(given, source, census, duplicates or UNKNOWN, read_labels)

    def of_class(self, label: int) -> "Rows | None":
        """Those with one true class, if there are any. `given` and `probe` stay those of all."""

        def keep(rows: Batch) -> np.ndarray:
            return self.read_labels(rows.y)[0] == label

        kept = np.zeros(self.census.rows, bool)
        for chunk, positions in self.chunks():
            kept[positions] = keep(chunk)
        if not kept.any():
            return None
        return replace(self, source=self.source.filtered(keep), census=self.census.subset(kept))

    @cached_property
    def probes(self) -> tuple[Batch, ...]:
        """Those of the census, as the network takes them."""
        return tuple(map(self.source.prepare, self.census.probes))

    @property
    def probe(self) -> Batch:
        """A few distinct rows of one shape, from across the data."""
        return self.probes[0].take(slice(TRIAL_ROWS))

    @property
    def is_labelled(self) -> bool:
        return self.read_labels is not no_labels

    def class_name(self, label: int) -> str:
        names = self.source.form.classes
        return repr(names[label]) if label < len(names) else str(label)

    @cached_property
    def readings(self) -> list[Counting]:
        """Repeated inputs as copies, if there are any, and then as chance.

        Copies count once, and not at all if training saw one. Chance repeats count as often as
        they occur. Each reading gets its bound, and the larger is reported.
        """
        every = Counting.of(self.census.declared_units())
        if self.duplicates == NATURAL:
            return [every]
        units = self.census.joined_by(self.census.taken)
        kept = ~np.isin(units, units[np.isin(self.census.taken, self.seen)])
        if self.duplicates == UNKNOWN and self.census.groups is None:
            kept &= self.one_of_each  # So that a loss of 0 or 1 stays that.
        once = Counting.of(units, kept)
        return [once, every] if once.n < every.n else [every]

    @cached_property
    def one_of_each(self) -> np.ndarray:
        """Marks one row for each distinct input, the same in whatever order the rows come."""
        order = np.argsort(self.census.keys, kind="stable")
        firsts = order[np.unique(self.census.taken[order], return_index=True)[1]]
        return np.bincount(firsts, minlength=self.census.rows) > 0

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of the empirical risk, for each reading."""
        return np.stack([each.weights / each.n for each in self.readings])

    @property
    def n(self) -> int:
        """The number of examples or groups that are independent under every reading."""
        return self.readings[0].n

    @property
    def has_repeats(self) -> bool:
        return len(self.readings) > 1

    @property
    def are_whole(self) -> bool:
        """Whether every reading's units are single rows."""
        is_merged = self.has_repeats and self.duplicates != UNKNOWN
        return self.census.groups is None and not is_merged

    @property
    def unit(self) -> str:
        return self.unit_of(self.n)

    def unit_of(self, n: int) -> str:
        """What the reading with `n` units counts."""
        if self.census.groups is not None:
            return "group"
        return "distinct input" if n < self.census.rows else "example"

    def seen_as_text(self) -> str:
        """One bit for each distinct input, so that `verify` needs no training rows."""
        is_seen = np.isin(np.unique(self.census.taken), self.seen)
        return zlib.compress(np.packbits(is_seen).tobytes()).hex() if is_seen.any() else ""

    def with_seen_from(self, text: str) -> "Rows":
        if not text:
            return self
        distinct = np.unique(self.census.taken)
        try:
            packed = zlib.decompressobj().decompress(bytes.fromhex(text), len(distinct))
        except (ValueError, zlib.error):
            return self  # Then the counts will not be those that are recorded.
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=len(distinct))
        return replace(self, seen=distinct[bits > 0])

    def chunks(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """All rows, prepared, with their positions in the census. Chunks are sorted by fingerprint.

        That order looks random, and is the same however the user shuffled the chunk.
        """
        for chunk, positions in reread(self.source, self.census, self.read_labels):
            order = np.argsort(self.census.keys[positions], kind="stable")
            positions = positions[order]
            for part in self.source.prepared_chunks(chunk.take(order)):
                yield part, positions[: part.size]
                positions = positions[part.size :]

    def blocks(self, size: int) -> Iterator[tuple[Batch, np.ndarray]]:
        """`chunks`, cut into pieces of at most `size` rows."""
        for chunk, positions in self.chunks():
            for start in range(0, chunk.size, size):
                yield chunk.take(slice(start, start + size)), positions[start : start + size]

    def identity(self) -> list[np.ndarray]:
        """Equal for two sets of rows only if they are measured and counted alike."""
        return [self.census.keys.view(np.int64), self.shares]
