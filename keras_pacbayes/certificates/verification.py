"""What `verify` returns."""

from dataclasses import dataclass, field

from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates.metrics.result import Result

OTHER_KIND = (
    "The model is not the one that was certified: a Keras model, a .tflite file, a function and "
    "stored predictions cannot stand in for each other."
)


@dataclass
class Verification:
    """What `verify` found. It is true if nothing contradicts the certificate.

    Attributes:
        certificate: the one that was looked at.
        checked: what was confirmed.
        not_checked: what was not looked at.
        problems: what contradicts the certificate.
        cautions: what does not, but should be known before relying on it.
    """

    certificate: Result
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        return "\n".join(
            line
            for title, items in self.sections().items()
            for line in (title, *(f"  - {printable(item)}" for item in items))
        )

    def sections(self) -> dict[str, list[str]]:
        """The lists by their headings, without empty ones."""
        titled = {
            "Failed": self.problems,
            "Caution": self.cautions,
            "Checked": self.checked,
            "Not checked": self.not_checked,
        }
        return {title: items for title, items in titled.items() if items}

    def note(self, holds: bool, confirmed: str, problem: str) -> bool:
        (self.checked if holds else self.problems).append(confirmed if holds else problem)
        return holds
