"""The rows that a bound is computed on, counted and with their loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _arguments
from keras_pacbayes.data.arrays import Batch, reject_non_finite
from keras_pacbayes.data.census import DUPLICATES, Census, reread, take_census
from keras_pacbayes.data.sources import Source, open_source
from keras_pacbayes.losses.model_loss import check_loss
from keras_pacbayes.models.inference import Outputs
from keras_pacbayes.training.loss_setup import CheckedLoss, check_from_logits, checked_loss
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_FIRST_ROWS = 16


@dataclass(frozen=True)
class Sample:
    """`first_rows` are a few of the rows, to probe the model with."""

    source: Source
    census: Census
    duplicates: str
    first_rows: Batch
    loss: CheckedLoss

    @cached_property
    def _units(self) -> np.ndarray:
        return self.census.units(self.duplicates)

    @property
    def n(self) -> int:
        """The number of independent examples or groups."""
        return int(self._units.max()) + 1

    @property
    def merges_copies(self) -> bool:
        return self.n <= int(self.census.declared_units().max())

    @property
    def unit(self) -> str:
        if self.census.groups is not None:
            return "group"
        return "distinct input" if self.merges_copies else "example"

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of the empirical risk, shaped (readings, rows).

        Identical inputs are either copies, which count once, or chance repeats, which count as
        often as they occur. Each reading gets its bound and the larger is reported, so the result
        holds whichever is true.
        """
        readings = [self._units, *([self.census.declared_units()] * self.merges_copies)]
        return np.stack([1 / ((u.max() + 1) * np.bincount(u)[u]) for u in readings])

    def chunks(self) -> Iterator[tuple[Batch, np.ndarray]]:
        """All rows with their positions in the census, sorted within a chunk by fingerprint.

        That order looks random, and is the same however the user shuffled the chunk.
        """
        for chunk, positions in reread(self.source, self.census, self.loss.read_labels):
            order = np.argsort(self.census.keys[positions], kind="stable")
            yield chunk.take(order), positions[order]

    def losses(self, rows: Batch, outputs: Outputs) -> np.ndarray:
        return self.loss.loss.measure(rows.y, outputs.values, outputs.masks)


def read_sample(
    model: keras.Model,
    x: Any,
    y: Any,
    groups: Any,
    duplicates: str,
    loss: Any,
    from_logits: bool | None,
) -> Sample:
    _arguments.choice("duplicates", duplicates, DUPLICATES)
    source, first_rows, checked = open_labelled(model, x, y, loss, from_logits)
    census = take_census(source, groups, checked.read_labels)
    return Sample(source, census, duplicates, first_rows, checked)


def open_labelled(
    model: keras.Model, x: Any, y: Any, loss: Any, from_logits: bool | None
) -> tuple[Source, Batch, CheckedLoss]:
    """The data, its first rows, and the loss after a trial on those."""
    check_loss(loss)
    compiled = getattr(model, "loss", None)
    if check_from_logits(from_logits) is None and isinstance(compiled, PacBayesLoss):
        from_logits = compiled.from_logits
    source = open_source(x, y)
    first_rows = source.first_rows(_FIRST_ROWS)
    reject_non_finite(first_rows.x, "x")
    return source, first_rows, checked_loss(model, loss, from_logits, first_rows)
