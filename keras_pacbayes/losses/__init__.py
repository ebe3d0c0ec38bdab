"""Losses in [0, 1], one value per example, for `PacBayesLoss` and `certify`."""

from keras_pacbayes.losses.classification import BoundedCrossEntropy, ExpectedError, ZeroOne
from keras_pacbayes.losses.dice import Dice
from keras_pacbayes.losses.multi_label import MultiLabelError

__all__ = ["BoundedCrossEntropy", "Dice", "ExpectedError", "MultiLabelError", "ZeroOne"]
