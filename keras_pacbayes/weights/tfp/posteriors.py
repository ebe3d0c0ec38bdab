"""The classes that `posterior=` takes, each built from a location, a scale and correlations."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes._support.streams import private_generator
from keras_pacbayes.weights.tfp.live import tfp_distributions

Uniform = Callable[[tuple[int, ...]], np.ndarray]

_RANK = 8
_MOST_CORRELATED = 4096


class MeanField:
    """Independent weights from the class with this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def start(self, size: int) -> np.ndarray | None:
        """The first values of the variable for the correlations, if there is one."""
        return None

    def parameters(self, scale: Tensor, correlations: Tensor) -> dict[str, Tensor]:
        """The class's arguments after `loc`."""
        return {"scale": scale}

    def build(self, loc: Tensor, parameters: Mapping[str, Tensor]) -> Any:
        tfd = tfp_distributions()
        return tfd.Independent(getattr(tfd, self.name)(loc, **parameters), 1)

    def exact_sample(self, posterior: Any, uniform: Uniform) -> np.ndarray:
        """TensorFlow's own samplers may change between versions, and stored seeds must not."""
        return np.asarray(posterior.distribution.quantile(uniform(tuple(posterior.event_shape))))


class FullCovariance(MeanField):
    def start(self, size: int) -> np.ndarray:
        if size > _MOST_CORRELATED:
            raise ValueError(
                f"A full covariance of {size:,} weights is too large; the most is "
                f"{_MOST_CORRELATED:,}. Use `tfd.{LOW_RANK}`, or give it to a smaller layer."
            )
        return np.zeros((size, size), np.float32)

    def parameters(self, scale: Tensor, correlations: Tensor) -> dict[str, Tensor]:
        size = scale.shape[0]
        # There are so many entries that the optimizer's jitter would outweigh what they gain.
        lower = tf.linalg.band_part(correlations, -1, 0) / size
        return {"scale_tril": scale[:, None] * tf.linalg.set_diag(lower, tf.ones_like(scale))}

    def build(self, loc: Tensor, parameters: Mapping[str, Tensor]) -> Any:
        return getattr(tfp_distributions(), self.name)(loc, **parameters)

    def exact_sample(self, posterior: Any, uniform: Uniform) -> np.ndarray:
        loc = np.asarray(posterior.loc)
        return loc + np.sum(np.asarray(posterior.scale_tril) * ndtri(uniform(loc.shape)), axis=1)


class LowRank(FullCovariance):
    def start(self, size: int) -> np.ndarray:
        # At zero the factor has no gradient.
        return private_generator("low rank", size).normal(0, 1e-4 / math.sqrt(size), (size, _RANK))

    def parameters(self, scale: Tensor, correlations: Tensor) -> dict[str, Tensor]:
        return {
            "cov_diag_factor": scale * scale,
            "cov_perturb_factor": scale[:, None] * correlations,
        }

    def exact_sample(self, posterior: Any, uniform: Uniform) -> np.ndarray:
        loc, factor = np.asarray(posterior.loc), np.asarray(posterior.cov_perturb_factor)
        own = np.sqrt(posterior.cov_diag_factor) * ndtri(uniform(loc.shape))
        return loc + own + np.sum(factor * ndtri(uniform((_RANK,))), axis=1)


LOW_RANK = "MultivariateNormalDiagPlusLowRankCovariance"

POSTERIORS: dict[str, MeanField] = {
    "Normal": MeanField("Normal"),
    "Laplace": MeanField("Laplace"),
    "Logistic": MeanField("Logistic"),
    "MultivariateNormalDiag": MeanField("Normal"),
    "MultivariateNormalDiagPlusLowRank": LowRank(LOW_RANK),
    LOW_RANK: LowRank(LOW_RANK),
    "MultivariateNormalTriL": FullCovariance("MultivariateNormalTriL"),
}


def posterior_name(posterior: Any) -> str:
    """Takes a class, or an earlier result of this."""
    name = posterior if isinstance(posterior, str) else getattr(posterior, "__name__", "")
    if name not in POSTERIORS or posterior not in (name, getattr(tfp_distributions(), name, None)):
        raise ValueError(
            f"`posterior` must be one of the classes {', '.join(POSTERIORS)} of TensorFlow "
            f"Probability, and not an instance. Received: {posterior!r}"
        )
    return name
