"""`SealedVerdict`, which says pass or fail, and nothing that was measured."""

import dataclasses
import math
import re
from typing import NamedTuple

from keras_pacbayes import _files as files
from keras_pacbayes._text import printable
from keras_pacbayes.certificates import evidence
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics.requirements import as_required
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics

KIND, FORMAT_VERSION = "verdict", 1

_FAILED = "The model did not pass, so nothing is certified. The figures are sealed."
_OF_ONE_TRY = re.compile("These rows had no part in training|This result was .*picked")
_ANY_HISTORY = (
    "The model may depend on earlier verdicts, since the bound allows for every sequence of them. "
    "These rows had no other part in making it."
)
_LABELS = {"try": "This try", "tries": "Tries, at most", "passes": "Passes, at most"}


class Seal(NamedTuple):
    """The most tries that some rows will meet, and the most of those that may pass."""

    tries: int
    passes: int

    @property
    def attempts(self) -> int:
        """A model may depend on all earlier verdicts. This counts the ways to reach any try."""
        return sum(math.comb(self.tries, count) for count in range(1, self.passes + 1))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SealedVerdict(evidence.Evidence):
    """`claims` state the requirements, if all were met. They hold together."""

    claims: list[str]

    def __str__(self) -> str:
        return evidence.with_details(self, summary(self), sections(self))

    def save(self, path: files.FilePath) -> None:
        files.write_json(path, KIND, FORMAT_VERSION, evidence.content_of(self, "claims"))

    @classmethod
    def load(cls, path: files.FilePath) -> "SealedVerdict":
        return evidence.loaded(cls, files.read_json(path, KIND, FORMAT_VERSION)[0], path)


def sealed(result: Certificate | CertifiedMetrics, seal: Seal, number: int) -> SealedVerdict:
    """Of a result that paid for `seal.attempts`. Even which requirement failed stays unsaid."""
    proviso = (
        f"nothing but pass or fail is learnt from these rows, in at most {seal.tries:,} tries with "
        f"{seal.passes:,} passes"
    )
    result = dataclasses.replace(result, provisos=[*result.provisos, proviso])
    has_passed = all(result.requirements.values())
    kept = {each.name: getattr(result, each.name) for each in dataclasses.fields(evidence.Evidence)}
    if result.unit != "group":  # Which reading of repeated inputs was the worse is a measurement.
        kept |= {"n": result.rows, "unit": "example"}
    kept |= {
        "terms": {"try": number, **seal._asdict()},
        "cautions": [],
        "assumptions": [
            *(text for text in result.assumptions if not _OF_ONE_TRY.search(text)),
            _ANY_HISTORY,
        ],
        "requirements": {" and ".join(result.requirements): has_passed},
    }
    return SealedVerdict(claims=as_required(result) if has_passed else [], **kept)


def headline(c: SealedVerdict) -> str:
    return " ".join(c.claims) or _FAILED


def warnings(c: SealedVerdict) -> list[str]:
    return c.cautions


def summary(c: SealedVerdict) -> str:
    return "\n".join(map(printable, c.claims)) or _FAILED


def sections(c: SealedVerdict) -> dict[str, evidence.Table]:
    return {
        "What is covered": [
            ("Predictor", evidence.kind_named(c.predictor).description),
            ("Decision", c.loss_definition),
        ],
        "The seal": [(label, f"{c.terms.get(name, 0):,.0f}") for name, label in _LABELS.items()],
    }
