"""How well estimated risks match and rank real errors."""

from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binned_statistic, mannwhitneyu

from keras_pacbayes._support import validate
from keras_pacbayes.losses import labels
from keras_pacbayes.losses.binding.decisions import share_per_row
from keras_pacbayes.prediction.ensemble import Predictions


class Bins(NamedTuple):
    """For each confidence interval that holds any prediction."""

    confidence: np.ndarray
    accuracy: np.ndarray
    share: np.ndarray

    @property
    def calibration_error(self) -> float:
        return float(self.share @ np.abs(self.confidence - self.accuracy))


def detection_auroc(clean: Predictions, other: Predictions) -> float:
    """The chance that an input of `other` gets a higher risk than a clean one; ties count half.

    An input with many pixels or tokens is scored by their mean risk.

    Args:
        clean: the `Predictions` for normal inputs.
        other: those for the inputs to detect.
    """
    negatives, positives = risk_per_row(clean), risk_per_row(other)
    pairs = len(positives) * len(negatives)
    return float(mannwhitneyu(positives, negatives, method="asymptotic").statistic / pairs)


def calibration_error(
    predictions: Predictions, y: Any, bins: int = 15, ignore_label: int | None = None
) -> float:
    """The mean gap between 1 - risk and the accuracy, over `bins` intervals of equal width.

    Args:
        predictions: from `SelectiveClassifier.predict`.
        y: the true labels.
        bins: the number of intervals.
        ignore_label: a label that is not scored.
    """
    return reliability(predictions, y, bins, ignore_label).calibration_error


def risk_coverage(
    predictions: Predictions, y: Any, ignore_label: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold that changes anything: the share accepted, and the error among those.

    Args:
        predictions: from `SelectiveClassifier.predict`.
        y: the true labels.
        ignore_label: a label that is not scored.
    """
    risk, wrong = _outcomes(predictions, y, ignore_label)
    _, level, counts = np.unique(risk, return_inverse=True, return_counts=True)
    accepted = np.cumsum(counts)
    return accepted / len(risk), np.cumsum(np.bincount(level, wrong)) / accepted


def reliability(predictions: Predictions, y: Any, bins: int, ignore_label: int | None) -> Bins:
    risk, wrong = _outcomes(predictions, y, ignore_label)
    columns = [1 - risk, ~wrong, np.ones_like(risk)]
    bins = validate.integer("bins", bins)
    sums = binned_statistic(1 - risk, columns, "sum", bins, range=(0, 1)).statistic
    confidence, right, counts = sums[:, sums[2] > 0]
    return Bins(confidence / counts, right / counts, counts / len(risk))


def risk_per_row(predictions: Predictions) -> np.ndarray:
    return share_per_row(_checked(predictions).risk, predictions.unmasked)


def _outcomes(
    predictions: Predictions, y: Any, ignore_label: int | None
) -> tuple[np.ndarray, np.ndarray]:
    shape, given = _checked(predictions).probabilities.shape, np.asarray(y)
    if given.shape[:1] != shape[:1]:
        raise ValueError(f"`y` has shape {given.shape}, and there are {shape[0]} predictions.")
    classes = labels.read_classes(given, shape, ignore_label, soft=False)
    counted = predictions.unmasked & (classes != ignore_label)
    if not counted.any():
        raise ValueError("There is nothing to score: every label is ignored or masked.")
    return predictions.risk[counted], (predictions.classes != classes)[counted]


def _checked(predictions: Any) -> Predictions:
    if not isinstance(predictions, Predictions):
        raise ValueError(
            "Expected the result of `SelectiveClassifier.predict`. "
            f"Received: an object of type {type(predictions).__name__}"
        )
    return predictions
