"""Running a classifier on labelled rows."""

import keras
import numpy as np
from scipy.special import logsumexp

from keras_pacbayes.data.census import reread
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.losses.binding.decisions import NO_CLASS, DecisionRule
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.proofs.metrics.events import Observations


def observe(
    meter: Meter, predictor: Predictor, rule: DecisionRule, passes: int = 1
) -> Observations:
    labels = _labels_of(meter.rows)
    predicted, ranks = np.empty((2, passes, len(labels)), np.int32)
    scores = np.empty((len(labels), 0))
    for number, positions, outputs in meter.outputs_by_row(predictor, passes):
        decisions = rule.read(*outputs)
        is_valid = decisions.unmasked & (decisions.classes != NO_CLASS)
        predicted[number, positions] = np.where(is_valid, decisions.classes, NO_CLASS)

        values = np.asarray(keras.tree.flatten(outputs.values)[rule.position], np.float64)
        values = np.where(is_valid[:, None], values.reshape(len(positions), -1), np.nan)
        if values.shape[1] == 1:
            values = np.concatenate([-values, values], axis=1)
        elif rule.from_logits:
            values = _log_odds(values)
        true = np.take_along_axis(values, labels[positions, None], axis=1)
        ranks[number, positions] = np.sum(~(values < true), axis=1)
        if not scores.size:
            scores = np.empty((len(labels), values.shape[1]))
        scores[positions] = values
    return Observations(labels, predicted, ranks, scores)


def _labels_of(rows: Rows) -> np.ndarray:
    labels = np.empty(rows.census.rows, np.int64)
    for chunk, positions in reread(rows.source, rows.census, rows.read_labels):
        labels[positions] = rows.read_labels(chunk.y)[0]
    return labels


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """They rise with the probabilities, and do not round to ties as those do near 1."""
    logits = np.clip(logits, -1e300, 1e300)
    is_top = np.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)
    below_top = logsumexp(np.where(is_top, -np.inf, logits), axis=1, keepdims=True)
    total = logsumexp(logits, axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        others = total + np.log1p(-np.exp(logits - total))
    return logits - np.where(is_top, below_top, others)
