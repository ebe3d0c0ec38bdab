"""A prior and a posterior that TensorFlow Probability samples and scores."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.weights.distribution import Moments, WeightDistribution
from keras_pacbayes.weights.flat import cut_like, flat_vector
from keras_pacbayes.weights.laws import Law
from keras_pacbayes.weights.tfp.live import live, tfp_distributions
from keras_pacbayes.weights.tfp.posteriors import POSTERIORS, Uniform, posterior_name
from keras_pacbayes.weights.tfp.priors import STANDARD_NORMAL, built_prior, prior_config

_DRAWS_FOR_ESTIMATE = 16


def tfp_settings(prior: Any, posterior: Any, distribution: str) -> dict[str, Any] | None:
    """The arguments `prior=` and `posterior=` as plain data, or None if neither is given."""
    if prior is None and posterior is None:
        return None
    if distribution != "normal":
        raise ValueError("`prior` and `posterior` take the place of `distribution`. Leave it out.")
    _require_tensorflow()
    return {
        "prior": STANDARD_NORMAL if prior is None else prior_config(prior),
        "posterior": "Normal" if posterior is None else posterior_name(posterior),
    }


class TfpDistribution(WeightDistribution):
    """Both are over a layer's weights as one vector, in units of the prior's scale."""

    is_mean_field_gaussian = False
    has_plain_prior = False

    def __init__(
        self,
        centres: Sequence[keras.Variable],
        layer_path: str,
        settings: Mapping[str, Any],
        learns_scale: bool = False,
        prior_scale: float = 1.0,
        gain: float = 1.0,
    ) -> None:
        _require_tensorflow()
        name = f"{settings['prior']['class']} prior, {settings['posterior']}"
        super().__init__(
            centres, layer_path, name, (), prior_scale, gain, learns_scale=learns_scale
        )
        self._prior_text = json.dumps(prior_config(settings["prior"]), sort_keys=True)
        self._kind = POSTERIORS[settings["posterior"]]
        start = self._kind.start(self.size)
        self._correlations = None if start is None else self._filled("correlations", start.shape)

    def start_at_prior(self, prior_scale: float, gain: float) -> None:
        """Or as near to it as the posterior's class allows."""
        super().start_at_prior(prior_scale, gain)
        prior = self._scalar_prior("float64")
        spread = float(prior.scale if hasattr(prior, "scale") else prior.stddev())
        if 0 < spread < math.inf:
            for variable in self._log_scales:
                variable.assign(np.full(variable.shape, math.log(spread) / self._log_scale_gain))
        if self._correlations is not None:
            self._correlations.assign(self._kind.start(self.size))

    def prior_shape(self) -> list[np.ndarray]:
        return [*super().prior_shape(), np.frombuffer(self._prior_text.encode(), np.uint8)]

    @property
    def posterior(self) -> Any:
        def now() -> dict[str, Tensor]:
            return self._kind.parameters(self._live_scale(), self._scaled_correlations("float64"))

        def parameter(name: str) -> Tensor:
            return live(lambda: now()[name], self.weights)

        parameters = {name: parameter(name) for name in now()}
        return self._kind.build(live(self._live_mean, self.weights), parameters)

    @property
    def prior(self) -> Any:
        from tensorflow_probability import bijectors

        tfd, scalar = tfp_distributions(), self._scalar_prior("float64")
        if isinstance(scalar, tfd.Normal) and self._correlations is not None:
            return tfd.MultivariateNormalDiag(*self._live_prior(scalar.loc, scalar.scale))
        if type(scalar) in (tfd.Normal, tfd.Laplace):  # In the form that `kl_divergence` knows.
            return tfd.Independent(type(scalar)(*self._live_prior(scalar.loc, scalar.scale)), 1)
        centre, unit = self._live_prior(0.0, 1.0)
        moved = bijectors.Shift(centre)(bijectors.Scale(unit))
        return tfd.Independent(tfd.TransformedDistribution(scalar, moved), 1)

    def law(self) -> Law:
        return _TfpStep(self)

    def kl(self) -> Tensor:
        if (kl := self.closed_form_kl("float32")) is None:
            raise CertificationError(
                f"The KL of layer {self.layer_path!r} ({self.family_name}) has no closed form, and "
                'a sampled one proves nothing. Certify with `predictor="draw"`, which needs only '
                "the two densities."
            )
        return kl

    def exact_kl(self) -> float:
        kl = self.closed_form_kl("float64")
        return max(float(self.kl() if kl is None else kl), 0.0)

    def kl_estimate(self) -> float:
        if self.closed_form_kl("float32") is not None:
            return self.exact_kl()
        _, log_ratios = self.sample(backend.new_key(np.random.default_rng(0)), _DRAWS_FOR_ESTIMATE)
        return max(-float(np.mean(log_ratios)), 0.0)

    def closed_form_kl(self, dtype: str) -> Tensor | None:
        tfd = tfp_distributions()
        posterior, prior = self._standard_posterior(dtype), self._scalar_prior(dtype)
        if isinstance(posterior, tfd.Independent):
            with contextlib.suppress(NotImplementedError):
                return tf.reduce_sum(tfd.kl_divergence(posterior.distribution, prior))
        if not isinstance(prior, tfd.Normal):
            return None
        # Under a Gaussian prior two moments suffice, without the dense matrices of TFP's own rule.
        spread = posterior.variance() / (2 * prior.variance())
        return tf.reduce_sum(spread - prior.log_prob(posterior.mean())) - posterior.entropy()

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        posterior = self._standard_posterior("float32")
        draws = posterior.sample(count, seed=key)
        return self._weights_of(draws, ops), -self._log_ratio(posterior, draws, "float32")

    def exact_sample(self, uniform: Uniform) -> tuple[list[np.ndarray], float]:
        posterior = self._standard_posterior("float64")
        draw = self._kind.exact_sample(posterior, uniform)
        log_ratio = float(self._log_ratio(posterior, draw, "float64"))
        if not math.isfinite(log_ratio):
            raise CertificationError(
                f"The prior of layer {self.layer_path!r} has no density at the drawn weights. Use "
                "one with wider tails."
            )
        pairs = zip(self._weights_of(draw, np), self.centres(), strict=True)
        return [np.asarray(value, centre.numpy().dtype) for value, centre in pairs], log_ratio

    def sample_prior(self, key: Tensor, count: int, stretch: float = 1.0) -> list[Tensor]:
        draws = self._scalar_prior("float32").sample((count, self.size), seed=key)
        return self._weights_of(stretch * draws, ops)

    def moments(self, xp: Namespace = ops) -> list[Moments]:
        _, variance = self.mean_and_variance(xp)
        return list(map(Moments, self.means(xp), cut_like(self.centres(), variance, xp)))

    def mean_and_variance(self, xp: Namespace) -> tuple[Tensor, Tensor]:
        variance = self._standard_posterior("float64" if xp is np else "float32").variance()
        variance = np.asarray(variance) if xp is np else variance
        return flat_vector(self.means(xp), xp), self._unit(xp) ** 2 * variance

    def _scalar_prior(self, dtype: str) -> Any:
        return built_prior(json.loads(self._prior_text), dtype)

    def _standard_posterior(self, dtype: str) -> Any:
        xp = np if dtype == "float64" else ops
        loc, log_scale = (tf.cast(flat_vector(parts, xp), dtype) for parts in self._parameters(xp))
        scale = tf.exp(log_scale)
        return self._kind.build(loc, self._kind.parameters(scale, self._scaled_correlations(dtype)))

    def _scaled_correlations(self, dtype: str) -> Tensor | None:
        if self._correlations is None:
            return None
        return tf.cast(backend.read(self._gain) * backend.read(self._correlations), dtype)

    def _log_ratio(self, posterior: Any, draws: Tensor, dtype: str) -> Tensor:
        """Log posterior - log prior."""
        prior = tf.reduce_sum(self._scalar_prior(dtype).log_prob(draws), axis=-1)
        return posterior.log_prob(draws) - prior

    def _weights_of(self, flat: Tensor, xp: Namespace) -> list[Tensor]:
        return self._to_weights(cut_like(self.centres(), flat, xp), xp)


class _TfpStep:
    """For one training step. Where the KL has no closed form, the draws' log ratio stands in."""

    def __init__(self, distribution: TfpDistribution) -> None:
        self._distribution, self._sampled_kl = distribution, None

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        values, log_ratios = self._distribution.sample(key, count)
        self._sampled_kl = ops.maximum(-ops.mean(log_ratios), 0.0)
        return values, log_ratios

    def moments(self) -> list[Moments]:
        raise TypeError("Only independent Gaussian weights can be replaced by their moments.")

    def kl(self) -> Tensor:
        kl = self._distribution.closed_form_kl("float32")
        return self._sampled_kl if kl is None else ops.maximum(kl, 0.0)


def _require_tensorflow() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "`prior=` and `posterior=` need the TensorFlow back end, because TensorFlow "
            "Probability does not import on this JAX. Set KERAS_BACKEND=tensorflow, or use "
            '`distribution="normal"` or "laplace".'
        )
