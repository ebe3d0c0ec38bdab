"""Keras callbacks for stochastic models. They install as `keras_pacbayes.callbacks`."""

from .bound_monitor import BoundMonitor, CertifyOnEnd
from .sgd_density import SGDDensityMonitor

__all__ = ["BoundMonitor", "CertifyOnEnd", "SGDDensityMonitor"]
