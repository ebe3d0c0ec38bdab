"""Measuring the loss of a network whose weights are fixed."""

import functools
from collections.abc import Callable

import numpy as np

from keras_pacbayes import _graph
from keras_pacbayes._devices import Resident
from keras_pacbayes.certification.rows import Rows
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.certification.work import BATCHES_PER_PART, Part, Work
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.models.inference import FixedWeights, slices
from keras_pacbayes.models.plain import Fixed
from keras_pacbayes.models.tolerance import rounding_tolerance
from keras_pacbayes.models.usage import Usage

_ROUNDING_TRIALS = 2


def row_means(
    rows: Rows,
    score: Callable[[Batch, np.random.Generator], np.ndarray],
    batch_size: int,
    work: Work,
    title: str,
) -> np.ndarray:
    """For each of a batch's stacked scores and each reading, the mean over all rows."""

    def measure(block: Batch, positions: np.ndarray, noise: np.random.Generator) -> np.ndarray:
        scores = np.concatenate([score(batch, noise) for batch in slices(block, batch_size)], 1)
        return scores @ rows.shares[:, positions].T

    parts = (
        Part(block.size, functools.partial(measure, block, positions))
        for block, positions in rows.blocks(BATCHES_PER_PART * batch_size)
    )
    return np.sum(work.run(title, rows, batch_size, parts, rows.census.rows), axis=0)


def fixed_means(
    fixed: Fixed,
    sample: Sample,
    usage: Usage,
    work: Work,
    batch_size: int | None,
    scores: Callable[[np.ndarray], list[np.ndarray]],
) -> np.ndarray:
    """`row_means` of some functions of the loss."""
    run = FixedWeights(fixed.network, [variable for variable, _ in fixed.weights], sample.threat)
    values = Resident([value for _, value in fixed.weights])

    def score(rows: Batch, noise: np.random.Generator) -> np.ndarray:
        outputs = run(values.here(), rows.x, noise, sample.attacked_classes(rows))
        return np.stack(scores(sample.losses(rows, outputs)))

    return row_means(sample, score, usage.independent_batch_size(batch_size), work, "Measuring")


def fixed_risk(
    fixed: Fixed, sample: Sample, usage: Usage, work: Work, batch_size: int | None = None
) -> float:
    """The highest empirical risk among the sample's readings."""
    risk = float(fixed_means(fixed, sample, usage, work, batch_size, lambda v: [v]).max())
    return min(risk, 1.0) if sample.loss.loss.is_bounded else risk


def rounding_slack(fixed: Fixed, sample: Sample, usage: Usage, work: Work) -> float:
    """How far other hardware may move `fixed_risk`.

    It is the mean change in a row's loss when each weight of a matrix moves by the tolerance.
    """
    values = {id(variable): value for variable, value in fixed.weights}
    weights = [
        weight
        for part, own in _graph.weights_of(fixed.network)
        for weight in _graph.parameters_among(part.layer, own)
    ]
    centres = [np.asarray(values.get(id(weight), weight)) for weight in weights]
    run, tolerance = FixedWeights(fixed.network, weights), rounding_tolerance(fixed.network)

    def trial() -> float:
        changes = [
            (tolerance * work.noise.choice([-1, 1], centre.shape) * centre).astype(centre.dtype)
            if centre.ndim > 1
            else np.zeros_like(centre)
            for centre in centres
        ]
        up, down = (Resident([*map(move, centres, changes)]) for move in (np.add, np.subtract))

        def score(rows: Batch, noise: np.random.Generator) -> np.ndarray:
            high, low = (sample.losses(rows, run(end.here(), rows.x, noise)) for end in (up, down))
            return np.abs(high - low)[None]

        return float(row_means(sample, score, usage.batch_size, work, "Measuring").max())

    return max(trial() for _ in range(_ROUNDING_TRIALS))
