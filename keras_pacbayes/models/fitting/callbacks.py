"""The callbacks of a fit, with ours among them, in the order in which they run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_pacbayes.models.bound_state import EpochTotals
from keras_pacbayes.models.fitting.settling import Settling, steer_the_rate


@contextlib.contextmanager
def with_our_callbacks(callbacks: Any, to_settle: keras.Optimizer | None) -> Iterator[Any]:
    """`to_settle` is the optimizer, if its learning rate is left to us."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        yield callbacks
        return
    listed = [EpochTotals(), *sorted(keras.tree.flatten(callbacks or []), key=_rank)]
    rate = getattr(to_settle, "learning_rate", None)  # Under a schedule it is no variable.
    if not isinstance(rate, keras.Variable) or steer_the_rate(listed):
        yield listed
        return
    settling = Settling(rate)
    try:
        yield [settling, *listed]
    finally:  # The next fit starts at the full rate, even after an error.
        settling.restore()


def _rank(callback: Any) -> int:
    """Those that add to the logs go first, so that any other can monitor their values."""
    if getattr(callback, "runs_last", False):
        return 1
    return -1 if getattr(callback, "adds_logs", False) else 0
