"""`Meter`, through which a method sees the predictor and the rows."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._support.hashing import digest
from keras_pacbayes._support.storage import FilePath
from keras_pacbayes.certificates.scope import DRAW, Kind
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.predictor import Outputs, Predictor
from keras_pacbayes.losses.binding.model_loss import ModelLoss

BATCHES_PER_PART = 16

Score = Callable[[Batch, np.random.Generator], np.ndarray]
"""A value per row, or several stacked. Where the network has a frozen part, `x` holds features."""
Run = Callable[[Batch, np.random.Generator], Outputs]


class Effort(NamedTuple):
    """The arguments of `certify` that say how to measure.

    Attributes:
        subject: where the work is shared out between devices, processes and runs, all that the
            values depend on beside the model, the rows and the loss.
    """

    seed: int | None = None
    attack: Any = None
    passes: int | None = None
    batch_size: int | None = None
    checkpoint: FilePath | None = None
    verbose: bool = False
    subject: str | None = None


class PendingPart(NamedTuple):
    """`size` counts the evaluations that `measure` makes."""

    size: int
    measure: Callable[[np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Meter(abc.ABC):
    """Measures a loss on rows, and hides batching, devices and checkpoints.

    Each method takes the predictor to measure: the meter's own, or one of `covered`.
    """

    predictor: Predictor
    rows: Rows
    loss: ModelLoss
    effort: Effort
    noise: np.random.Generator

    @abc.abstractmethod
    def batch_size(self, wanted: int | None = None) -> int: ...

    @abc.abstractmethod
    def runner(self, fixed: Predictor) -> Run: ...

    def covered(self, kind: Kind, draw_seed: str = "") -> Predictor:
        if kind is not DRAW:
            return self.predictor.of_kind(kind)
        return self.predictor.of_kind(kind, {"draw_seed": draw_seed or self.noise.bytes(16).hex()})

    def outputs_by_row(
        self, covered: Predictor, passes: int = 1
    ) -> Iterator[tuple[int, np.ndarray, Outputs]]:
        """A pass's number, some rows' positions, and their outputs. A fixed one has one pass."""
        run = self.runner(covered)
        for block, positions in self.rows.blocks(self.batch_size()):
            yield 0, positions, run(block, self.noise)

    def risks(self, covered: Predictor) -> list[float]:
        """For each reading of the rows. Every row is evaluated once, so that errors stay whole."""
        return self.moments(covered)[0].tolist()

    def moments(self, fixed: Predictor) -> np.ndarray:
        """The mean loss and the mean of its square, for each reading of the rows."""
        run = self.runner(fixed)

        def score(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            losses = self.loss.measure(batch.y, *run(batch, noise))
            return np.stack([losses, losses * losses])

        means = self.row_means("Measuring", score)
        return np.minimum(means, 1.0) if self.loss.is_bounded else means

    def row_means(self, title: str, score: Score) -> np.ndarray:
        """For each of a batch's stacked scores and each reading, the mean over all rows."""
        rows, size = self.rows, self.batch_size(self.effort.batch_size)

        def measure(block: Batch, positions: np.ndarray, noise: np.random.Generator) -> np.ndarray:
            scores = np.concatenate([score(batch, noise) for batch in block.slices(size)], axis=1)
            return scores @ rows.shares[:, positions].T

        parts = (
            PendingPart(block.size, functools.partial(measure, block, positions))
            for block, positions in rows.blocks(BATCHES_PER_PART * size)
        )
        return np.sum(self.run_parts(title, size, parts), axis=0)

    def run_parts(self, title: str, size: int, parts: Iterable[PendingPart]) -> list[np.ndarray]:
        return [part.measure(self.noise) for part in parts]

    def affordable_passes(self) -> int:
        """How often new draws can meet each row at little cost."""
        return 1

    def is_random(self) -> bool:
        """Whether even fixed weights give other outputs each time."""
        return False

    def rounding_slack(self, fixed: Predictor) -> float:
        """How far other hardware may move its risk."""
        return 0.0


def noise_for(predictor: Predictor, rows: Rows, seed: int | None) -> np.random.Generator:
    """It follows from the model and the rows, and not from any noise that shaped the model."""
    inputs = np.sort(rows.census.inputs).view(np.int64)
    return np.random.default_rng(int(digest([predictor.digest, inputs, repr(seed)]), 16))
