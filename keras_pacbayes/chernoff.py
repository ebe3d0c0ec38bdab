"""PAC-Bayes-Chernoff: assumptions to pass as `cumulant=`, and estimates that need none."""

from keras_pacbayes.losses.cumulants import (
    L2,
    Custom,
    EmpiricalInputGradient,
    InputGradient,
    SecondMoment,
    SubGamma,
    SubGaussian,
)
from keras_pacbayes.theory.plug_in import estimate, estimate_cumulant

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
