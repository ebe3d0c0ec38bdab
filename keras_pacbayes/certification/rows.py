"""Rows that have been counted, with or without labels."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _arguments
from keras_pacbayes._typing import Nest
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import DUPLICATES, Census, reread, take_census
from keras_pacbayes.data.sources import Source, open_source
from keras_pacbayes.models.inputs import check_inputs, check_values, without_blanks
from keras_pacbayes.models.stochastic_model import form_of, network_of

TRIAL_ROWS = 16


@dataclass(frozen=True)
class Rows:
    """A source with its census.

    Attributes:
        once_weight: how many inputs, here and in training, each one that occurs once stands for.
    """

    source: Source
    census: Census
    duplicates: str
    once_weight: float = field(default=1.0, kw_only=True)

    @property
    def probe(self) -> Batch:
        """A few distinct rows of one shape, from across the data."""
        return self.census.probes[0].take(slice(TRIAL_ROWS))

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

    def scores_every_position(self, output: int) -> bool:
        """Whether a loss counts each pixel or token of that output which is not masked."""
        return False

    def read_labels(self, batch: Batch) -> Nest:
        return None

    def chunks(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """All rows with their positions in the census, sorted within a chunk by fingerprint.

        That order looks random, and is the same however the user shuffled the chunk.
        """
        for chunk, positions in reread(self.source, self.census, self.read_labels):
            order = np.argsort(self.census.keys[positions], kind="stable")
            yield chunk.take(order), positions[order]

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


def open_inputs(model: keras.Model, x: Any, argument: str = "x") -> Source:
    """Rows that need no labels, after a trial on a few."""
    source = open_source(x, None, form_of(model), needs_labels=False)
    check_inputs(network_of(model), without_blanks(source.trial_rows(2)).x, argument)
    return source


def read_unlabelled(
    model: keras.Model, x: Any, groups: Any, duplicates: str, argument: str = "x"
) -> Rows:
    _arguments.choice("duplicates", duplicates, DUPLICATES)
    source = open_inputs(model, x, argument)
    check = functools.partial(check_values, network_of(model))
    return Rows(source, take_census(source, groups, lambda _: None, check), duplicates)
