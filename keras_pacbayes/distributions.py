"""The families of weight distributions, in units of the prior.

A weight is `centre + prior_scale * w`. The prior of w is the family's standard member, and its
posterior is that member moved by `shift` and stretched by `exp(log_scale)`. Working in these
units keeps the KL accurate when the posterior is close to the prior.
"""

import abc
from typing import Any

import numpy as np
from keras import ops
from scipy.special import ndtri

from keras_pacbayes import _backend
from keras_pacbayes._typing import Namespace, Tensor


class Family(abc.ABC):
    """A density proportional to exp(-|w|^power / power)."""

    power: int
    variance: float
    tfp_name: str

    @abc.abstractmethod
    def noise(self, key: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Draws from the standard member."""

    @abc.abstractmethod
    def quantile(self, u: np.ndarray) -> np.ndarray:
        """The standard member's inverse distribution function."""

    @abc.abstractmethod
    def energy(self, w: Tensor) -> Tensor:
        """|w|^power / power."""

    def log_ratio(self, noise: Tensor, draw: Tensor, log_scale: Tensor) -> Tensor:
        """Log prior - log posterior for each weight of the draw that `noise` gave."""
        return self.energy(noise) - self.energy(draw) + log_scale

    @abc.abstractmethod
    def kl(self, shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
        """KL(posterior || prior) for each weight."""

    def as_tfp(self, loc: np.ndarray, scale: np.ndarray) -> Any:
        # TensorFlow Probability takes seconds to import, and training does not need it.
        from tensorflow_probability import distributions

        return distributions.Independent(getattr(distributions, self.tfp_name)(loc, scale), 1)


class Normal(Family):
    power = 2
    variance = 1.0
    tfp_name = "Normal"

    def noise(self, key: Tensor, shape: tuple[int, ...]) -> Tensor:
        return _backend.normal(key, shape)

    def quantile(self, u: np.ndarray) -> np.ndarray:
        return ndtri(u)

    def energy(self, w: Tensor) -> Tensor:
        return 0.5 * w * w

    def kl(self, shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
        return 0.5 * (shift * shift + (xp.expm1(2 * log_scale) - 2 * log_scale))


class Laplace(Family):
    power = 1
    variance = 2.0
    tfp_name = "Laplace"

    def noise(self, key: Tensor, shape: tuple[int, ...]) -> Tensor:
        # The difference of two exponential variables; log1p(-u) is finite for u in [0, 1).
        logs = ops.log1p(-_backend.uniform(key, (2, *shape)))
        return logs[0] - logs[1]

    def quantile(self, u: np.ndarray) -> np.ndarray:
        return np.sign(0.5 - u) * np.log(2 * np.minimum(u, 1 - u))

    def energy(self, w: Tensor) -> Tensor:
        return abs(w)

    def kl(self, shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
        distance = xp.abs(shift)
        return distance - log_scale + xp.expm1(log_scale - distance * xp.exp(-log_scale))


FAMILIES: dict[str, Family] = {"normal": Normal(), "laplace": Laplace()}
