"""A fit's learning rate and the KL's price, which let new layers learn with no tuning.

A constant prediction costs no KL, and so is a local minimum of every bound. Training leaves it
only if it takes long steps, and if the KL is cheap until the model tells its inputs apart. It
ends on a low bound only if the steps are short by then, since the KL pays for all jitter.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import bases
from keras_pacbayes.models.record import BoundState

RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)

# A fit of this many steps starts at the optimizer's own rate, and a shorter one higher.
_STEPS_AT_OWN_RATE = 50_000
# In prior scales. Much longer steps diverge.
_LONGEST_STEP = 0.16
# On JAX each change copies the model's state.
_CHANGES = 50

# From this skill on, the KL has its whole price.
_FULL_SKILL = 0.6
# Skill is measured on about this many of the latest rows.
SKILL_ROWS = 2048

# In nats a row.
_LARGEST_LOSS = 3.0


def skill(losses: Tensor) -> Tensor:
    """1 - loss / blind loss, of a pair of those. The blind one is for another row's label.

    It is 0 for any model that ignores its input, and 1 for a perfect one, or if nothing is known.
    """
    return 1 - ops.divide_no_nan(losses[0], losses[1])


def kl_price(losses: Tensor, kl_per_row: Tensor) -> Tensor:
    """The share of the KL's gradient that training heeds.

    It rises with the KL too, or a model with nothing to learn would spend it without limit.
    """
    earned = ops.square(ops.relu(skill(losses)) / _FULL_SKILL)
    return ops.minimum(ops.maximum(earned, ops.square(kl_per_row)), 1.0)


def warm_up(remaining: Tensor) -> Tensor:
    """The ELBO's counterpart of `kl_price`, by the share of the fit that remains.

    A KL that counts whole from the start switches units off before they have learnt anything.
    """
    return (1 - remaining) ** 3


def damping(loss: Tensor) -> Tensor:
    """A factor for the gradient of an unbounded loss. Adam takes long to forget a huge one."""
    return _LARGEST_LOSS / ops.maximum(loss, _LARGEST_LOSS)


def steer_the_rate(callbacks: Sequence[Any]) -> bool:
    return any(isinstance(callback, RATE_CALLBACKS) for callback in callbacks)


class Pace(bases.Callback):
    """Notes how much of a fit remains, and lets the learning rate fall in step, from a peak to 0.

    Args:
        rate: the optimizer's, if it is left to us.
        gain: the most prior scales that a weight moves for a unit step.
        may_stop: whether the fit may end early. Then none of it counts as remaining.
    """

    def __init__(
        self, state: BoundState, rate: keras.Variable | None, gain: float, may_stop: bool
    ) -> None:
        super().__init__()
        self._state, self._rate, self._gain, self._may_stop = state, rate, gain, may_stop
        self._epoch = self._steps = self._longest_epoch = self._next_change = 0

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._epoch, self._steps = epoch, self.params["steps"] or self._longest_epoch

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._longest_epoch = max(self._longest_epoch, batch + 1)
        # Data of unknown length are not paced until one epoch has counted them.
        total, step = self._steps * self.params["epochs"], self._steps * self._epoch + batch
        if not self._next_change <= step < total:
            return
        stretch = math.ceil(total / _CHANGES)
        start = step // stretch * stretch
        self._next_change = min(start + stretch, total)
        remaining = 1 - (start + self._next_change) / 2 / total
        _ = self.model  # On JAX this brings the variables up to date.
        self._state.remaining.assign([0.0 if self._may_stop else remaining])
        own = float(self._state.rates.numpy()[0])
        peak = min(own * math.sqrt(_STEPS_AT_OWN_RATE / total), _LONGEST_STEP / self._gain)
        self._set_rate(max(own, peak) * remaining)

    def restore(self) -> None:
        self._state.remaining.assign([0.0])
        self._set_rate(float(self._state.rates.numpy()[0]))

    def _set_rate(self, rate: float) -> None:
        """Unless the user has set another, which is then theirs to steer."""
        own, last = self._state.rates.numpy()
        if self._rate is not None and np.float32(self._rate.numpy()) == last:
            self._rate.assign(rate)
            self._state.rates.assign(np.array([own, rate], np.float32))
