"""Learning rates that callbacks can set, which Keras forbids under a schedule."""

import math
from collections.abc import Sequence

import keras

from keras_pacbayes.models.fitting.settling import steer_the_rate
from keras_pacbayes.network.graph import is_users_code

Callbacks = Sequence[keras.callbacks.Callback]


def may_set_the_rate(callbacks: Callbacks) -> bool:
    return steer_the_rate(callbacks) or any(
        is_users_code(each) or isinstance(each, keras.callbacks.LambdaCallback)
        for each in callbacks
    )


def check_schedule(optimizer: keras.Optimizer, callbacks: Callbacks) -> None:
    has_schedule = not isinstance(optimizer.get_config().get("learning_rate", 0.0), float)
    if has_schedule and steer_the_rate(callbacks):
        raise ValueError(
            "`net` is compiled with a schedule for its learning rate, so no callback can set the "
            "rate. Leave out one of the two."
        )


def with_decay(callbacks: Callbacks, epochs: int) -> list[keras.callbacks.Callback]:
    """Puts a cosine decay by epoch first, unless a callback is there to steer the rate."""
    if not may_set_the_rate(callbacks) or steer_the_rate(callbacks):
        return list(callbacks)

    def decayed(epoch: int, rate: float) -> float:
        # As a factor, so that it keeps whatever another callback has done.
        now, before = (1 + math.cos(math.pi * each / epochs) for each in (epoch, max(epoch - 1, 0)))
        return rate * now / before

    return [keras.callbacks.LearningRateScheduler(decayed), *callbacks]
