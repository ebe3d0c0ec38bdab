"""What a prediction that ignores its input would lose. It explains, and proves nothing."""

import numpy as np

from keras_pacbayes.data.rows import Rows
from keras_pacbayes.losses import Cost, ZeroOne
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis


def baseline_terms(rows: Rows, loss: ModelLoss) -> dict[str, float]:
    """The guessing risk follows from the loss alone, and the constant one from the labels."""
    if len(loss.parts()) != 1:
        return {}
    (part,), terms = loss.parts(), {}
    classes = max(with_class_axis(loss.shapes[part.position])[-1] or 2, 2)
    if isinstance(part.loss, ZeroOne) and loss.is_zero_or_one():
        terms["guessing_risk"] = 1 - 1 / classes
    elif guessing := part.loss.guessing_risk():
        terms["guessing_risk"] = guessing
    if isinstance(part.loss, ZeroOne):
        terms["constant_risk"] = max(1 - _class_shares(rows, loss, classes).max(), 0.0)
    elif isinstance(part.loss, Cost):
        terms["constant_risk"] = (_class_shares(rows, loss, classes) @ part.loss.costs).min()
    # The rounding keeps the figure the same in whatever order the rows were added up.
    return {name: round(float(value), 12) for name, value in terms.items()}


def _class_shares(rows: Rows, loss: ModelLoss, classes: int) -> np.ndarray:
    labels, shares, (part,) = rows.census.classes, rows.shares[0], loss.parts()
    is_per_row = len(loss.shapes[part.position]) <= 2
    if is_per_row and labels.min() >= 0 and part.loss.ignore_label is None:
        return np.bincount(labels, shares, classes)
    totals = np.zeros(classes)
    for chunk, positions in rows.chunks():
        labels = rows.read_labels(chunk.y)[0].reshape(chunk.size, -1)
        counted = labels != part.loss.ignore_label
        each = shares[positions] / np.maximum(counted.sum(axis=1), 1)
        weights = np.broadcast_to(each[:, None], labels.shape)
        totals += np.bincount(labels[counted].astype(np.int64), weights[counted], classes)
    return totals
