"""Learning rates that callbacks can set, which Keras forbids under a schedule."""

import math
from collections.abc import Sequence

import keras

RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)

Callbacks = Sequence[keras.callbacks.Callback]


def may_set_the_rate(callbacks: Callbacks) -> bool:
    def is_users_code(callback: keras.callbacks.Callback) -> bool:
        is_known = type(callback).__module__.startswith(("keras.", "keras_pacbayes."))
        return not is_known or isinstance(callback, keras.callbacks.LambdaCallback)

    return any(isinstance(each, RATE_CALLBACKS) or is_users_code(each) for each in callbacks)


def check_schedule(optimizer: keras.Optimizer, callbacks: Callbacks) -> None:
    has_schedule = not isinstance(optimizer.get_config().get("learning_rate", 0.0), float)
    if has_schedule and any(isinstance(each, RATE_CALLBACKS) for each in callbacks):
        raise ValueError(
            "`net` is compiled with a schedule for its learning rate, so no callback can set the "
            "rate. Leave out one of the two."
        )


def with_decay(callbacks: Callbacks, epochs: int) -> list[keras.callbacks.Callback]:
    """Puts a cosine decay by epoch first, unless a callback is there to steer the rate."""
    if not may_set_the_rate(callbacks) or any(isinstance(c, RATE_CALLBACKS) for c in callbacks):
        return list(callbacks)

    def decayed(epoch: int, rate: float) -> float:
        # As a factor, so that it keeps whatever another callback has done.
        now, before = (1 + math.cos(math.pi * each / epochs) for each in (epoch, max(epoch - 1, 0)))
        return rate * now / before

    return [keras.callbacks.LearningRateScheduler(decayed), *callbacks]
