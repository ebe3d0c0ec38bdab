"""Measurements and plots of robustness, calibration and training. None of them is a guarantee.

In particular, how well a risk score detects shifted or adversarial inputs is measured, not proved.
"""

from typing import TYPE_CHECKING

from keras_pacbayes import _lazy

if TYPE_CHECKING:
    from keras_pacbayes.diagnostics.adversarial import adversarial_examples
    from keras_pacbayes.diagnostics.measures import (
        calibration_error,
        detection_auroc,
        risk_coverage,
    )
    from keras_pacbayes.diagnostics.plots import (
        plot_rate_functions,
        plot_reliability,
        plot_risk_coverage,
        plot_risk_distributions,
    )
    from keras_pacbayes.diagnostics.training import plot_training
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
