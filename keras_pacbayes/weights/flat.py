"""Several weights as one vector."""

import itertools
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Namespace, Tensor
from keras_pacbayes.network.reference import Assignments


def flat_vector(parts: Sequence[Tensor], xp: Namespace) -> Tensor:
    return xp.concatenate([xp.reshape(part, (-1,)) for part in parts])


def flat_values(variables: Sequence[keras.Variable]) -> np.ndarray:
    return flat_vector([variable.numpy() for variable in variables], np).astype(np.float32)


def cut_like(weights: Sequence[Tensor], flat: Tensor, xp: Namespace) -> list[Tensor]:
    """Cuts the last axis of `flat` into the weights' shapes, and keeps any axes before it."""
    ends = itertools.accumulate((math.prod(weight.shape) for weight in weights), initial=0)
    return [
        xp.reshape(flat[..., start:end], (*flat.shape[:-1], *weight.shape))
        for weight, (start, end) in zip(weights, itertools.pairwise(ends), strict=True)
    ]


def unflattened(variables: Sequence[keras.Variable], flat: Tensor) -> Assignments:
    return list(zip(variables, cut_like(variables, flat, ops), strict=True))
