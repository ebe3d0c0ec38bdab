"""Every metric, the rates that it follows from, and the theorems that bound those."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from keras_pacbayes._files import Finite, Fraction, Probability
from keras_pacbayes.bounds import derived
from keras_pacbayes.bounds.held_out import BETS, CHERNOFF, CLOPPER_PEARSON
from keras_pacbayes.bounds.pac_bayes import DrawWithinSubset, GibbsWithinSubset
from keras_pacbayes.bounds.theorem import Measurement, Theorem
from keras_pacbayes.certificates.evidence import Evidence

Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

# The failures that metrics count.
ERROR, MISSED, FALSE_ALARM, OUTSIDE_TOP = "error", "missed", "false_alarm", "outside_top"
WRONG_CALL, WRONG_CLEAR, NO_OVERLAP = "wrong_call", "wrong_clear", "no_overlap"
ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG = "only_new_wrong", "not_only_old_wrong"
MISORDERED = "misordered"
"""One minus the AUC. It is a share of pairs of rows, and so has no `Event`."""

NEED_SCORES = {MISORDERED, OUTSIDE_TOP}
NEED_A_BASELINE = {ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG}
AMONG_PREDICTIONS = {WRONG_CALL, WRONG_CLEAR, NO_OVERLAP}
SAME_FOR_THE_OTHER_CLASS = {FALSE_ALARM: MISSED, WRONG_CLEAR: WRONG_CALL}
"""With two classes. One bound then serves both."""

# By the method that a result records.
RATE_THEOREMS: dict[str, Theorem] = {
    each.name: each
    for each in (CLOPPER_PEARSON, CHERNOFF, BETS, DrawWithinSubset(), GibbsWithinSubset())
}

# By method: the events that it has no bound for, and what a user can do about those.
NOT_COVERED: dict[str, tuple[set[str], str]] = {
    CLOPPER_PEARSON.name: (set(), ""),
    BETS.name: (
        {MISORDERED},
        "It has no bound for rows in groups. Leave it out, or keep one random row per group.",
    ),
    DrawWithinSubset.name: (
        {MISORDERED, *NEED_A_BASELINE},
        "It has no bound for a posterior that trained on the rows. Leave it out, or pass rows that "
        'are new to the model, with `predictor="mean"`.',
    ),
    GibbsWithinSubset.name: (
        {MISORDERED, *NEED_A_BASELINE, *AMONG_PREDICTIONS},
        "It has no bound for new draws from a posterior that trained on the rows. "
        '`predictor="draw"` covers all but the AUC and a baseline. `predictor="mean"` covers all, '
        "on rows that are new to the model.",
    ),
}


class Rate(NamedTuple):
    """How often one of `EVENTS` happens. `number` is its class, or the k of top-k.

    It is among the rows in which `column` has `value`, or with no column, among all.
    """

    event: str
    number: int
    column: str = ""
    value: str = ""


@dataclass(frozen=True, kw_only=True)
class RateTally:
    """A rate as it was measured on `n` independent units, and its upper bound."""

    event: str
    number: Natural
    column: str
    value: str
    n: Natural
    measured: Probability
    delta: Fraction
    bound: Probability

    @property
    def rate(self) -> Rate:
        return Rate(self.event, self.number, self.column, self.value)


@dataclass(frozen=True, kw_only=True)
class Question:
    """One metric, as a mean over `classes` where it has any, within one subset."""

    metric: str
    classes: list[Natural]
    column: str = ""
    value: str = ""

    @property
    def subset(self) -> tuple[str, str]:
        return self.column, self.value


@dataclass(frozen=True, kw_only=True)
class Answer(Question):
    """`MetricBound` documents these."""

    measured: Finite | None
    bound: Finite
    n: Natural


class Metric(NamedTuple):
    """One line of `METRICS`.

    Attributes:
        noun: completes "the model's ...".
        meaning: what it counts, for a reader who does not know the word.
        events: the failures that it counts.
        of_rates: its value. It gets worse with each rate, so their upper bounds bound it.
        is_upper: whether its safe side is above.
        per_class: whether it has a form for each class.
        k: that of top-k.
    """

    noun: str
    meaning: str
    events: tuple[str, ...]
    of_rates: Callable[[Sequence[float]], float] = derived.mean_success
    is_upper: bool = False
    per_class: bool = False
    k: int = 0

    def is_within_classes(self, class_count: int) -> bool:
        """Whether it stays the same when a class becomes rarer."""
        with_two = {FALSE_ALARM, MISORDERED} if class_count == 2 else set()
        return {*self.events} <= {MISSED, *with_two}


BALANCED_ACCURACY, ERROR_INCREASE = "balanced_accuracy", "error_increase"
METRICS = {
    "error": Metric(
        "error rate",
        "The share of examples that get a wrong class.",
        (ERROR,),
        fmean,
        is_upper=True,
    ),
    "accuracy": Metric("accuracy", "The share of examples that get their class.", (ERROR,)),
    "sensitivity": Metric(
        "sensitivity",
        "Of the examples of the class, the share predicted to be of it. Also called recall.",
        (MISSED,),
        per_class=True,
    ),
    "specificity": Metric(
        "specificity",
        "Of the examples outside the class, the share predicted to be outside it.",
        (FALSE_ALARM,),
        per_class=True,
    ),
    "precision": Metric(
        "precision",
        "Of the examples predicted to be of the class, the share that are.",
        (WRONG_CALL,),
        per_class=True,
    ),
    "npv": Metric(
        "negative predictive value",
        "Of the examples predicted to be outside the class, the share that are.",
        (WRONG_CLEAR,),
        per_class=True,
    ),
    "f1": Metric(
        "F1 score",
        "The harmonic mean of sensitivity and precision.",
        (NO_OVERLAP,),
        derived.mean_f1,
        per_class=True,
    ),
    "auc": Metric(
        "AUC",
        "The chance that an example of the class gets a higher probability of it than another "
        "example does. A tie counts a half.",
        (MISORDERED,),
        per_class=True,
    ),
    BALANCED_ACCURACY: Metric(
        "balanced accuracy", "The mean of all classes' sensitivities.", (MISSED,)
    ),
    ERROR_INCREASE: Metric(
        "error rate minus the baseline's",
        "At or below 0, the model is no worse than the baseline.",
        (ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG),
        derived.error_increase,
        is_upper=True,
    ),
}
_OTHER_NAMES = {"recall": "sensitivity", "ppv": "precision", "negative_predictive_value": "npv"}


def canonical_name(name: Any) -> str:
    """A user's name for a metric, as results have it."""
    text = name.lower() if isinstance(name, str) else ""
    if top := re.fullmatch(r"top_?([1-9][0-9]{0,8})(_accuracy)?", text):
        return f"top_{top[1]}"
    if (text := _OTHER_NAMES.get(text, text)) not in METRICS:
        raise ValueError(
            f"There is no metric {name!r}. The metrics are {', '.join(METRICS)}, and top-k "
            "accuracy with its k, such as top_5."
        )
    return text


def metric_named(name: str) -> Metric:
    if (name := canonical_name(name)) in METRICS:
        return METRICS[name]
    k = int(name.removeprefix("top_"))
    meaning = f"The share of examples whose class is among the {k} that score highest, ties aside."
    return Metric(f"top-{k} accuracy", meaning, (OUTSIDE_TOP,), k=k)


def rates_for(question: Question, class_count: int) -> list[Rate]:
    metric = metric_named(question.metric)

    def rate(event: str, number: int) -> Rate:
        if class_count == 2 and event in SAME_FOR_THE_OTHER_CLASS:
            event, number = SAME_FOR_THE_OTHER_CLASS[event], 1 - number
        return Rate(event, number, *question.subset)

    return [rate(event, n) for n in question.classes or [metric.k] for event in metric.events]


def answer(question: Question, tallies: Sequence[RateTally]) -> Answer:
    """`tallies` are those of `rates_for` it."""
    of_rates, n = metric_named(question.metric).of_rates, min(tally.n for tally in tallies)
    asked = {field.name: getattr(question, field.name) for field in fields(Question)}
    measured = of_rates([tally.measured for tally in tallies]) if n else None
    return Answer(**asked, measured=measured, bound=of_rates([t.bound for t in tallies]), n=n)


class RateBound(NamedTuple):
    """What all rates of one result are bounded by."""

    method: str
    terms: Mapping[str, float]
    kl: float | None
    rows: int

    @classmethod
    def of(cls, result: Evidence) -> "RateBound":
        return cls(result.method, result.terms, result.kl, result.rows)

    def __call__(
        self,
        event: str,
        measured: float,
        n: int,
        delta: float,
        units: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> float:
        """Given which rows are in a subset, they are independent draws from it."""
        theorem = CHERNOFF if event == MISORDERED else RATE_THEOREMS[self.method]
        terms, shares = {**self.terms, "rows": self.rows}, theorem.shares(delta)
        found = Measurement(measured, self.kl, n, terms, shares, units=units)
        return theorem.bound(found).value if n else 1.0
