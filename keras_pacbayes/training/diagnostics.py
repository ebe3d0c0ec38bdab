"""Measures and plots of robustness and calibration. None of them is a guarantee."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.stats import binned_statistic, mannwhitneyu

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import printable
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.attack import PGD, Threat, check_attack, perturbed
from keras_pacbayes.backend.inputs import check_values
from keras_pacbayes.data.sources import Given
from keras_pacbayes.guarantees.reading import Reading, open_labelled
from keras_pacbayes.losses import base
from keras_pacbayes.losses.resolving import share_per_row
from keras_pacbayes.models.history import network_of
from keras_pacbayes.models.predictors import Fixed, keras_predictor
from keras_pacbayes.models.running_checks import reject_attack
from keras_pacbayes.models.scorer import Predictions
from keras_pacbayes.training.cumulant_estimates import CumulantEstimate

Named = Predictions | Mapping[str, Predictions]

_LEAST_RISK = 1e-8
_MOST_POINTS = 2000
_HIGHEST_RATE = 0.2


def adversarial_examples(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    attack: PGD,
    draws: int = 8,
    seed: int = 0,
    batch_size: int = 256,
    loss: Any = "zero_one",
    from_logits: bool | None = None,
) -> np.ndarray:
    """The inputs after `attack`, which at each step averages the gradient over new draws.

    Args:
        model: a stochastic model, or a plain one.
        x: one array of floats, or a dataset.
        y: the true labels; None with a dataset.
        attack: a `PGD`.
        draws: draws per step. A plain model is run once.
        seed: seeds the draws and the random start.
        batch_size: rows attacked together.
        loss: as for `SelectiveClassifier`.
        from_logits: as for `SelectiveClassifier`.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> moved = adversarial_examples(net, np.zeros((2, 4)), [0, 1], attack=kpb.PGD(0.5))
    >>> float(abs(moved).max())
    0.5
    """
    if check_attack(attack) is None:
        raise ValueError("`attack` must be a `kpb.PGD`. Received: None")
    draws = checks.integer("draws", draws)
    batch_size = checks.integer("batch_size", batch_size)
    noise = np.random.default_rng(checks.integer("seed", seed, minimum=0))
    predictor = keras_predictor(model)
    source, scoring = open_labelled(predictor, Given(x, y), Reading(loss, from_logits=from_logits))
    reject_attack(source)
    threat = Threat(attack, scoring, "`adversarial_examples`")
    evaluator = predictor.evaluator(threat)

    def gradient(classes: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        total = np.zeros(inputs.shape)
        for _ in range(1 if isinstance(predictor, Fixed) else draws):
            values = predictor.draw(noise)
            total += evaluator.slope(classes, values, backend.new_key(noise), 1, inputs)
        return total

    parts: list[np.ndarray] = []
    for batch in source.batches_of(batch_size):
        check_values(network_of(model), batch, batch_size * len(parts))
        of_batch = functools.partial(gradient, threat.classes(batch.y))
        parts.append(perturbed(attack, batch.x, of_batch, noise))
    return np.concatenate(parts)


def detection_auroc(clean: Predictions, other: Predictions) -> float:
    """The chance that an input of `other` gets a higher risk than a clean one; ties count half.

    An input with many pixels or tokens is scored by their mean risk.

    Args:
        clean: the `Predictions` for normal inputs.
        other: those for the inputs to detect.
    """
    negatives, positives = _risk_per_row(clean), _risk_per_row(other)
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
    return _reliability(predictions, y, bins, ignore_label)[-1]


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


def plot_risk_distributions(clean: Predictions, others: Mapping[str, Predictions]) -> Figure:
    """Histograms of the risk of clean inputs and of other sets, each of those with its AUROC.

    Args:
        clean: the `Predictions` for normal inputs.
        others: those for each other set, by name.
    """
    axes = _axes()
    labels = [f"{k}, AUROC {detection_auroc(clean, v):.3f}" for k, v in others.items()]
    risks = [_risk_per_row(each) for each in (clean, *others.values())]
    joined = np.concatenate(risks)
    lowest = min(max(joined[joined > 0].min(initial=1) / 2, _LEAST_RISK), 0.01)
    handles = []
    for risk in risks:
        counts, edges = np.histogram(np.clip(risk, lowest, 1), np.geomspace(lowest, 1, 41))
        handles.append(axes.stairs(counts / len(risk), edges, fill=True, alpha=0.45))
    axes.set(xscale="log", xlabel="estimated risk (lower values in the first bin)")
    axes.set(ylabel="share of inputs", title="Detection, as measured: no guarantee")
    return _with_legend(axes, handles, ["clean", *labels])


def plot_reliability(
    predictions: Named, y: Any, bins: int = 15, ignore_label: int | None = None
) -> Figure:
    """Accuracy against confidence.

    Args:
        predictions: one `Predictions`, or a dict of them by name.
        y: the true labels.
        bins: the number of intervals.
        ignore_label: a label that is not scored.
    """
    axes = _axes()
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    handles, labels = [], []
    for name, each in _named(predictions).items():
        confidence, accuracy, gap = _reliability(each, y, bins, ignore_label)
        handles += axes.plot(confidence, accuracy, marker="o")
        labels.append(f"{name}, calibration error {gap:.3f}")
    axes.set(xlabel="confidence (1 - estimated risk)", ylabel="accuracy", title="Reliability")
    return _with_legend(axes, handles, labels)


def plot_risk_coverage(predictions: Named, y: Any, ignore_label: int | None = None) -> Figure:
    """The error among accepted inputs against their share.

    Args:
        predictions: one `Predictions`, or a dict of them by name.
        y: the true labels.
        ignore_label: a label that is not scored.
    """
    axes = _axes()
    handles = []
    for each in _named(predictions).values():
        coverage, error = risk_coverage(each, y, ignore_label)
        shown = np.unique(np.linspace(0, len(coverage) - 1, _MOST_POINTS).astype(int))
        handles += axes.plot(coverage[shown], error[shown], marker="." if len(shown) < 50 else "")
    axes.set(xlabel="share accepted", ylabel="error among accepted", title="Risk and coverage")
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _with_legend(axes, handles, list(_named(predictions)))


def plot_rate_functions(cumulants: Mapping[str, CumulantEstimate]) -> Figure:
    """Compares models by `chernoff.estimate_cumulant`. A higher rate means a smaller likely gap.

    Measure them on rows that none of the models was trained on.

    Args:
        cumulants: each model's estimate, by name.
    """
    if not cumulants or not all(isinstance(each, CumulantEstimate) for each in cumulants.values()):
        raise ValueError("`cumulants` must be a dict of results of `chernoff.estimate_cumulant`.")
    axes = _axes()
    handles = []
    for each in cumulants.values():
        rates = np.linspace(0, 1, 21)[1:] ** 2 * _HIGHEST_RATE
        handles += axes.plot([0, *map(each.inverse_rate, rates)], [0, *rates])
    axes.set(xlabel="risk - empirical risk", ylabel="rate", title="Rate functions (estimates)")
    return _with_legend(axes, handles, list(cumulants))


def _reliability(
    predictions: Predictions, y: Any, bins: int, ignore_label: int | None
) -> tuple[np.ndarray, np.ndarray, float]:
    """The confidence and accuracy in each interval that is not empty, and their mean gap."""
    risk, wrong = _outcomes(predictions, y, ignore_label)
    columns = [1 - risk, ~wrong, np.ones_like(risk)]
    bins = checks.integer("bins", bins)
    sums = binned_statistic(1 - risk, columns, "sum", bins, range=(0, 1)).statistic
    confidence, right, counts = sums[:, sums[2] > 0]
    return confidence / counts, right / counts, float(np.abs(confidence - right).sum() / len(risk))


def _risk_per_row(predictions: Predictions) -> np.ndarray:
    return share_per_row(_checked(predictions).risk, predictions.unmasked)


def _outcomes(
    predictions: Predictions, y: Any, ignore_label: int | None
) -> tuple[np.ndarray, np.ndarray]:
    shape, given = _checked(predictions).probabilities.shape, np.asarray(y)
    if given.shape[:1] != shape[:1]:
        raise ValueError(f"`y` has shape {given.shape}, and there are {shape[0]} predictions.")
    classes = base.read_classes(given, shape, ignore_label, soft=False)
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


def _axes() -> Axes:
    return Figure(figsize=(6, 4), layout="constrained").subplots()


def _named(predictions: Named) -> Mapping[str, Predictions]:
    return predictions if isinstance(predictions, Mapping) else {"predictions": predictions}


def _with_legend(axes: Axes, handles: list[Any], labels: list[str]) -> Any:
    # Set afterwards, or matplotlib would drop a name with "_" and read "$" as mathematics.
    legend = axes.legend(handles, ["x"] * len(handles), loc="best")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=printable(str(label)), parse_math=False)
    return axes.figure
