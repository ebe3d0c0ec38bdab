"""Learning rates that callbacks can set, which Keras forbids under a schedule."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import keras

_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)

Callbacks = Sequence[keras.callbacks.Callback]


def checked_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    listed = [] if callbacks is None else keras.tree.flatten(callbacks)
    if not all(isinstance(each, keras.callbacks.Callback) for each in listed):
        raise ValueError(f"`callbacks` must be a list of Keras callbacks. Received: {callbacks!r}")
    for each in listed:
        if hasattr(each, "check_early"):
            each.check_early()
    return listed


def for_the_prior(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    """Keras's own two read only the epoch and its logs. Any other might read the bound's rows."""
    return [copy.copy(each) for each in callbacks if type(each) in _RATE_CALLBACKS]


def not_for_the_prior(callbacks: Callbacks) -> list[keras.callbacks.Callback]:
    return [each for each in callbacks if type(each) not in _RATE_CALLBACKS]


def may_set_the_rate(callbacks: Callbacks) -> bool:
    def is_users_code(callback: keras.callbacks.Callback) -> bool:
        is_known = type(callback).__module__.startswith(("keras.", "keras_pacbayes."))
        return not is_known or isinstance(callback, keras.callbacks.LambdaCallback)

    return any(isinstance(each, _RATE_CALLBACKS) or is_users_code(each) for each in callbacks)


def has_schedule(optimizer: keras.Optimizer) -> bool:
    return not isinstance(optimizer.get_config().get("learning_rate", 0.0), float)


def with_decay(callbacks: Callbacks, epochs: int) -> list[keras.callbacks.Callback]:
    """Puts a cosine decay by epoch first, unless a callback is there to steer the rate."""
    if not may_set_the_rate(callbacks) or any(isinstance(c, _RATE_CALLBACKS) for c in callbacks):
        return list(callbacks)

    def decayed(epoch: int, rate: float) -> float:
        # As a factor, so that it keeps whatever another callback has done.
        now, before = (1 + math.cos(math.pi * each / epochs) for each in (epoch, max(epoch - 1, 0)))
        return rate * now / before

    return [keras.callbacks.LearningRateScheduler(decayed), *callbacks]
