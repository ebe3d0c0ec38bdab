"""Gaussian weights."""

import numpy as np
from scipy.special import ndtri

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.weights.families.base import Family


class Normal(Family):
    power = 2
    variance = 1.0
    tfp_name = "Normal"

    def noise(self, key: Tensor, shape: tuple[int, ...]) -> Tensor:
        return backend.normal(key, shape)

    def quantile(self, u: np.ndarray) -> np.ndarray:
        return ndtri(u)

    def energy(self, w: Tensor) -> Tensor:
        return 0.5 * w * w

    def kl(self, shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
        return 0.5 * (shift * shift + (xp.expm1(2 * log_scale) - 2 * log_scale))
