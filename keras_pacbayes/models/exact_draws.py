"""Posterior draws that a seed reproduces on any back end, with their density in float64."""

import math
from typing import NamedTuple

import numpy as np

from keras_pacbayes.models.stochastic_model import StochasticModel

_BITS = 52


class ExactDraw(NamedTuple):
    """Values for `model.centres()`, and log posterior - log prior before they were rounded."""

    values: list[np.ndarray]
    log_ratio: float


def exact_draw(model: StochasticModel, seed: int, number: int = 0) -> ExactDraw:
    """Draw `number` of the sequence that `seed` stands for. Stored files rely on this sequence."""
    # NumPy promises never to change a bit generator's stream, unlike that of its samplers.
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(number,)))

    def uniform(shape: tuple[int, ...]) -> np.ndarray:
        raw = bits.random_raw(math.prod(shape)) >> np.uint64(64 - _BITS)
        return ((raw + 0.5) * 2.0**-_BITS).reshape(shape)

    draws = [each.exact_sample(uniform) for each in model.distributions]
    values = [value for weights, _ in draws for value in weights]
    return ExactDraw(values, math.fsum(log_ratio for _, log_ratio in draws))
