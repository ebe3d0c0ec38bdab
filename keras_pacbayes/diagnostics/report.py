"""`write_report`."""

import base64
import io
from collections.abc import Mapping
from importlib import resources

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.certification.verifying import verify
from keras_pacbayes.errors import CertificationError


def write_report(
    certificate: Certificate,
    path: storage.FilePath,
    *,
    title: str = "Risk certificate",
    notes: str = "",
    figures: Mapping[str, Figure] | None = None,
    verification: Verification | None = None,
) -> None:
    """Writes one self-contained HTML page for a reviewer, atomically.

    Args:
        certificate: it must be consistent.
        path: the file to write.
        title: the page's heading, as plain text.
        notes: the author's remarks, as plain text.
        figures: matplotlib figures by their captions, such as those of `kpb.diagnostics`.
        verification: the result of `verify` for this certificate. The default checks its
            arithmetic alone.
    """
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
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
    )
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        title=title,
        notes=str(notes).splitlines(),
        certificate=certificate,
        headline=statement.headline(certificate),
        warnings=statement.warnings(certificate),
        sections=statement.sections(certificate),
        verification=verification.sections(),
        steps=_embedded(_steps_plot(certificate)),
        figures=[(caption, _embedded(figure)) for caption, figure in figures.items()],
    )
    storage.write_atomically(path, page)


def _steps_plot(certificate: Certificate) -> Figure:
    steps = statement.steps(certificate)
    figure = Figure(figsize=(7.5, 0.7 + 0.45 * len(steps)), layout="constrained")
    axes = figure.subplots()
    colours = ["#9db4cc"] * (len(steps) - 1) + ["#1f4e79"]
    bars = axes.barh([step.label for step in steps], [step.value for step in steps], color=colours)
    axes.bar_label(bars, [step.text for step in steps], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    if statement.is_rate(certificate):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _embedded(figure: Figure) -> str:
    # A PNG cannot carry markup, as an SVG with a user's labels could.
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
