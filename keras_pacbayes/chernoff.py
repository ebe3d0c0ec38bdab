"""PAC-Bayes-Chernoff: assumptions to pass as `cumulant=`, and estimates that need none."""

from keras_pacbayes.certification.plug_in import estimate, estimate_cumulant
from keras_pacbayes.losses.cumulants import (
    L2,
    Custom,
    EmpiricalInputGradient,
    InputGradient,
    SecondMoment,
    SubGamma,
    SubGaussian,
)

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
