"""PAC-Bayes-Chernoff: assumptions to pass as `cumulant=`, and estimates that need none."""

from typing import TYPE_CHECKING, Any

from keras_pacbayes.losses.cumulants import (
    L2,
    Custom,
    EmpiricalInputGradient,
    InputGradient,
    SecondMoment,
    SubGamma,
    SubGaussian,
)

if TYPE_CHECKING:
    from keras_pacbayes.training.cumulant_estimates import estimate, estimate_cumulant

__all__ = [
    "L2",
    "Custom",
    "EmpiricalInputGradient",
    "InputGradient",
    "SecondMoment",
    "SubGamma",
    "SubGaussian",
    "estimate",
    "estimate_cumulant",
]


def __getattr__(name: str) -> Any:
    """The estimates need Keras, and the assumptions do not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keras_pacbayes.training import cumulant_estimates

    return getattr(cumulant_estimates, name)
