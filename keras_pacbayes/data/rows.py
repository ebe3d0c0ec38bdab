"""`Rows`: a data set that has been read and fingerprinted once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes.data.census import (
    DUPLICATES,
    Census,
    LabelReader,
    RowCheck,
    no_labels,
    reread,
    take_census,
)
from keras_pacbayes.data.probes import Probes
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.sources import Filtered, Given, Source, open_source

TRIAL_ROWS = 16


@dataclass(frozen=True)
class Rows:
    """A source with its census.

    Attributes:
        read_labels: checks labels, and gives them in the format that the census has.
        once_weight: how many inputs, here and in training, each one that occurs once stands for.
    """

    given: Given
    source: Source
    census: Census
    duplicates: str
    read_labels: LabelReader
    once_weight: float = 1.0

    @classmethod
    def read(
        cls,
        given: Given,
        source: Source,
        duplicates: str,
        read_labels: LabelReader = no_labels,
        check: RowCheck | None = None,
    ) -> "Rows":
        """`source` is `given`, opened."""
        validate.choice("duplicates", duplicates, DUPLICATES)
        census = take_census(source, given.groups, read_labels, check)
        return cls(given, source, census, duplicates, read_labels)

    def part(self, given: Given, kept: np.ndarray) -> "Rows":
        """The `kept` rows, which are also `given` on their own. It keeps nothing of the others."""
        source = open_source(given.x, given.y, self.source.form)
        census, probes = self.census.subset(kept), Probes()
        for chunk, positions in reread(source, census, self.read_labels):
            probes.add(chunk, census.inputs[positions])
        census = replace(census, probes=probes.batches(), one_shape=probes.one_shape)
        return Rows(given, source, census, self.duplicates, self.read_labels)

    def of_class(self, label: int) -> "Rows | None":
        """Those with one true class, if there are any. `given` and `probe` stay those of all."""

        def keep(rows: Batch) -> np.ndarray:
            return self.read_labels(rows.y)[0] == label

        kept = np.zeros(self.census.rows, bool)
        for chunk, positions in self.chunks():
            kept[positions] = keep(chunk)
        if not kept.any():
            return None
        return replace(self, source=Filtered(self.source, keep), census=self.census.subset(kept))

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

    @cached_property
    def _units(self) -> np.ndarray:
        return self.census.units(self.duplicates)

    @property
    def n(self) -> int:
        """The number of independent examples or groups."""
        return int(self._units.max()) + 1

    @property
    def merges_copies(self) -> bool:
        return self.n < self._count

    @property
    def unit(self) -> str:
        if self.census.groups is not None:
            return "group"
        return "distinct input" if self.merges_copies else "example"

    @property
    def readings(self) -> list[np.ndarray]:
        """Each row's unit, for each way of reading the rows.

        Identical inputs are either copies, which count once, or chance repeats, which count as
        often as they occur. Each reading gets its bound, and the larger is reported.
        """
        if not self.merges_copies:
            return [self._units]
        return [self._units, self.census.declared_units()]

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of the empirical risk: for each reading, then `unseen_shares`."""
        shares = [_even_shares(units) for units in self.readings]
        return np.stack(shares if self.unseen_shares is None else [*shares, self.unseen_shares])

    @cached_property
    def unseen_shares(self) -> np.ndarray | None:
        """Shares that estimate the risk on inputs new to the model, if repeats are by chance.

        A split that keeps repeats together uses up frequent inputs, so the new ones that remain are
        rarer than these rows. Inputs that occur once stand in for them (Good-Turing). This can only
        raise a bound, and no proof rests on it.
        """
        if not self.merges_copies or self.once_weight == 1:
            return None
        shares = _even_shares(self.census.declared_units())
        is_single = np.bincount(self._units, shares)[self._units] < 1.5 / self._count
        weighted = np.where(is_single, self.once_weight * shares, shares)
        return weighted / weighted.sum()

    @cached_property
    def _count(self) -> int:
        """The number of groups, or of rows, before identical inputs are merged."""
        return int(self.census.declared_units().max()) + 1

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


def _even_shares(units: np.ndarray) -> np.ndarray:
    return 1 / ((units.max() + 1) * np.bincount(units)[units])
