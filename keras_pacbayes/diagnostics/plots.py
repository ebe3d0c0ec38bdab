"""Plots of estimated risks (the paper's Figures 2 and 3) and of rate functions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_pacbayes._support.text import printable
from keras_pacbayes.diagnostics import measures
from keras_pacbayes.prediction.ensemble import Predictions
from keras_pacbayes.theory.plug_in import CumulantEstimate

Named = Predictions | Mapping[str, Predictions]

_LEAST_RISK = 1e-8
_MOST_POINTS = 2000
_HIGHEST_RATE = 0.2


def plot_risk_distributions(clean: Predictions, others: Mapping[str, Predictions]) -> Figure:
    """Histograms of the risk of clean inputs and of other sets, each of those with its AUROC.

    Args:
        clean: the `Predictions` for normal inputs.
        others: those for each other set, by name.
    """
    figure, axes = _figure()
    labels = [f"{k}, AUROC {measures.detection_auroc(clean, v):.3f}" for k, v in others.items()]
    risks = [measures.risk_per_row(each) for each in (clean, *others.values())]
    joined = np.concatenate(risks)
    lowest = min(max(joined[joined > 0].min(initial=1) / 2, _LEAST_RISK), 0.01)
    handles = []
    for risk in risks:
        counts, edges = np.histogram(np.clip(risk, lowest, 1), np.geomspace(lowest, 1, 41))
        handles.append(axes.stairs(counts / len(risk), edges, fill=True, alpha=0.45))
    axes.set(xscale="log", xlabel="estimated risk (lower values in the first bin)")
    axes.set(ylabel="share of inputs", title="Detection, as measured: no guarantee")
    _legend(axes, handles, ["clean", *labels])
    return figure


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
    figure, axes = _figure()
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    handles, labels = [], []
    for name, each in _named(predictions).items():
        found = measures.reliability(each, y, bins, ignore_label)
        handles += axes.plot(found.confidence, found.accuracy, marker="o")
        labels.append(f"{name}, calibration error {found.calibration_error:.3f}")
    axes.set(xlabel="confidence (1 - estimated risk)", ylabel="accuracy", title="Reliability")
    _legend(axes, handles, labels)
    return figure


def plot_risk_coverage(predictions: Named, y: Any, ignore_label: int | None = None) -> Figure:
    """The error among accepted inputs against their share.

    Args:
        predictions: one `Predictions`, or a dict of them by name.
        y: the true labels.
        ignore_label: a label that is not scored.
    """
    figure, axes = _figure()
    handles = []
    for each in _named(predictions).values():
        coverage, error = measures.risk_coverage(each, y, ignore_label)
        shown = np.unique(np.linspace(0, len(coverage) - 1, _MOST_POINTS).astype(int))
        handles += axes.plot(coverage[shown], error[shown], marker="." if len(shown) < 50 else "")
    axes.set(xlabel="share accepted", ylabel="error among accepted", title="Risk and coverage")
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _legend(axes, handles, list(_named(predictions)))
    return figure


def plot_rate_functions(cumulants: Mapping[str, CumulantEstimate]) -> Figure:
    """Compares models by `chernoff.estimate_cumulant`. A higher rate means a smaller likely gap.

    Measure them on rows that none of the models was trained on.

    Args:
        cumulants: each model's estimate, by name.
    """
    if not cumulants or not all(isinstance(each, CumulantEstimate) for each in cumulants.values()):
        raise ValueError("`cumulants` must be a dict of results of `chernoff.estimate_cumulant`.")
    figure, axes = _figure()
    handles = []
    for each in cumulants.values():
        rates = np.linspace(0, 1, 21)[1:] ** 2 * _HIGHEST_RATE
        handles += axes.plot([0, *map(each.inverse_rate, rates)], [0, *rates])
    axes.set(xlabel="risk - empirical risk", ylabel="rate", title="Rate functions (estimates)")
    _legend(axes, handles, list(cumulants))
    return figure


def _figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4), layout="constrained")
    return figure, figure.subplots()


def _named(predictions: Named) -> Mapping[str, Predictions]:
    return predictions if isinstance(predictions, Mapping) else {"predictions": predictions}


def _legend(axes: Axes, handles: list[Any], labels: list[str]) -> None:
    # Set afterwards, or matplotlib would drop a name with "_" and read "$" as mathematics.
    legend = axes.legend(handles, ["x"] * len(handles), loc="best")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=printable(str(label)), parse_math=False)
