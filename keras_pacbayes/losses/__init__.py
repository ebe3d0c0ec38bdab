"""Losses with one value per example, for `PacBayesLoss` and `certify`.

`__all__` is their table: a loss that is listed there can be named, stored and verified.
"""

from keras_pacbayes.losses.classification import BoundedCrossEntropy, ExpectedError, ZeroOne
from keras_pacbayes.losses.dice import Dice
from keras_pacbayes.losses.multi_label import MultiLabelError
from keras_pacbayes.losses.regression import AbsoluteError, OutsideTolerance, SquaredError
from keras_pacbayes.losses.scoring import Brier, Cost, FlooredCrossEntropy
from keras_pacbayes.losses.unbounded import Unbounded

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
