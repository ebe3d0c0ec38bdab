"""The charts of a result's report."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_pacbayes._text import printable
from keras_pacbayes.certificates import certificate as single
from keras_pacbayes.certificates import plans, rules
from keras_pacbayes.certificates.metrics import result as metrics
from keras_pacbayes.certificates.metrics.table import Answer
from keras_pacbayes.certificates.results import Result

_MOST_METRICS, _MOST_CURVES = 80, 6

_LIGHT, _DARK, _CHOSEN = "#9db4cc", "#1f4e79", "#c2410c"
_LONGEST_LABEL = 64


def charts_of(c: Result) -> dict[str, Figure]:
    """By their captions."""
    charts = {}
    if isinstance(c, single.Certificate):
        charts["From the measured loss to the certified bound."] = _steps_chart(c)
    elif isinstance(c, metrics.CertifiedMetrics):
        lines, caption = metrics.lines(c), "Each measured value, and its certified bound."
        if len(lines) > _MOST_METRICS:
            caption += f" Only the first {_MOST_METRICS} are shown."
        charts[caption] = _metrics_chart(c.answers[:_MOST_METRICS], lines[:_MOST_METRICS])
    elif isinstance(c, rules.CertifiedRule):
        for cut in [cut for cut in c.cuts if cut.curve][:_MOST_CURVES]:
            caption = f"{rules.part_of(c, cut)}: precision and recall on these rows, by threshold."
            charts[caption] = _curve_chart(c, cut)
    spent = {name.removeprefix(plans.AFTER): bound for name, bound in c.terms.items()}
    if stops := {int(count): bound for count, bound in spent.items() if count.isdecimal()}:
        charts["The bound by the labels spent. Only the last is certified."] = _labels_chart(stops)
    return charts


def _curve_chart(c: rules.CertifiedRule, cut: rules.Cut) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes, (recall, precision, is_certified) = figure.subplots(), np.array(cut.curve).T
    if c.metric in (rules.PRECISION, rules.SENSITIVITY):
        span = axes.axhspan if c.metric == rules.PRECISION else axes.axvspan
        span(c.target, 1.02, color="#e2f3e4", label="Required")
    axes.plot(recall, precision, color=_LIGHT, label="Measured")
    axes.plot(
        recall[is_certified > 0], precision[is_certified > 0], ".", color=_DARK, label="Certified"
    )
    chosen = cut.seen.get(rules.SENSITIVITY, math.nan), cut.seen.get(rules.PRECISION, math.nan)
    axes.plot(*chosen, "o", color=_CHOSEN, label="Chosen")
    axes.set(xlabel="Recall (sensitivity)", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    return figure


def _labels_chart(stops: dict[int, float]) -> Figure:
    figure = Figure(figsize=(6.5, 3.2), layout="constrained")
    axes, (counts, bounds) = figure.subplots(), zip(*sorted(stops.items()), strict=True)
    axes.plot(counts, bounds, ".-", color=_LIGHT)
    axes.plot(counts[-1], bounds[-1], "o", color=_DARK)
    axes.set(
        xlabel="Labels", ylabel="Bound", xlim=(0, None), ylim=(min(0, 1.1 * min(bounds)), None)
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _steps_chart(certificate: single.Certificate) -> Figure:
    labels, values, texts = zip(*single.steps(certificate), strict=True)
    figure = Figure(figsize=(7.5, 0.7 + 0.45 * len(labels)), layout="constrained")
    axes, colours = figure.subplots(), [_LIGHT] * (len(labels) - 1) + [_DARK]
    axes.bar_label(axes.barh(labels, values, color=colours), texts, padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    if single.is_rate(certificate):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _metrics_chart(answers: Sequence[Answer], lines: Sequence[metrics.Line]) -> Figure:
    figure = Figure(figsize=(8, 1 + 0.26 * len(answers)), layout="constrained")
    axes, places = figure.subplots(), range(len(answers))
    bounds = [answer.bound for answer in answers]
    measured = [math.nan if answer.measured is None else answer.measured for answer in answers]
    axes.hlines(places, measured, bounds, color=_LIGHT, linewidth=3)
    axes.plot(measured, places, "o", color=_LIGHT, markeredgecolor=_DARK, label="Measured")
    axes.plot(bounds, places, "|", color=_DARK, markersize=13, markeredgewidth=3, label="Certified")
    for place in places[1:]:
        if answers[place].subset != answers[place - 1].subset:
            axes.axhline(place - 0.5, color="#d5dce4", linewidth=1)
    labels = (line.metric + ("" if line.data == "all" else f", {line.data}") for line in lines)
    axes.set_yticks(places, list(map(_shortened, labels)), parse_math=False, fontsize=9)
    axes.set(ylim=(len(answers) - 0.4, -0.6), xlim=(min(0, *bounds) - 0.02, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="#edf0f4")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _shortened(label: str) -> str:
    """In the middle, since the end tells slices apart."""
    label, half = printable(label), _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}...{label[3 - half :]}"
