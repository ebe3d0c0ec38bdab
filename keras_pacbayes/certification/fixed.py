"""Measuring the loss of a network whose weights are fixed."""

import numpy as np
from keras import ops

from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.models.inference import FixedWeights, slices
from keras_pacbayes.models.plain import Fixed
from keras_pacbayes.models.usage import Usage


def fixed_risks(
    fixed: Fixed,
    sample: Sample,
    usage: Usage,
    noise: np.random.Generator,
    batch_size: int | None = None,
) -> np.ndarray:
    """The empirical risk for each of the sample's readings."""
    network, weights = fixed
    run = FixedWeights(network, [variable for variable, _ in weights], sample.threat)
    values = [ops.convert_to_tensor(value) for _, value in weights]
    size = usage.independent_batch_size(batch_size)
    risks = np.zeros(len(sample.shares))
    for chunk, positions in sample.chunks():
        losses = [
            sample.losses(rows, run(values, rows.x, noise, sample.attacked_classes(rows)))
            for rows in slices(chunk, size)
        ]
        risks += sample.shares[:, positions] @ np.concatenate(losses)
    return np.minimum(risks, 1.0)
