"""Whether a row's result depends on how far its batch happened to be padded."""

import contextlib
from typing import NamedTuple

import keras
import numpy as np

from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.padding import PaddedRow, padded_rows
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.probing import differ
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.network.inputs import takes_other_lengths
from keras_pacbayes.network.reference import Assignments, Result, run_with
from keras_pacbayes.network.tolerance import rounding_tolerance

_ROWS_TRIED = 3


class PaddingFindings(NamedTuple):
    problems: tuple[str, ...] = ()
    provisos: tuple[str, ...] = ()


def check_padding(
    network: keras.Model, weights: Assignments, rows: Rows, loss: ModelLoss | None
) -> PaddingFindings:
    """Rows of one length are certified as they are. Padding by batch ties a row to its mates."""
    first = rows.probe.take([0]).x
    if rows.census.one_shape and _has_images(first):
        return PaddingFindings()
    padded = sorted(padded_rows(rows.probes), key=lambda row: -row.length / row.width)
    # A declared shape may not be enforced. Trying another comes last, as TensorFlow logs a failure.
    if not padded or (rows.census.one_shape and not takes_other_lengths(network, first, axis=1)):
        return PaddingFindings()
    widest = max(row.width for row in padded)
    parts = loss.parts() if loss else []
    scored = {part.position for part in parts if part.loss.ignore_label is None}
    effects = (_effect(network, weights, row, widest, scored) for row in padded[:_ROWS_TRIED])
    if not (effect := next(filter(None, effects), None)):
        return PaddingFindings()
    if rows.census.one_shape:
        return PaddingFindings(provisos=(f"new rows are padded alike, to length {widest}",))
    if not rows.source.has_batch_mates:
        return PaddingFindings(provisos=("new rows are padded by the same rule",))
    problem = (
        f"The batches are padded to different lengths, and {effect}. So a row's result depends on "
        "its batch mates, and the length can give away its label. Mask the padding, as with "
        "`Embedding(..., mask_zero=True)`, or pad all rows to one fixed length, here and in use."
    )
    return PaddingFindings(problems=(problem,))


def _has_images(inputs: Nest) -> bool:
    return any(leaf.ndim > 3 for leaf in keras.tree.flatten(inputs))


def _effect(
    network: keras.Model, weights: Assignments, row: PaddedRow, widest: int, scored: set[int]
) -> str | None:
    """`scored` are the outputs of which the loss counts every position that is not masked."""

    def run(inputs: Nest) -> Result:
        return Result(*to_numpy((*run_with(network, weights, to_tensors(inputs)),)))

    given, allowed = run(row.x), rounding_tolerance(network)
    for length in {0, row.length // 2, row.length + widest - row.width} - {row.length}:
        other = None
        with contextlib.suppress(Exception):  # The network may not take rows of that length.
            other = run(row.with_padding(length))
        if other is None:
            continue
        pairs = zip(*map(keras.tree.flatten, (given.outputs, other.outputs)), strict=True)
        for position, (first, second) in enumerate(pairs):
            by_position = first.shape != second.shape
            if by_position and position not in given.masks and position in scored:
                return "the padded positions are scored"
            if differ(*_real_positions(first, second, row), allowed):
                return "the padding changes the model's output"
    return None


def _real_positions(
    first: np.ndarray, second: np.ndarray, row: PaddedRow
) -> tuple[np.ndarray, np.ndarray]:
    """Of outputs with a value for each position, those that are not the padding's."""
    index = []
    for lengths in zip(first.shape, second.shape, strict=True):
        real = max(lengths[0] * (row.width - row.length) // row.width, 1)
        real = min(real, *lengths) if lengths[0] != lengths[1] else lengths[0]
        index.append(slice(real) if row.at_end else slice(-real, None))
    return first[tuple(index)], second[tuple(index)]
