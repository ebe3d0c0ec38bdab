"""Every metric, and the rates that it follows from."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_pacbayes.bounds import metrics
from keras_pacbayes.proofs.metrics import events
from keras_pacbayes.proofs.metrics.claim import Answer, Question, Rate, RateTally


class Metric(NamedTuple):
    """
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
    of_rates: Callable[[Sequence[float]], float] = metrics.mean_success
    is_upper: bool = False
    per_class: bool = False
    k: int = 0

    def is_within_classes(self, class_count: int) -> bool:
        """Whether it stays the same when a class becomes rarer."""
        with_two = {events.FALSE_ALARM, events.MISORDERED} if class_count == 2 else set()
        return {*self.events} <= {events.MISSED, *with_two}


BALANCED_ACCURACY, ERROR_INCREASE = "balanced_accuracy", "error_increase"

METRICS = {
    "error": Metric(
        "error rate",
        "The share of examples that get a wrong class.",
        (events.ERROR,),
        metrics.mean_rate,
        is_upper=True,
    ),
    "accuracy": Metric("accuracy", "The share of examples that get their class.", (events.ERROR,)),
    "sensitivity": Metric(
        "sensitivity",
        "Of the examples of the class, the share predicted to be of it. Also called recall.",
        (events.MISSED,),
        per_class=True,
    ),
    "specificity": Metric(
        "specificity",
        "Of the examples outside the class, the share predicted to be outside it.",
        (events.FALSE_ALARM,),
        per_class=True,
    ),
    "precision": Metric(
        "precision",
        "Of the examples predicted to be of the class, the share that are.",
        (events.WRONG_CALL,),
        per_class=True,
    ),
    "npv": Metric(
        "negative predictive value",
        "Of the examples predicted to be outside the class, the share that are.",
        (events.WRONG_CLEAR,),
        per_class=True,
    ),
    "f1": Metric(
        "F1 score",
        "The harmonic mean of sensitivity and precision.",
        (events.NO_OVERLAP,),
        metrics.mean_f1,
        per_class=True,
    ),
    "auc": Metric(
        "AUC",
        "The chance that an example of the class gets a higher probability of it than another "
        "example does. A tie counts a half.",
        (events.MISORDERED,),
        per_class=True,
    ),
    BALANCED_ACCURACY: Metric(
        "balanced accuracy", "The mean of all classes' sensitivities.", (events.MISSED,)
    ),
    ERROR_INCREASE: Metric(
        "error rate minus the baseline's",
        "At or below 0, the model is no worse than the baseline.",
        (events.ONLY_NEW_WRONG, events.NOT_ONLY_OLD_WRONG),
        metrics.error_increase,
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
    return Metric(f"top-{k} accuracy", meaning, (events.OUTSIDE_TOP,), k=k)


def rates_for(question: Question, class_count: int) -> list[Rate]:
    metric = metric_named(question.metric)

    def rate(event: str, number: int) -> Rate:
        if class_count == 2 and event in events.SAME_FOR_THE_OTHER_CLASS:
            return Rate(events.SAME_FOR_THE_OTHER_CLASS[event], 1 - number, question.subset)
        return Rate(event, number, question.subset)

    return [rate(event, n) for n in question.classes or [metric.k] for event in metric.events]


def answer(question: Question, tallies: Sequence[RateTally]) -> Answer:
    """`tallies` are those of `rates_for` it."""
    of_rates, n = metric_named(question.metric).of_rates, min(tally.n for tally in tallies)
    return Answer(
        metric=question.metric,
        classes=question.classes,
        column=question.column,
        value=question.value,
        measured=of_rates([tally.measured for tally in tallies]) if n else None,
        bound=of_rates([tally.bound for tally in tallies]),
        n=n,
    )
