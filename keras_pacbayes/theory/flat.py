"""Some of a network's weights as one vector."""

import itertools
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.network.reference import Assignments


def flat_values(variables: Sequence[keras.Variable]) -> np.ndarray:
    return np.concatenate([variable.numpy().ravel() for variable in variables]).astype(np.float32)


def unflattened(variables: Sequence[keras.Variable], flat: Tensor) -> Assignments:
    """Cuts the last axis of `flat` into the variables' shapes, and keeps any axes before it."""
    ends = list(itertools.accumulate(math.prod(variable.shape) for variable in variables))
    return [
        (variable, ops.reshape(flat[..., start:end], (*flat.shape[:-1], *variable.shape)))
        for variable, start, end in zip(variables, [0, *ends], ends, strict=False)
    ]
