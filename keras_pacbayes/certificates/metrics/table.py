"""Every metric, the rates that it follows from, and the theorems that bound those."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from keras_pacbayes._files import Finite, Fraction, Probability
from keras_pacbayes.bounds import derived
from keras_pacbayes.bounds.classical import TOLERANCE
from keras_pacbayes.bounds.held_out import BETS, CHERNOFF, CLOPPER_PEARSON, GAFFKE, IN_ROUNDS
from keras_pacbayes.bounds.pac_bayes import DrawWithinSubset, GibbsWithinSubset
from keras_pacbayes.bounds.theorem import Measurement, Theorem
from keras_pacbayes.certificates.evidence import Evidence

Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

# The failures that metrics count.
ERROR, MISSED, FALSE_ALARM, OUTSIDE_TOP = "error", "missed", "false_alarm", "outside_top"
WRONG_CALL, WRONG_CLEAR, NO_OVERLAP = "wrong_call", "wrong_clear", "no_overlap"
MISORDERED = "misordered"
"""One minus the AUC. It is a share of pairs of rows, and so has no `Event`."""

# A paired event is 1 where only the model fails, 0 where only its baseline does, and else a half.
MORE_WRONG, MORE_MISSED, MORE_FALSE_ALARMS = "more_wrong", "more_missed", "more_false_alarms"
LOST_CALLS, ADDED_WRONG_CALLS = "lost_calls", "added_wrong_calls"
OLD_CALL_WRONG, OLD_CALL_RIGHT = "old_call_wrong", "old_call_right"
CALLED, UNCALLED = "called", "uncalled"
DIFFERENT, ALIKE, MORE_WRONG_IF_DIFFERENT = "different", "alike", "more_wrong_if_different"
ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG = "only_new_wrong", "not_only_old_wrong"

_OF_PRECISIONS = (LOST_CALLS, ADDED_WRONG_CALLS, OLD_CALL_WRONG, OLD_CALL_RIGHT, CALLED, UNCALLED)
# A plan of labels reaches the increase in error by other events, and so did format 1.
_OTHER_INCREASES: dict[tuple[str, ...], Callable[[Sequence[float]], float]] = {
    (DIFFERENT, ALIKE, MORE_WRONG_IF_DIFFERENT): derived.rise_where_different,
    (ONLY_NEW_WRONG, NOT_ONLY_OLD_WRONG): derived.rise_from_both_sides,
}

PAIRED = {
    MORE_WRONG,
    MORE_MISSED,
    MORE_FALSE_ALARMS,
    LOST_CALLS,
    ADDED_WRONG_CALLS,
    MORE_WRONG_IF_DIFFERENT,
}
NEED_SCORES = {MISORDERED, OUTSIDE_TOP}
NEED_A_BASELINE = PAIRED.union(_OF_PRECISIONS, *_OTHER_INCREASES)
AMONG_PREDICTIONS = {WRONG_CALL, WRONG_CLEAR, NO_OVERLAP}
SAME_FOR_THE_OTHER_CLASS = {
    FALSE_ALARM: MISSED,
    WRONG_CLEAR: WRONG_CALL,
    MORE_FALSE_ALARMS: MORE_MISSED,
}
"""With two classes. One bound then serves both."""

# By the method that a result records.
RATE_THEOREMS: dict[str, Theorem] = {
    each.name: each
    for each in (CLOPPER_PEARSON, CHERNOFF, GAFFKE, BETS, DrawWithinSubset(), GibbsWithinSubset())
}

# By method: the events that it has no bound for, and what a user can do about those.
NOT_COVERED: dict[str, tuple[set[str], str]] = {
    CLOPPER_PEARSON.name: (set(), ""),
    BETS.name: ({MISORDERED, *PAIRED}, ""),
    GAFFKE.name: (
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
    """A rate as it was measured on `n` independent units, and its upper bound.

    For a paired event, `changed` is the share of them on which only one of the models failed.
    """

    event: str
    number: Natural
    column: str
    value: str
    n: Natural
    measured: Probability
    delta: Fraction
    bound: Probability
    changed: Probability = 0.0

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

    @property
    def is_change(self) -> bool:
        """Whether it is the model's value minus the baseline's."""
        return self.events[0] in NEED_A_BASELINE

    def in_words(self, classes: str = "") -> str:
        return self.noun + classes + " minus the baseline's" * self.is_change

    def is_within_classes(self, class_count: int) -> bool:
        """Whether it stays the same when a class becomes rarer."""
        with_two = {FALSE_ALARM, MISORDERED} if class_count == 2 else set()
        return {*self.events} <= {MISSED, *with_two}


BALANCED_ACCURACY, ERROR_INCREASE = "balanced_accuracy", "error_increase"
_NO_WORSE = "At or above 0, the model is no worse than the baseline."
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
        "error rate",
        "At or below 0, the model is no worse than the baseline.",
        (MORE_WRONG,),
        derived.mean_rise,
        is_upper=True,
    ),
    "sensitivity_change": Metric(
        "sensitivity", _NO_WORSE, (MORE_MISSED,), derived.mean_gain, per_class=True
    ),
    "specificity_change": Metric(
        "specificity", _NO_WORSE, (MORE_FALSE_ALARMS,), derived.mean_gain, per_class=True
    ),
    "precision_change": Metric(
        "precision", _NO_WORSE, _OF_PRECISIONS, derived.mean_precision_gain, per_class=True
    ),
}
_OTHER_NAMES = {
    "recall": "sensitivity",
    "recall_change": "sensitivity_change",
    "ppv": "precision",
    "negative_predictive_value": "npv",
}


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


def rates_for(question: Question, class_count: int, stored: Container[Rate] = ()) -> list[Rate]:
    """`stored` are those of a result that has been issued."""
    metric = metric_named(question.metric)
    for events in _OTHER_INCREASES if question.metric == ERROR_INCREASE else ():
        if Rate(events[0], 0, *question.subset) in stored:
            metric = metric._replace(events=events)

    def rate(event: str, number: int) -> Rate:
        if class_count == 2 and event in SAME_FOR_THE_OTHER_CLASS:
            event, number = SAME_FOR_THE_OTHER_CLASS[event], 1 - number
        return Rate(event, number, *question.subset)

    return [rate(event, n) for n in question.classes or [metric.k] for event in metric.events]


def answer(question: Question, tallies: Sequence[RateTally]) -> Answer:
    """`tallies` are those of `rates_for` it."""
    events = tuple(tally.event for tally in tallies)
    of_rates = _OTHER_INCREASES.get(events, metric_named(question.metric).of_rates)
    # Two models that never differ need no labels.
    n = min(tally.n for tally in tallies if tally.n or tally.event != MORE_WRONG_IF_DIFFERENT)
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
        changed: float = 0.0,
        units: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> float:
        """Given which rows are in a subset, they are independent draws from it."""
        if not n:
            return 1.0
        theorem = CHERNOFF if event == MISORDERED else RATE_THEOREMS[self.method]
        histogram = {}
        if event in PAIRED and theorem is CLOPPER_PEARSON:
            theorem = IN_ROUNDS if "in_rounds" in self.terms else GAFFKE
            histogram = _paired_histogram(measured, changed, n)
        terms, shares = {**self.terms, "rows": self.rows}, theorem.shares(delta)
        found = Measurement(measured, self.kl, n, terms, shares, units=units, histogram=histogram)
        return theorem.bound(found).value


def _paired_histogram(measured: float, changed: float, n: int) -> dict[str, float]:
    worse = measured - (1 - changed) / 2
    shares = {"0.0": changed - worse, "0.5": 1 - changed, "1.0": worse}
    if min(shares.values()) < -TOLERANCE:
        raise ValueError("changed")
    return {value: n * max(share, 0.0) for value, share in shares.items()}
