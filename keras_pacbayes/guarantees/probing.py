"""Whether a row's output depends on chance or on its batch, beyond what rounding explains.

Recent GPUs round the factors of some matrix products to 10 bits, and which ones depends on the
batch's shape. Such errors are unrelated, so they grow with the root of a network's depth. The
tolerance is 32 of them, as a share of the largest output. The tests emulate this.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from keras_pacbayes._types import Nest
from keras_pacbayes.data import nests

FLOAT32_TOLERANCE, HALF_TOLERANCE = 32 * 2.0**-11, 32 * 2.0**-8

_ROWS = 7
_KEPT = 3
_LOUDNESS = 16
_MOST_COLUMNS = 16

Activations = list[tuple[str, np.ndarray]]


class BatchProbe:
    """`run` gives a batch's flat outputs, and those of any layers inside by their paths."""

    def __init__(
        self,
        name: str,
        run: Callable[[Nest], tuple[Sequence[np.ndarray], Activations]],
        inputs: Nest,
        tolerance: float = FLOAT32_TOLERANCE,
    ) -> None:
        self._name, self._run, self._inputs, self._tolerance = name, run, inputs, tolerance
        self._outputs, self._inside = run(self.batch(np.arange(_ROWS)))

    def randomness(self) -> str | None:
        """The layer at which the same batch first comes out differently on a second call."""
        return self.first_change(self.batch(np.arange(_ROWS)), _ROWS)

    def batch(self, rows: np.ndarray) -> Nest:
        return nests.map_structure(lambda a: a[rows % len(a)], self._inputs)

    def batch_dependence(self, is_random: bool) -> str | None:
        """The layer at which the same rows first come out differently in another batch."""
        rows = np.arange(_ROWS)
        others = [np.where(rows < _KEPT, rows, 0), np.where(rows < _KEPT, rows, rows + _ROWS)]
        changes = [self.first_change(self.batch(other), _KEPT) for other in others]
        with contextlib.suppress(Exception):  # Floats that are token ids go out of range.
            louder = nests.map_structure(_with_louder_mates, self.batch(rows))
            changes.append(self.first_change(louder, _KEPT))
        if not is_random:  # Seeded noise rightly depends on the batch's shape.
            changes.append(self.first_change(self.batch(rows[::-1]), _ROWS, order=-1))
        # Any one row may be the batch's extreme, and so come out the same without its mates.
        for row in rows.tolist():
            alone = np.full(_ROWS if is_random else 1, row)
            changes.append(self.first_change(self.batch(alone), 1, row=row))
        return next(filter(None, changes), None)

    def differs_alone(self, block: Nest) -> bool:
        """A rare class or a blank may be all that depends on the batch, so those are tried."""
        together, _ = self._run(block)
        for row in _telling_rows(block, together):
            alone, _ = self._run(nests.map_structure(operator.itemgetter([row]), block))
            pairs = zip(together, alone, strict=True)
            if any(self._differ(outputs[row : row + 1], own, outputs) for outputs, own in pairs):
                return True
        return False

    def first_change(self, batch: Nest, kept: int, order: int = 1, row: int = 0) -> str | None:
        """None if `kept` outputs of `batch`, read in `order`, are those of the rows from `row`."""
        outputs, inside = self._run(batch)
        size = len(nests.flatten(batch)[0])

        def has_changed(first: np.ndarray, second: np.ndarray) -> bool:
            ours, theirs = first[row:][:kept], second[::order][min(row, size - 1) :][:kept]
            return self._differ(ours, theirs, first)

        if not any(map(has_changed, self._outputs, outputs)):
            return None
        changed = (
            path
            for (path, first), (_, second) in zip(self._inside, inside, strict=False)
            if (len(first), len(second)) == (_ROWS, size) and has_changed(first, second)
        )
        return next(changed, self._name)

    def _differ(self, ours: np.ndarray, theirs: np.ndarray, scale: np.ndarray) -> bool:
        """The tolerance is a share of the largest value in `scale`."""
        is_text = scale.dtype.kind in "OSU"
        largest = 0.0 if is_text else float(np.abs(_on_a_linear_scale(scale)).max(initial=0))
        return differ(ours, theirs, self._tolerance, largest)


def differ(first: np.ndarray, second: np.ndarray, tolerance: float, size: float = 0.0) -> bool:
    """`size` is the largest value among other rows, in case these happen to be near 0."""
    if first.shape != second.shape or first.dtype.kind in "OSU":
        return not np.array_equal(first, second)
    pair = _on_a_linear_scale(np.concatenate([first, second]))
    size = max(size, np.abs(pair).max(initial=0))
    return bool(np.abs(pair[: len(first)] - pair[len(first) :]).max(initial=0) > tolerance * size)


def _on_a_linear_scale(outputs: np.ndarray) -> np.ndarray:
    """Confident probabilities hide any change in their logits."""
    values = np.nan_to_num(np.asarray(outputs, np.float64), posinf=0, neginf=0)
    has_classes = values.ndim > 1 and values.shape[-1] > 1
    is_softmax = has_classes and values.min(initial=0) >= 0 and np.allclose(values.sum(-1), 1, 1e-2)
    return np.log(np.maximum(values, 1e-30)) if is_softmax else values


def _telling_rows(inputs: Nest, outputs: Sequence[np.ndarray]) -> list[int]:
    """Those with an output's extremes, and the first with a blank in each column."""
    found: list[int] = []
    for leaf in (leaf for leaf in outputs if leaf.dtype.kind not in "OSU"):
        columns = np.nan_to_num(leaf.reshape(len(leaf), -1)[:, :_MOST_COLUMNS].astype(float))
        found += [*columns.argmax(axis=0), *columns.argmin(axis=0)]
    blanks = [pd.isna(leaf).reshape(len(leaf), -1) for leaf in nests.flatten(inputs)]
    firsts = [row for each in blanks for row in each.argmax(axis=0)[each.any(axis=0)]]
    return list(dict.fromkeys(map(int, [*found, *firsts[:_MOST_COLUMNS]])))


def _with_louder_mates(leaf: np.ndarray) -> np.ndarray:
    """Lifts a weak dependence on them above the tolerance for rounding."""
    if leaf.dtype.kind != "f":
        return leaf
    mates = np.repeat(leaf[-1:].astype(np.float32), len(leaf) - _KEPT, axis=0)
    return np.concatenate([leaf[:_KEPT], _LOUDNESS * mates])
