"""Priors and posteriors that TensorFlow Probability samples and scores."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import ndtri

from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.data.splitting import private_generator
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.distribution import Moments, WeightDistribution, cut_like, flat_vector
from keras_pacbayes.models.families import live, tfp_distributions

PriorConfig = dict[str, Any]
Uniform = Callable[[tuple[int, ...]], np.ndarray]

_STANDARD_NORMAL = {"class": "Normal", "parameters": {"loc": 0.0, "scale": 1.0}}

_WITHOUT_EFFECT = ("name", "validate_args", "allow_nan_stats", "dtype")
_EXAMPLE = "such as `tfd.StudentT(4.0, 0.0, 1.0)`"

LOW_RANK = "MultivariateNormalDiagPlusLowRankCovariance"
_RANK = 8
_MOST_CORRELATED = 4096

_DRAWS_FOR_ESTIMATE = 16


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


POSTERIORS: dict[str, MeanField] = {
    "Normal": MeanField("Normal"),
    "Laplace": MeanField("Laplace"),
    "Logistic": MeanField("Logistic"),
    "MultivariateNormalDiag": MeanField("Normal"),
    "MultivariateNormalDiagPlusLowRank": LowRank(LOW_RANK),
    LOW_RANK: LowRank(LOW_RANK),
    "MultivariateNormalTriL": FullCovariance("MultivariateNormalTriL"),
}


def tfp_settings(prior: Any, posterior: Any, distribution: str) -> dict[str, Any] | None:
    """The arguments `prior=` and `posterior=` as plain data, which they may be already."""
    if prior is None and posterior is None:
        return None
    if distribution != "normal":
        raise ValueError("`prior` and `posterior` take the place of `distribution`. Leave it out.")
    _require_tensorflow()
    prior = _STANDARD_NORMAL if prior is None else _prior_config(prior)
    posterior = "Normal" if posterior is None else posterior
    name = posterior if isinstance(posterior, str) else getattr(posterior, "__name__", "")
    if name not in POSTERIORS or posterior not in (name, getattr(tfp_distributions(), name, None)):
        raise ValueError(
            f"`posterior` must be one of the classes {', '.join(POSTERIORS)} of TensorFlow "
            f"Probability, and not an instance. Received: {posterior!r}"
        )
    return {"prior": prior, "posterior": name}


class TfpDistribution(WeightDistribution):
    """Both are over a layer's weights as one vector, in units of the prior's scale."""

    is_mean_field_gaussian = False
    has_plain_prior = False

    def __init__(
        self, centres: Sequence[keras.Variable], path: str, tfp: Mapping[str, Any], **start: Any
    ) -> None:
        """`tfp` is from `tfp_settings`. `start` may have `prior_scale`, `gain`, `learns_scale`."""
        _require_tensorflow()
        name = f"{tfp['prior']['class']} prior, {tfp['posterior']}"
        super().__init__(centres, path, name, **start)
        self._prior_text = json.dumps(_prior_config(tfp["prior"]), sort_keys=True)
        self._kind = POSTERIORS[tfp["posterior"]]
        first = self._kind.start(self.size)
        self._correlations = None if first is None else self._filled("correlations", first.shape)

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

    def law(self) -> "_TfpStep":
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
        variance = self._standard_posterior("float64" if xp is np else "float32").variance()
        variance = self._unit(xp) ** 2 * (np.asarray(variance) if xp is np else variance)
        return list(map(Moments, self.means(xp), cut_like(self.centres(), variance, xp)))

    def _scalar_prior(self, dtype: str) -> Any:
        return _built_prior(json.loads(self._prior_text), dtype)

    def _standard_posterior(self, dtype: str) -> Any:
        xp = np if dtype == "float64" else ops
        loc, log_scale = (
            tf.cast(flat_vector(parts, xp), dtype) for parts in self._in_prior_units(xp)
        )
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
            "`prior=` and `posterior=` need the TensorFlow back end, on which TensorFlow "
            "Probability runs. Set KERAS_BACKEND=tensorflow, or use "
            '`distribution="normal"` or "laplace".'
        )


def _prior_config(prior: Any) -> PriorConfig:
    """Takes a distribution, or an earlier result of this."""
    config = prior if isinstance(prior, dict) else _described(prior)
    _check_density(_built_prior(config, "float64"))
    return config


def _built_prior(config: PriorConfig, dtype: str) -> Any:
    def built(value: Any) -> Any:
        if isinstance(value, dict):
            return _built_prior(value, dtype)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [built(each) for each in value]
        return value if value is None or isinstance(value, bool) else tf.constant(value, dtype)

    parameters = {name: built(value) for name, value in config["parameters"].items()}
    return _class_named(config["class"])(**parameters)


def _described(distribution: Any) -> PriorConfig:
    tfd, name = tfp_distributions(), type(distribution).__name__
    # A subclass could compute anything, and could not be loaded.
    is_tfp = isinstance(distribution, tfd.Distribution)
    if not is_tfp or type(distribution) is not _class_named(name):
        raise ValueError(
            f"`prior` must be an instance of one of TensorFlow Probability's own distributions, "
            f"{_EXAMPLE}. Received: {distribution!r}"
        )

    def described(key: str, value: Any) -> Any:
        if isinstance(value, tfd.Distribution):
            return _described(value)
        if isinstance(value, list | tuple) and any(isinstance(v, tfd.Distribution) for v in value):
            return [_described(each) for each in value]
        try:
            is_plain = value is None or isinstance(value, bool)
            return value if is_plain else np.asarray(value, np.float64).tolist()
        except (TypeError, ValueError):
            raise ValueError(
                f"The `{key}` of `prior` cannot be saved. Use a distribution whose parameters are "
                "numbers or other distributions."
            ) from None

    given = distribution.parameters.items()
    parameters = {key: described(key, value) for key, value in given if key not in _WITHOUT_EFFECT}
    return {"class": name, "parameters": parameters}


def _class_named(name: str) -> Any:
    tfd = tfp_distributions()
    found = getattr(tfd, name, None)
    if not (isinstance(found, type) and issubclass(found, tfd.Distribution)):
        raise ValueError(
            f"`prior` must be one of TensorFlow Probability's own, and {name!r} is not."
        )
    return found


def _check_density(prior: Any) -> None:
    """Outside its support, or between its atoms, `log_prob` returns numbers that are no density."""
    if list(prior.batch_shape) or list(prior.event_shape):
        raise ValueError(f"`prior` is for each single weight, so it must be scalar, {_EXAMPLE}.")
    points = 1e-6 * np.sinh(np.linspace(-40, 40, 80_001))
    with np.errstate(all="ignore"):
        logs = np.asarray(prior.log_prob(points))
        mass = np.trapezoid(np.exp(logs), points)
    if not (np.isfinite(logs[np.abs(points) < 10]).all() and abs(mass - 1) < 1e-4):
        raise ValueError(
            f"`prior` must have a density on the whole real line, {_EXAMPLE}. Put its size into "
            f"`prior_scale`. Received: {type(prior).__name__}"
        )
