"""The variables of the training objective. Keras never trains or saves those of a loss."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import expit

from keras_pacbayes._backend import bases
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.bounds.paper import Grid

# An optimizer tuned for weights takes steps too small to carry a logit across its range.
_GAIN = 10.0
_LOGIT_LIMIT = 15.0

# Near the optimum for a learnt prior, and mild enough on the KL to start from a random one.
_INITIAL_POSITIONS = {"lambda": 0.35, "xi": 0.002}

TOTALS = ("rows", "risk", "error", "log_partition", "algorithm1", "effective_sample_size")


class BoundState(bases.Layer):
    """Lambda and xi, the prior's measured risk, and running totals for `BoundMonitor`."""

    def __init__(self) -> None:
        super().__init__(name="bound_state", dtype="float32")
        self._lambda, self._xi = (
            self.add_weight(
                (), keras.initializers.Constant(math.log(p / (1 - p)) / _GAIN), name=name
            )
            for name, p in _INITIAL_POSITIONS.items()
        )
        self.prior_risk_totals = self._tally("prior_risk_totals", 2)
        self._totals = self._tally("totals", len(TOTALS))
        self.validation_error = math.nan  # That of the last evaluation.
        self.built = True

    def positions(self) -> list[Tensor]:
        """Where lambda and xi are in their ranges, from 0 to 1."""
        logits = (_GAIN * raw for raw in (self._lambda, self._xi))
        return [ops.sigmoid(ops.clip(logit, -_LOGIT_LIMIT, _LOGIT_LIMIT)) for logit in logits]

    def exact_lambda_and_xi(self, grid: Grid) -> tuple[float, float]:
        logits = _GAIN * np.array([self._lambda.numpy(), self._xi.numpy()], np.float64)
        lam, xi = grid.at(*expit(np.clip(logits, -_LOGIT_LIMIT, _LOGIT_LIMIT)))
        return float(lam), float(xi)

    def add_batch(self, rows: Tensor, means: Mapping[str, Tensor]) -> None:
        values = ops.stack([ops.ones_like(rows), *(means[name] for name in TOTALS[1:])])
        self._totals.assign(self._totals + rows * ops.stop_gradient(values))

    def totals(self) -> np.ndarray:
        """The number of rows, then sums over those rows, in the order of `TOTALS`."""
        return np.asarray(self._totals.numpy(), np.float64)

    def reset_totals(self) -> None:
        self._totals.assign(np.zeros(len(TOTALS), np.float32))

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Keeps the batches inside the block out of the totals, and notes their error."""
        training = self._totals.numpy()
        self.reset_totals()
        try:
            yield
            self.validation_error = mean_of("error", self.totals())
        finally:
            self._totals.assign(training)

    def _tally(self, name: str, size: int) -> keras.Variable:
        # Each replica keeps its own, and the first one's is read.
        return self.add_weight((size,), "zeros", trainable=False, aggregation="none", name=name)


class EpochTotals(bases.Callback):
    """Starts a `BoundState`'s totals anew with each epoch."""

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.model.bound_state.reset_totals()


def mean_of(name: str, totals: np.ndarray) -> float:
    return float(totals[TOTALS.index(name)] / totals[0]) if totals[0] > 0 else math.nan
