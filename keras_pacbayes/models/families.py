"""The families of weight distributions, in units of the prior.

A weight is `centre + prior_scale * w`. The prior of w is the family's standard member, and its
posterior is that member moved by `shift` and stretched by `exp(log_scale)`. Working in these units
keeps the KL accurate when the posterior is close to the prior.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import ndtri

from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.keras_private import tf


@dataclass(frozen=True)
class Family:
    """A density proportional to exp(-energy(w)), where the energy is |w|^power / power.

    Attributes:
        noise: draws from the standard member, given a key and a shape.
        quantile: the standard member's inverse distribution function.
        kl: KL(posterior || prior) for each weight, given its shift and log scale.
    """

    tfp_name: str
    power: int
    variance: float
    energy: Callable[[Tensor], Tensor]
    noise: Callable[[Tensor, tuple[int, ...]], Tensor]
    quantile: Callable[[np.ndarray], np.ndarray]
    kl: Callable[[Tensor, Tensor, Namespace], Tensor]

    def log_ratio(self, noise: Tensor, draw: Tensor, log_scale: Tensor) -> Tensor:
        """Log prior - log posterior for each weight of the draw that `noise` gave."""
        return self.energy(noise) - self.energy(draw) + log_scale

    def as_tfp(self, loc: Tensor, scale: Tensor) -> Any:
        tfd = tfp_distributions()
        return tfd.Independent(getattr(tfd, self.tfp_name)(loc, scale), 1)


def _normal_kl(shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
    return 0.5 * (shift * shift + (xp.expm1(2 * log_scale) - 2 * log_scale))


def _laplace_noise(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    # The difference of two exponential variables; log1p(-u) is finite for u in [0, 1).
    logs = ops.log1p(-backend.uniform(key, (2, *shape)))
    return logs[0] - logs[1]


def _laplace_quantile(u: np.ndarray) -> np.ndarray:
    return np.sign(0.5 - u) * np.log(2 * np.minimum(u, 1 - u))


def _laplace_kl(shift: Tensor, log_scale: Tensor, xp: Namespace) -> Tensor:
    distance = xp.abs(shift)
    return distance - log_scale + xp.expm1(log_scale - distance * xp.exp(-log_scale))


FAMILIES = {
    "normal": Family("Normal", 2, 1.0, lambda w: 0.5 * w * w, backend.normal, ndtri, _normal_kl),
    "laplace": Family("Laplace", 1, 2.0, abs, _laplace_noise, _laplace_quantile, _laplace_kl),
}


def tfp_distributions() -> Any:
    # TensorFlow Probability takes seconds to import, and the built-in families train without it.
    return importlib.import_module("tensorflow_probability").distributions


def as_float64(tensor: Tensor) -> Tensor:
    if keras.backend.backend() == "tensorflow":
        return tf.cast(tensor, "float64")
    return np.asarray(tensor, np.float64)


def live(compute: Callable[[], Tensor], variables: Sequence[keras.Variable]) -> Tensor:
    """Computed anew, with gradients, at each use. On JAX it is computed once, now."""
    now = compute()
    if keras.backend.backend() != "tensorflow":
        return now
    deferred = importlib.import_module("tensorflow_probability").util.DeferredTensor
    first, *others = (variable.value for variable in variables)
    return deferred(first, lambda _: compute(), now.dtype, now.shape, also_track=others)
