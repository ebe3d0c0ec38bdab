"""`write_report`."""

import base64
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from keras_pacbayes import _files as files
from keras_pacbayes._text import printable
from keras_pacbayes.certificates.charts import charts_of
from keras_pacbayes.certificates.metrics import result as metrics
from keras_pacbayes.certificates.metrics.requirements import judge
from keras_pacbayes.certificates.results import Result, words_for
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
    "plan": "Digest of the plan of labels",
    "draw_seed": "Seed of the draw",
}


def write_report(
    certificate: Result,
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
        certificate: any result that `verify` takes. It must be consistent.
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
        words=words_for(certificate),
        lines=metrics.lines(certificate)
        if isinstance(certificate, metrics.CertifiedMetrics)
        else [],
        charts=[(caption, _embedded(figure)) for caption, figure in charts_of(certificate).items()],
    )
    files.write_atomically(path, page)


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
