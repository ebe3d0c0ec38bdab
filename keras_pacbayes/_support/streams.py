"""Random streams that no ordinary seed gives.

Users shuffle and simulate their rows with `default_rng(0)`. A split drawn from that same stream
undoes their shuffle, and weights drawn from it depend on their rows.
"""

import hashlib

import numpy as np


def private_seed(purpose: str, *numbers: int) -> int:
    """A seed for one purpose. Stored certificates rely on it."""
    text = " ".join(["keras-pacbayes", purpose, *map(str, numbers)])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16], "little")


def private_generator(purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng(private_seed(purpose, *numbers))


def private_permutation(purpose: str, seed: int, count: int) -> np.ndarray:
    """The same in every version of NumPy, and unrelated to that of any other `count`."""
    bits = np.random.PCG64(private_seed(purpose, seed, count)).random_raw(count)
    return np.argsort(bits, kind="stable")
