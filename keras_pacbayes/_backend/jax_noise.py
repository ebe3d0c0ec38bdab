"""The numbers of `jax.random.normal`, made several times faster on a CPU.

There JAX runs its generator, Threefry, as a loop that goes over whole arrays in every round.
Written out, all rounds compile to one pass.
"""

import functools
import math

import jax
import numpy as np
from jax import lax

from keras_pacbayes._support.aliases import Tensor

# Of Threefry-2x32 with 20 rounds (Salmon et al., 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_KEY_INJECTIONS = 5

_ABOVE_MINUS_ONE = np.nextafter(np.float32(-1), np.float32(0))


@functools.partial(jax.jit, static_argnames="shape")
def normal(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    def draw() -> Tensor:
        uniform = (_bits(key, math.prod(shape)) >> 9).astype("float32") * 2.0**-23
        return math.sqrt(2) * lax.erf_inv(2 * uniform + _ABOVE_MINUS_ONE).reshape(shape)

    # A branch's result is stored. Otherwise XLA would make the numbers again for each use.
    return lax.cond(key[0] < key[1], draw, lambda: draw())


def _bits(key: Tensor, count: int) -> Tensor:
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left, right = words[0], lax.iota("uint32", count) + words[1]
    for injection in range(1, _KEY_INJECTIONS + 1):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            left = left + right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left = left + words[injection % 3]
        right = right + words[(injection + 1) % 3] + injection
    return left ^ right
