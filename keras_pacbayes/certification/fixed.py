"""Measuring the loss of a network whose weights are fixed."""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.models.inference import FixedWeights
from keras_pacbayes.models.plain import Fixed
from keras_pacbayes.models.usage import Usage


def fixed_means(
    fixed: Fixed,
    sample: Sample,
    usage: Usage,
    noise: np.random.Generator,
    batch_size: int | None,
    scores: Callable[[np.ndarray], list[np.ndarray]],
) -> np.ndarray:
    """`Rows.means` of some functions of the loss."""
    run = FixedWeights(fixed.network, [variable for variable, _ in fixed.weights], sample.threat)
    values = [ops.convert_to_tensor(value) for _, value in fixed.weights]

    def score(rows: Batch) -> np.ndarray:
        outputs = run(values, rows.x, noise, sample.attacked_classes(rows))
        return np.stack(scores(sample.losses(rows, outputs)))

    return sample.means(score, usage.independent_batch_size(batch_size))


def fixed_risk(
    fixed: Fixed,
    sample: Sample,
    usage: Usage,
    noise: np.random.Generator,
    batch_size: int | None = None,
) -> float:
    """The highest empirical risk among the sample's readings."""
    risk = float(fixed_means(fixed, sample, usage, noise, batch_size, lambda v: [v]).max())
    return min(risk, 1.0) if sample.loss.loss.is_bounded else risk
