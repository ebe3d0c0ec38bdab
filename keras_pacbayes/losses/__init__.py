"""Losses with one value per example, for `PacBayesLoss` and `certify`.

`__all__` is their table: a loss that is listed there can be named, stored and verified.
"""

from keras_pacbayes.losses.classification import (
    BoundedCrossEntropy,
    Brier,
    Cost,
    Dice,
    ExpectedError,
    FlooredCrossEntropy,
    MultiLabelError,
    ZeroOne,
)
from keras_pacbayes.losses.regression import (
    AbsoluteError,
    OutsideTolerance,
    SquaredError,
    Unbounded,
)

__all__ = [
    "AbsoluteError",
    "BoundedCrossEntropy",
    "Brier",
    "Cost",
    "Dice",
    "ExpectedError",
    "FlooredCrossEntropy",
    "MultiLabelError",
    "OutsideTolerance",
    "SquaredError",
    "Unbounded",
    "ZeroOne",
]
