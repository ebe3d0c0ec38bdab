"""What `verify` returns, and whether a result's descriptions agree with each other."""

import math
import re
from dataclasses import dataclass, field

from keras_pacbayes._text import printable, some
from keras_pacbayes.bounds.held_out import TRANSFERS
from keras_pacbayes.bounds.theorem import InconsistentError
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import COPIES, DECLARED_TAILS, Evidence, Scope, loss_scale
from keras_pacbayes.certificates.metrics.result import Result
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.resolving import recorded_loss

OTHER_KIND = "The model is not the one that was certified: no other kind can stand in for it."

_NUMBER = r"(\d[\d.]*(?:e-?\d+)?)(?<!\.)"
_SETTING = (
    r", (at a threshold of [^,]+|not counting [^,]+|averaged within each example"
    r"|over at most its first [\d,]+ tokens)"
)
_MOST_NAMES = 100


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


def check_descriptions(c: Evidence) -> None:
    """Raises `InconsistentError` if one field contradicts another."""
    _check_counts(c)
    _check_population(c)
    _check_assumptions(c)
    try:
        losses = recorded_loss(c.loss_config)[0]
    except ValueError:
        raise InconsistentError("`loss_config` is not that of a loss") from None
    _check_definition(c)
    if isinstance(c, Certificate):
        _check_loss(c, losses)
    else:
        _agree([type(each) for each in losses.values()] == [ZeroOne], "loss_config", "answers")


def _agree(holds: object, first: str, second: str) -> None:
    if not holds:
        raise InconsistentError(f"`{first}` contradicts `{second}`")


def _check_counts(c: Evidence) -> None:
    _agree(c.duplicates in ("unknown", "copies", "natural"), "duplicates", "n")
    _agree(c.unit in ("example", "distinct input", "group"), "unit", "n")
    # A transfer has the smaller n of two models' readings of its rows.
    counts_every_row = c.unit == "example" and c.method not in TRANSFERS
    _agree(c.n == c.rows if counts_every_row else c.n <= c.rows, "rows", "n")
    if c.unit == "distinct input":
        _agree(c.duplicates != "natural" and c.n < c.rows, "unit", "n")
    if c.method in ("clopper-pearson", "bets"):
        _agree((c.unit == "group") == (c.method == "bets"), "unit", "method")


def _check_population(c: Evidence) -> None:
    try:
        scope = Scope(c.leaves_out)
        expected = [scope.population()]
        if "class" in c.terms:
            label = int(c.terms["class"])
            name = c.class_names[label] if c.class_names else label
            # Format 1 named the class last.
            expected = [scope.population(name), f"{expected[0]} whose true class is {label}"]
    except LookupError:
        expected = []
    unquoted = [text.replace("'", "") for text in expected]
    _agree(c.population.replace("'", "") in unquoted, "population", "leaves_out` or `terms")
    _agree(not c.leaves_out or COPIES in c.provisos, "provisos", "leaves_out")
    is_declared = any(text.startswith(DECLARED_TAILS) for text in c.provisos)
    _agree(is_declared or "chernoff_events" not in c.terms, "provisos", "terms")


def _check_assumptions(c: Evidence) -> None:
    _agree(any("independent" in text for text in c.assumptions), "assumptions", "method")
    _agree(len({*c.class_names}) == len(c.class_names), "class_names", "class_names")
    for text in c.assumptions:
        if re.match(r"The \w+'s classes, numbered from 0", text):
            listed = some(c.class_names, _MOST_NAMES)
            _agree(c.class_names and f" {listed}," in text, "class_names", "assumptions")
        if drawn := re.match(r"The (\w+) were drawn independently", text):
            _agree((drawn[1] == "groups") == (c.unit == "group"), "unit", "assumptions")


def _check_definition(c: Evidence) -> None:
    if not c.loss_config:
        return
    settings = {f"{part['threshold']:g}" for part in c.loss_config if "threshold" in part}
    worded = {*re.findall(f"exceeds {_NUMBER}", c.loss_definition)}
    _agree(settings - {"0.5"} <= worded <= settings, "loss_config", "loss_definition")
    readings = {"logits" if part["from_logits"] else "probabilities" for part in c.loss_config}
    worded = {*re.findall(r"Outputs are (logits|probabilities)\.", c.loss_definition)}
    _agree(worded <= readings, "loss_config", "loss_definition")


def _check_loss(c: Certificate, losses: dict[str, BoundedLoss]) -> None:
    rest = c.quantity.removeprefix("next-token ")
    if c.attack:
        # Format 1 did not say which attack.
        rest, count = re.subn(rf" under attack( \({re.escape(c.attack)}\))?(?=,|$)", "", rest)
        _agree(count, "attack", "quantity")
    _agree(" under attack" not in rest, "attack", "quantity")
    if not losses:  # A user's own loss has no settings to compare with.
        return
    name = "+".join(dict.fromkeys(loss.name for loss in losses.values()))
    _agree(c.loss == name and "unbounded" not in c.terms, "loss", "loss_config")
    if all("high" in part for part in c.loss_config):  # Other scales depend on the outputs.
        scale = max(loss.scale(1) for loss in losses.values())
        _agree(math.isclose(scale, loss_scale(c)), "loss_config", "terms")
    noun = " and ".join(dict.fromkeys(loss.noun for loss in losses.values())).rstrip(",")
    form = rf"{re.escape(noun)},?( \((output|averaged over outputs) .+\))?({_SETTING})*,?"
    _agree(re.fullmatch(form, rest), "quantity", "loss_config")
    settings = {f"{part['threshold']:g}" for part in c.loss_config if "threshold" in part}
    _agree({*re.findall(f"threshold of {_NUMBER}", rest)} <= settings, "quantity", "loss_config")
    ignores = any(loss.ignore_label is not None for loss in losses.values())
    _agree(ignores or "not counting" not in rest, "quantity", "loss_config")
