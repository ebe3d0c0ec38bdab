"""`write_report`, with its chart."""

import base64
import io
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_pacbayes import _files as files
from keras_pacbayes._text import printable
from keras_pacbayes.certificates import certificate as single
from keras_pacbayes.certificates.metrics import result as metrics
from keras_pacbayes.certificates.metrics.requirements import judge
from keras_pacbayes.certificates.metrics.table import Answer
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.verifying import verify

# Most are of contents, however those are stored, and so no file has them as its SHA-256.
_DIGESTS = {
    "model": "Digest of the stochastic model",
    "network": "Digest of the network's weights",
    "saved_network": "The same after saving",
    "preprocessor": "Digest of the preprocessor",
    "file": "SHA-256 of the .tflite file",
    "predictions": "Digest of the predictions",
    "baseline": "Digest of the baseline",
    "data": "Digest of the rows' fingerprints",
    "unlabelled": "Digest of the unlabelled rows' fingerprints",
    "previous": "Digest of the earlier certificate",
    "draw_seed": "Seed of the draw",
}

_MOST_METRICS = 80

_LIGHT, _DARK = "#9db4cc", "#1f4e79"
_LONGEST_LABEL = 64


def write_report(
    certificate: metrics.Result,
    path: files.FilePath,
    *,
    title: str = "Risk certificate",
    notes: str = "",
    figures: Mapping[str, Figure] | None = None,
    verification: Verification | None = None,
    require: str | Sequence[str] = (),
) -> None:
    """Writes one self-contained HTML page for a reviewer, atomically.

    Args:
        certificate: a `Certificate` or `CertifiedMetrics`. It must be consistent.
        path: the file to write.
        title: the page's heading, as plain text.
        notes: the author's remarks, as plain text.
        figures: matplotlib figures by their captions, such as those of `kpb.diagnostics`.
        verification: the result of `verify` for this certificate. The default checks its
            arithmetic alone.
        require: requirements beside the stored ones, such as "sensitivity>=0.9", or "risk<=0.05"
            for a single certificate. They are marked as added afterwards.
    """
    files.check_writable(path, "path", files.REPORT)
    arithmetic = verify(certificate)
    verification = arithmetic if verification is None else verification
    if problems := arithmetic.problems or verification.problems:
        raise CertificationError(problems)
    if verification.certificate != certificate:
        raise ValueError("`verification` is of another certificate. Call `verify` on this one.")
    figures = {} if figures is None else figures
    if not isinstance(figures, Mapping) or not all(isinstance(f, Figure) for f in figures.values()):
        raise ValueError("`figures` must be a dict from captions to matplotlib figures.")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
    )
    environment.filters["prose"] = _prose
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        title=str(title),
        notes=str(notes).splitlines(),
        certificate=certificate,
        judgements=judge(certificate, require),
        digests=[(_DIGESTS.get(name, name), value) for name, value in certificate.digests.items()],
        verification=verification.sections(),
        figures=[(str(caption), _embedded(figure)) for caption, figure in figures.items()],
        **_content(certificate),
    )
    files.write_atomically(path, page)


def _content(result: metrics.Result) -> dict[str, Any]:
    """`words` is the module that words that kind of result."""
    if isinstance(result, single.Certificate):
        caption = "From the measured loss to the certified bound."
        return {"words": single, "chart": _embedded(_steps_chart(result)), "chart_caption": caption}
    lines, caption = metrics.lines(result), "Each measured value, and its certified bound."
    if len(lines) > _MOST_METRICS:
        caption += f" Only the first {_MOST_METRICS} are shown."
    chart = _metrics_chart(result.answers[:_MOST_METRICS], lines[:_MOST_METRICS])
    return {"words": metrics, "chart": _embedded(chart), "chart_caption": caption, "lines": lines}


def _prose(text: str) -> Markup:
    """Our messages put names from the API in backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _embedded(figure: Figure) -> str:
    # A PNG cannot carry markup, as an SVG with a user's labels could.
    image = io.BytesIO()
    with warnings.catch_warnings():  # The page's own text has the names in full.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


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
