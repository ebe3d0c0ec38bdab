"""A random subspace of a layer's weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Namespace, Tensor


class Subspace:
    """Each weight follows one of `dimension` coordinates, with a random sign.

    Coordinates have equal numbers of weights, give or take one. The assignment depends on the
    shapes alone, and stored models rely on it.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], dimension: int) -> None:
        sizes = [math.prod(shape) for shape in shapes]
        # NumPy promises never to change a bit generator's stream, unlike that of its samplers.
        bits = np.random.PCG64(np.random.SeedSequence([dimension, *sizes])).random_raw(sum(sizes))
        coordinates = (np.argsort(bits, kind="stable") % dimension).astype(np.int32)
        signs = 1 - 2 * (bits & np.uint64(1)).astype(np.float32)
        cuts = np.cumsum(sizes)[:-1]
        self._coordinates, self._signs = (
            [part.reshape(shape) for part, shape in zip(np.split(flat, cuts), shapes, strict=True)]
            for flat in (coordinates, signs)
        )

    def spread(self, values: Tensor, xp: Namespace, signed: bool = True) -> list[Tensor]:
        """One value for each weight, from one for each coordinate on the last axis."""
        take: Any = np.take if xp is np else ops.take
        taken = [take(values, each, axis=len(values.shape) - 1) for each in self._coordinates]
        return [t * s for t, s in zip(taken, self._signs, strict=True)] if signed else taken


def share_dimensions(total: int, sizes: Sequence[int]) -> list[int]:
    """Each layer's dimension: by the root of its size, and 0 where that covers all its weights."""
    shares, whole = np.sqrt(sizes), np.zeros(len(sizes), bool)
    while not whole.all():
        wanted = shares * (total - np.sum(np.array(sizes)[whole])) / shares[~whole].sum()
        if not (newly := ~whole & (wanted >= sizes)).any():
            return [0 if w else max(int(d), 1) for w, d in zip(whole, wanted, strict=True)]
        whole |= newly
    return [0] * len(sizes)
