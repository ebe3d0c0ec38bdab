"""Lowers the learning rate over a long fit, where the user has left the rate to us.

At a constant rate the weights keep jittering, and the KL pays for every move. A short fit needs all
of its steps at the full rate, so it is left alone.
"""

from collections.abc import Sequence
from typing import Any

import keras

from keras_pacbayes._backend import bases

STEPS_AT_FULL_RATE = 4000

RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


class Settling(bases.Callback):
    """After the first steps, lowers the rate in a straight line to zero at the end of the fit."""

    def __init__(self, rate: keras.Variable) -> None:
        super().__init__()
        self._rate = rate
        self._full_rate = float(rate.numpy())
        self._last_set: float | None = None

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if epoch == 0:  # A resumed fit comes with a lowered rate, which is ours too.
            self._last_set = self._full_rate
        steps_per_epoch = self.params["steps"] or 0  # None for data of unknown length.
        total = steps_per_epoch * self.params["epochs"]
        if total > STEPS_AT_FULL_RATE and not self._is_overruled():
            remaining = total - (epoch + 0.5) * steps_per_epoch
            self._rate.assign(self._full_rate * min(1, remaining / (total - STEPS_AT_FULL_RATE)))
            self._last_set = float(self._rate.numpy())

    def restore(self) -> None:
        if self._last_set is not None and not self._is_overruled():
            self._rate.assign(self._full_rate)

    def _is_overruled(self) -> bool:
        """Whether a callback of the user's has set another rate."""
        return self._last_set not in (None, float(self._rate.numpy()))


def steer_the_rate(callbacks: Sequence[Any]) -> bool:
    return any(isinstance(callback, RATE_CALLBACKS) for callback in callbacks)
