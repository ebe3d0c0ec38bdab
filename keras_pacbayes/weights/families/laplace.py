"""Laplace weights."""

import numpy as np
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.weights.families.base import Family


class Laplace(Family):
    power = 1
    variance = 2.0
    tfp_name = "Laplace"

    def noise(self, key: Tensor, shape: tuple[int, ...]) -> Tensor:
        # The difference of two exponential variables; log1p(-u) is finite for u in [0, 1).
        logs = ops.log1p(-backend.uniform(key, (2, *shape)))
        return logs[0] - logs[1]

    def quantile(self, u: np.ndarray) -> np.ndarray:
        return np.sign(0.5 - u) * np.log(2 * np.minimum(u, 1 - u))

    def energy(self, w: Tensor) -> Tensor:
        return abs(w)

    def kl(self, shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
        distance = xp.abs(shift)
        return distance - log_scale + xp.expm1(log_scale - distance * xp.exp(-log_scale))
