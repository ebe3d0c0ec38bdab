"""The rows and models behind `stored_held_out` and `stored_decisions`."""

import numpy as np

STEPS = np.arange(400)
X = np.stack([STEPS * 0.618034 % 1, STEPS * 0.414214 % 1], axis=1)
Y = (X[:, 1] < X[:, 0]).astype(int)
GROUPS = STEPS // 4


def model(rows):
    return rows[:, 0]


def baseline(rows):
    return rows[:, 0] ** 2
