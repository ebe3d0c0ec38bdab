"""The chart at the top of a report."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics import wording
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics

MOST_METRICS = 80

_LIGHT, _DARK = "#9db4cc", "#1f4e79"
_LONGEST_LABEL = 64


def steps_chart(certificate: Certificate) -> Figure:
    steps = statement.steps(certificate)
    figure = Figure(figsize=(7.5, 0.7 + 0.45 * len(steps)), layout="constrained")
    axes = figure.subplots()
    colours = [_LIGHT] * (len(steps) - 1) + [_DARK]
    bars = axes.barh([step.label for step in steps], [step.value for step in steps], color=colours)
    axes.bar_label(bars, [step.text for step in steps], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    if statement.is_rate(certificate):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def metrics_chart(claim: CertifiedMetrics) -> Figure:
    answers, lines = claim.answers[:MOST_METRICS], wording.lines(claim)[:MOST_METRICS]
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
