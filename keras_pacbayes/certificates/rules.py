"""`CertifiedRule`: thresholds, sets or intervals that were chosen to meet a target."""

from dataclasses import dataclass, field
from decimal import Decimal

from keras_pacbayes import _files as files
from keras_pacbayes._files import Finite, Fraction, Probability
from keras_pacbayes._text import printable, wrapped
from keras_pacbayes.bounds.held_out import GAFFKE, GAFFKE_CITED
from keras_pacbayes.certificates import evidence
from keras_pacbayes.certificates.metrics.table import Natural

KIND, FORMAT_VERSION = "rule", 1

PRECISION, SENSITIVITY, SPECIFICITY = THRESHOLDS = ("precision", "sensitivity", "specificity")
SETS, INTERVALS = "sets", "intervals"
METRICS = (*THRESHOLDS, SETS, INTERVALS)

FORECAST_DRAWS = 16
"""The number of fixed draws behind a Bayesian model's intervals. Stored rules rely on it."""

_MOST_IN_A_SENTENCE = 6


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The rule within one value of the slice and, for sets by class, for one class.

    Attributes:
        threshold: on the score, or an interval's half width. None if nothing can be left out.
        measured: the share that failed, of the `n` units that it was tested on.
        delta: the level of that test.
        seen: other figures on the rows, by their titles. They are not certified.
        curve: for several thresholds their recall and precision, and 1 if they are certified.
    """

    value: str = ""
    label: Natural | None = None
    threshold: Finite | None
    n: Natural
    measured: Probability
    delta: Fraction
    seen: dict[str, Finite] = field(default_factory=dict)
    curve: list[list[Finite]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, repr=False)
class CertifiedRule(evidence.Evidence):
    """With probability 1 - `delta`, the rule reaches `target` on new data, in each of its parts.

    Printing it gives that statement. Its other attributes are those of `Certificate` that describe
    the model and the rows.

    Attributes:
        metric: "precision", "sensitivity" or "specificity", or the coverage of "sets" or
            "intervals".
        target: the value that it reaches.
        label: the class that a threshold flags.
        column: the name of the slice, or "".
        cuts: the threshold of each part, with its counts.
        input_columns: those of the table that it was made on.
        output_columns: the names of the model's scores, in the order of the classes.
        input_shape: that of a row, for a function that takes numbers.
        input_range: their rounded quartiles, between which the rows of `signature` are made up.
    """

    metric: str
    target: Fraction
    label: Natural | None
    column: str
    cuts: list[Cut]
    input_columns: list[str]
    output_columns: list[str]
    input_shape: list[Natural]
    input_range: list[list[Finite]]

    def __str__(self) -> str:
        return evidence.with_details(self, summary(self), sections(self))

    def __repr__(self) -> str:
        return f"CertifiedRule({self.metric!r}, target={self.target}, delta={self.delta})"

    def save(self, path: files.FilePath) -> None:
        files.write_json(path, KIND, FORMAT_VERSION, evidence.content_of(self, "cuts"))

    @classmethod
    def load(cls, path: files.FilePath) -> "CertifiedRule":
        return evidence.loaded(cls, files.read_json(path, KIND, FORMAT_VERSION)[0], path)

    @property
    def class_count(self) -> int:
        return int(self.terms["classes"])

    @property
    def from_logits(self) -> bool:
        return any(part.get("from_logits") for part in self.loss_config)

    @property
    def is_by_class(self) -> bool:
        return any(cut.label is not None for cut in self.cuts)


def headline(c: CertifiedRule) -> str:
    target = f"{(Decimal(repr(c.target)) * 100).normalize():f}%"
    is_within = c.metric in THRESHOLDS or c.is_by_class
    data = evidence.data_in_words(c.population, evidence.sample_of(c), c.unit, is_within)
    score = _score(c)
    if c.metric in THRESHOLDS:
        claim = (
            f"flagging each input whose score for class {_class(c, c.label)}{score} exceeds "
            f"{_thresholds(c)} gives a {c.metric} of at least {target} on {data}"
        )
    elif c.metric == SETS:
        claim = (
            f"the set of classes whose score{score} exceeds {_thresholds(c)} holds the "
            f"true class for at least {target} of {data}"
        )
    else:
        centre = "of the model's prediction"
        if "draws" in c.terms:
            centre = f"standard deviations of the mean (both as {FORECAST_DRAWS} fixed draws of "
            centre += "the model predict them)"
        claim = f"the target lies within {_thresholds(c)} {centre} for at least {target} of {data}"
    parts = ["true class"] * c.is_by_class + [f"{c.column} that they have"] * bool(c.column)
    if parts:
        claim = f"{claim.rstrip(',')}, within each {' and each '.join(parts)}"
    return evidence.whole_sentence(c, claim)


def warnings(c: CertifiedRule) -> list[str]:
    return c.cautions


def summary(c: CertifiedRule) -> str:
    return "\n".join([printable(headline(c)), *(wrapped(text, "") for text in c.cautions)])


def sections(c: CertifiedRule) -> dict[str, evidence.Table]:
    bound = GAFFKE_CITED if c.method == GAFFKE.name else "Clopper-Pearson"
    choice = "Learn then Test" if c.metric == PRECISION else "An order statistic"
    described = "" if "draws" in c.terms else evidence.kind_named(c.predictor).description
    return {
        "The rule, and what it does on these rows": [
            (part_of(c, cut), _line(c, cut)) for cut in c.cuts
        ],
        "What is covered": [
            ("Predictor", described),
            ("Method", f"{choice} ({bound})"),
            ("Rows", evidence.n_in_words(c)),
        ],
        **evidence.spending(c, {**evidence.SHARE_LABELS, "rule": "This rule"}),
    }


def part_of(c: CertifiedRule, cut: Cut) -> str:
    names = [] if cut.label is None else [f"class {_class(c, cut.label)}"]
    return ", ".join(names + [f"{c.column} {cut.value!r}"] * bool(c.column)) or "All data"


def _line(c: CertifiedRule, cut: Cut) -> str:
    if cut.threshold is None:
        return f"Nothing is left out, since {cut.n:,} {c.unit}s are too few."
    name = "Half width" if c.metric == INTERVALS else "Threshold"
    figures = (
        f"{title} {value:.4g}" if title.startswith("mean") else f"{title} {value:.1%}"
        for title, value in cut.seen.items()
    )
    unit = " standard deviations" if "draws" in c.terms else ""
    return f"{name} {cut.threshold!r}{unit}: {', '.join(figures)}."


def _score(c: CertifiedRule) -> str:
    """Enough to apply the threshold by hand."""
    if "one_score" not in c.terms:
        return f" (the {'softmax of the ' * c.from_logits}model's output{'s' * c.from_logits})"
    own = f"the {'sigmoid of the ' * c.from_logits}model's output"
    if c.metric == SETS:
        return f" ({own} for class {_class(c, 1)}, and one minus that for the other)"
    return f" ({'one minus ' * (c.label == 0)}{own})"


def _thresholds(c: CertifiedRule) -> str:
    """With every digit, since the statement is of these very numbers."""
    endless = "infinity" if c.metric == INTERVALS else "minus infinity"
    values = [endless if cut.threshold is None else repr(cut.threshold) for cut in c.cuts]
    if not (c.column or c.is_by_class):
        return values[0]
    if len(values) > _MOST_IN_A_SENTENCE:
        return "the number that is listed for it below"
    listed = (f"{value} for {part_of(c, cut)}" for value, cut in zip(values, c.cuts, strict=True))
    return f"its limit ({'; '.join(listed)})"


def _class(c: CertifiedRule, label: int | None) -> str:
    has_name = label is not None and label < len(c.class_names)
    return repr(c.class_names[label or 0]) if has_name else str(label)
