"""PAC-Bayes-Chernoff: assumptions to pass as `cumulant=`, and estimates that need none."""

from typing import TYPE_CHECKING

from keras_pacbayes import _lazy
from keras_pacbayes.losses.cumulants import (
    L2,
    Custom,
    EmpiricalInputGradient,
    InputGradient,
    SecondMoment,
    SubGamma,
    SubGaussian,
)

if TYPE_CHECKING:  # The estimates need Keras, and the assumptions do not.
    from keras_pacbayes.training.cumulant_estimates import estimate, estimate_cumulant
else:
    __getattr__, __dir__ = _lazy.exports(__name__)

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
