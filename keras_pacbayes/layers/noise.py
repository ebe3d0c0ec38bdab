"""A stream of random keys that is saved with the weights."""

import random

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _backend
from keras_pacbayes._typing import Tensor


class NoiseStream(keras.Layer):
    """Unlike `keras.random.SeedGenerator`, it resumes after loading and differs by replica."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(name="noise", dtype="float32")
        # `keras.utils.set_random_seed` seeds Python's generator.
        generator = np.random.default_rng(random.getrandbits(63) if seed is None else seed)
        first = int(generator.integers(2**31))
        self._state = self.add_weight(
            name="state",
            shape=(2,),
            dtype=_backend.STORED_KEY_DTYPE,
            initializer=lambda shape, dtype: ops.array([first, 0], dtype),
            trainable=False,
            aggregation="none",
        )
        self.built = True

    def next_keys(self, count: int) -> Tensor:
        key = ops.cast(self._state.value, _backend.KEY_DTYPE)
        self._state.assign(self._state + ops.array([0, 1], _backend.STORED_KEY_DTYPE))
        return _backend.split_key(_backend.replica_key(key), count)
