"""A user's scalar distribution as plain data, so that it loads in safe mode and cannot change."""

from typing import Any

import numpy as np

from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes.weights.tfp.live import tfp_distributions

PriorConfig = dict[str, Any]

STANDARD_NORMAL: PriorConfig = {"class": "Normal", "parameters": {"loc": 0.0, "scale": 1.0}}

_WITHOUT_EFFECT = ("name", "validate_args", "allow_nan_stats", "dtype")
_EXAMPLE = "such as `tfd.StudentT(4.0, 0.0, 1.0)`"


def prior_config(prior: Any) -> PriorConfig:
    """Takes a distribution, or an earlier result of this."""
    config = prior if isinstance(prior, dict) else _described(prior)
    _check_density(built_prior(config, "float64"))
    return config


def built_prior(config: PriorConfig, dtype: str) -> Any:
    def built(value: Any) -> Any:
        if isinstance(value, dict):
            return built_prior(value, dtype)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [built(each) for each in value]
        return value if value is None or isinstance(value, bool) else tf.constant(value, dtype)

    parameters = {name: built(value) for name, value in config["parameters"].items()}
    return _class_named(config["class"])(**parameters)


def _described(distribution: Any) -> PriorConfig:
    tfd, name = tfp_distributions(), type(distribution).__name__
    # A subclass could compute anything, and could not be loaded.
    if not isinstance(distribution, tfd.Distribution) or type(distribution) is not _class_named(
        name
    ):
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
