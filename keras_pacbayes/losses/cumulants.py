"""Assumptions about a loss's lower tail: bounds psi on log E exp(lambda (risk - loss)).

Every constant is the user's claim about new data, in the loss's own units. One that was measured
on the certified rows turns the result into an estimate.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.data.nests import namespace_of


class Weights(NamedTuple):
    """The mean and variance of each stochastic weight, as flat vectors. A draw has variance 0.

    In a subspace the weights are not independent.
    They are float64 NumPy arrays in `certify`, and tensors in training.
    """

    mean: Tensor
    variance: Tensor

    @property
    def squared_norm(self) -> Tensor:
        """E ||weights||^2."""
        squares = self.mean * self.mean + self.variance
        return namespace_of(squares).sum(squares)


class Observed(NamedTuple):
    """What psi may depend on. Each function is called only if it matters.

    Attributes:
        gradient: the mean squared norm of the loss's gradient in the input, on the rows.
        budget: the complexity C.
    """

    weights: Callable[[], Weights]
    gradient: Callable[[], Tensor]
    budget: Tensor
    xp: Namespace


@dataclass(frozen=True, kw_only=True)
class Cumulant(abc.ABC):
    """The base of all assumptions.

    Args:
        second_moment: needed for the Gibbs predictor and an unbounded loss, whose Monte Carlo step
            has no bound otherwise. It must be at least the mean of loss^2 over posterior draws and
            the certified rows. `predictor="draw"` does without it.
    """

    second_moment: float | None = None

    events: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_function = callable(value) and "Callable" in str(field.type)
            if not is_function and not (value is None and field.default is None):
                object.__setattr__(self, field.name, checks.positive(field.name, value))

    @abc.abstractmethod
    def claim(self) -> str:
        """The assumption in a sentence, with its constants."""

    def get_config(self) -> dict[str, Any]:
        import keras

        return keras.saving.serialize_keras_object(dict(vars(self)))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Cumulant":
        import keras

        return cls(**keras.saving.deserialize_keras_object(config))


class Quadratic(Cumulant):
    """psi = lambda^2 variance / (2 (1 - tail lambda))."""

    @property
    def tail(self) -> float:
        return 0.0

    @abc.abstractmethod
    def variance_proxy(self, observed: Observed) -> Tensor: ...


@dataclass(frozen=True)
class SubGaussian(Quadratic):
    """psi = lambda^2 sigma^2 / 2.

    Args:
        sigma: a number that holds for all weights, or a function from `Weights` to the root of
            the mean of sigma(weights)^2 under them.
    """

    sigma: float | Callable[[Weights], Tensor]

    def variance_proxy(self, observed: Observed) -> Tensor:
        return (self.sigma(observed.weights()) if callable(self.sigma) else self.sigma) ** 2

    def claim(self) -> str:
        if callable(self.sigma):
            return (
                "For all weights the loss is sub-Gaussian, and the user's function "
                f"{_name(self.sigma)!r} gives at least the root-mean-square sigma of the posterior."
            )
        return f"For all weights, the loss is sub-Gaussian with sigma = {self.sigma:g}."


@dataclass(frozen=True)
class SubGamma(Quadratic):
    """psi = lambda^2 variance / (2 (1 - scale lambda)), for all weights.

    Args:
        variance: in the loss's units, squared.
        scale: in the loss's units.
    """

    variance: float
    scale: float

    @property
    def tail(self) -> float:
        return self.scale

    def variance_proxy(self, observed: Observed) -> Tensor:
        return self.variance

    def claim(self) -> str:
        return (
            f"For all weights, the loss's lower tail is sub-gamma with variance {self.variance:g} "
            f"and scale {self.scale:g}."
        )


@dataclass(frozen=True)
class SecondMoment(Quadratic):
    """The mildest assumption, which allows heavy tails. It covers the Monte Carlo step too.

    Args:
        value: at least the certified predictor's mean of loss^2 on new data.
    """

    value: float

    def variance_proxy(self, observed: Observed) -> Tensor:
        return self.value

    def claim(self) -> str:
        return f"On new data, this predictor's mean of the squared loss is at most {self.value:g}."


@dataclass(frozen=True)
class L2(Quadratic):
    """psi = 2 constant lambda^2 ||weights||^2, over the stochastic weights.

    It can only hold if the loss is the same for all examples where those weights are 0.

    Args:
        constant: M.
    """

    constant: float

    def variance_proxy(self, observed: Observed) -> Tensor:
        return 4 * self.constant * observed.weights().squared_norm

    def claim(self) -> str:
        return (
            "For all values w of the stochastic weights, the loss's cumulant function is at most "
            f"2 M lambda^2 ||w||^2, with M = {self.constant:g}."
        )


@dataclass(frozen=True)
class InputGradient(Quadratic):
    """psi = constant lambda^2 E ||gradient of the loss in the input||^2 / 2 (log-Sobolev).

    No constant is large enough if labels are noisy.

    Args:
        constant: M.
        mean_square: at least the certified predictor's mean squared gradient norm on new data.
    """

    constant: float
    mean_square: float

    def variance_proxy(self, observed: Observed) -> Tensor:
        return self.constant * self.mean_square

    def claim(self) -> str:
        return (
            f"{_log_sobolev(self.constant)} For this predictor, that mean is at most "
            f"{self.mean_square:g} on new data."
        )


@dataclass(frozen=True)
class EmpiricalInputGradient(Quadratic):
    """`InputGradient`, with the mean squared gradient norm bounded from the rows.

    Args:
        constant: M.
        sigma: for all weights, the squared gradient norm is sub-Gaussian with this sigma.
        largest: its highest value on the certified rows under any posterior draw. Only the Gibbs
            predictor's Monte Carlo step needs it.
    """

    constant: float
    sigma: float
    largest: float | None = None

    events: ClassVar[int] = 2

    def variance_proxy(self, observed: Observed) -> Tensor:
        margin = self.sigma * observed.xp.sqrt(2 * observed.budget)
        return self.constant * (observed.gradient() + margin)

    def claim(self) -> str:
        capped = f", and at most {self.largest:g} on these rows" if self.largest else ""
        return (
            f"{_log_sobolev(self.constant)} The squared norm is sub-Gaussian with sigma = "
            f"{self.sigma:g}{capped}."
        )


@dataclass(frozen=True)
class Custom(Cumulant):
    """Any bound psi(weights, lambda) that is convex in lambda.

    Args:
        expected_psi: a function (`Weights`, lambda) that gives at least the mean of psi under those
            weights. Psi at their mean is not enough. In training, lambda is a vector.
        limit: psi holds for lambdas below this.
    """

    expected_psi: Callable[[Weights, Tensor], Tensor]
    limit: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.expected_psi):
            raise ValueError("`expected_psi` must be a function of (weights, lambda).")
        super().__post_init__()

    def claim(self) -> str:
        return (
            f"For lambdas below {self.limit or math.inf:g}, the user's function "
            f"{_name(self.expected_psi)!r} is at least the posterior's mean of a bound on the "
            "loss's cumulant function that holds for all weights."
        )


ASSUMPTIONS = (*Quadratic.__subclasses__(), Custom)
"""Those above. Keras stores each under its name."""


def check_cumulant(cumulant: Any) -> Cumulant | None:
    if cumulant is not None and not isinstance(cumulant, Quadratic | Custom):
        raise ValueError(
            "`cumulant` must be an assumption from `kpb.chernoff`, such as `SecondMoment(4.0)`. A "
            "cumulant measured on the rows gives no certificate: see `kpb.chernoff.estimate`. "
            f"Received: an object of type {type(cumulant).__name__}"
        )
    return cumulant


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _log_sobolev(constant: float) -> str:
    return (
        "For all weights, the loss's cumulant function is at most M lambda^2 / 2 times the mean "
        f"squared norm of its gradient in the input, with M = {constant:g}. Label noise voids this."
    )
