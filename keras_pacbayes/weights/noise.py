"""A stream of random keys that is saved with the weights."""

import random

import numpy as np
from keras import ops

from keras_pacbayes._backend import backend, bases
from keras_pacbayes._support.aliases import Tensor


class NoiseStream(bases.Layer):
    """Unlike `keras.random.SeedGenerator`, it resumes after loading and differs by replica."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(name="noise", dtype="float32")
        # `keras.utils.set_random_seed` seeds Python's generator.
        generator = np.random.default_rng(random.getrandbits(63) if seed is None else seed)
        first = int(generator.integers(2**31))
        self._state = self.add_weight(
            name="state",
            shape=(2,),
            dtype=backend.stored_key_dtype,
            initializer=lambda shape, dtype: ops.array([first, 0], dtype),
            trainable=False,
            aggregation="none",
        )
        self.built = True

    def next_keys(self, count: int) -> Tensor:
        key = ops.cast(self._state.value, backend.key_dtype)
        self._state.assign(self._state + ops.array([0, 1], backend.stored_key_dtype))
        return backend.split_key(backend.replica_key(key), count)
