"""Losses for outputs where any number of labels may apply."""

from typing import Any

import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.losses import base, labels
from keras_pacbayes.losses.base import BoundedLoss, Output, RowValues


class MultiLabelError(BoundedLoss):
    """The share of an example's labels that are decided wrongly (Hamming loss).

    Training uses a bounded binary cross-entropy in its place.

    Args:
        threshold: the probability above which a label is predicted.
        exact: count an example as wholly wrong if any of its labels is.
        ignore_label: a value that marks a label as unknown.
    """

    name = "multi_label"
    is_rate = True

    def __init__(
        self, threshold: float = 0.5, exact: bool = False, ignore_label: int | None = None
    ) -> None:
        super().__init__(ignore_label)
        self.threshold = validate.fraction("threshold", threshold, 0.5)
        self.exact = bool(exact)

    @property
    def noun(self) -> str:
        return "rate of examples with any wrong label" if self.exact else "share of wrong labels"

    def rows(self, y: Tensor, output: Output) -> RowValues:
        y, weights = self._targets(y, output)
        xp = output.xp
        wrong = xp.logical_or(output.above(self.threshold) != (y > 0.5), xp.isnan(output.scores))
        shares = base.within_rows(xp.cast(wrong, "float32"), weights)
        return shares._replace(values=xp.ceil(shares.values)) if self.exact else shares

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        y = labels.read_columns(y, shape)
        valid = (y >= 0) & (y <= 1) if soft else (y == 0) | (y == 1)
        if self.ignore_label is not None:
            valid |= y == self.ignore_label
        if not valid.all():
            raise ValueError(f"`y` holds {y[~valid][0]:g}. Multi-label targets must be 0 or 1.")
        return y

    def definition(self, classes: int) -> str:
        return f"A label is predicted where its probability exceeds {self.threshold:g}."

    def surrogate(self) -> BoundedLoss:
        return _MultiLabelSurrogate(ignore_label=self.ignore_label)

    def _targets(self, y: Tensor, output: Output) -> tuple[Tensor, Tensor]:
        xp = output.xp
        y = base.padded(xp.cast(y, "float32"), output.scores)
        counted = xp.ones_like(y) if self.ignore_label is None else y != self.ignore_label
        return y, base.position_weights(counted, output)


class _MultiLabelSurrogate(MultiLabelError):
    def rows(self, y: Tensor, output: Output) -> RowValues:
        y, weights = self._targets(y, output)
        positive, floor = output.sigmoid(), base.LARGEST_DEFAULT_FLOOR
        values = y * base.floored_log_loss(positive, floor)
        values += (1 - y) * base.floored_log_loss(1 - positive, floor)
        return base.within_rows(values, weights)
