"""Measurements and plots of robustness, calibration and training. None of them is a guarantee.

In particular, how well a risk score detects shifted or adversarial inputs is measured, not proved.
"""

from typing import TYPE_CHECKING

from keras_pacbayes import _lazy

if TYPE_CHECKING:
    from keras_pacbayes.certificates.training_plot import plot_training
    from keras_pacbayes.training.diagnostics import (
        adversarial_examples,
        calibration_error,
        detection_auroc,
        plot_rate_functions,
        plot_reliability,
        plot_risk_coverage,
        plot_risk_distributions,
        risk_coverage,
    )
else:
    __getattr__, __dir__ = _lazy.exports(__name__)

__all__ = [
    "adversarial_examples",
    "calibration_error",
    "detection_auroc",
    "plot_rate_functions",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_risk_distributions",
    "plot_training",
    "risk_coverage",
]
