"""A family of weight distributions, in units of the prior.

A weight is `centre + prior_scale * w`. The prior of w is the family's standard member, and its
posterior is that member moved by `shift` and stretched by `exp(log_scale)`. Working in these
units keeps the KL accurate when the posterior is close to the prior.
"""

import abc
from typing import Any

import numpy as np

from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.weights.tfp.live import tfp_distributions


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

    def as_tfp(self, loc: Tensor, scale: Tensor) -> Any:
        tfd = tfp_distributions()
        return tfd.Independent(getattr(tfd, self.tfp_name)(loc, scale), 1)
