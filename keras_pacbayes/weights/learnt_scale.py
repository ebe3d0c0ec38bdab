"""A prior's scale that trains, on a grid that is fixed beforehand and paid for.

The posterior is held in units of that scale, so a layer can grow at no cost in KL. The scale is
rounded to the grid in training too, so the network that trains is the one that is certified.
Stored models rely on these numbers.
"""

import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Namespace, Tensor

GRID_SIZE = 256

_STEPS_PER_DOUBLING = 16
_LOWEST = -96

# Grid steps for a unit step of the optimizer. A power of two rounds alike in any precision.
_GAIN = 256.0

# Prior scales that a weight moves for a unit step of the optimizer, and the same for its log scale.
SHIFT_GAIN = LOG_SCALE_GAIN = 16.0

# Where the scale starts, as a multiple of the layer's root-mean-square weight. From a wide head on
# quiet features, training finds far lower bounds than from noise of one size throughout.
HEAD_SHARE, BODY_SHARE = 5.0, 0.35


def growth(raw: Tensor, xp: Namespace) -> Tensor:
    """The scale as a multiple of the first one. The gradient ignores the rounding."""
    position = xp.clip(_GAIN * raw, _LOWEST, _LOWEST + GRID_SIZE - 1)
    if xp is np:
        return 2.0 ** (np.round(position) / _STEPS_PER_DOUBLING)
    on_grid = ops.stop_gradient(ops.round(position)) + (position - ops.stop_gradient(position))
    return ops.power(2.0, on_grid / _STEPS_PER_DOUBLING)
