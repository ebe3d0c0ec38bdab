"""Certified metrics in words."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_pacbayes._support.text import confidence, printable, rounded_down, rounded_up, wrapped
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.metrics.arithmetic import WIDEST_MARGIN, rows_for_a_close_bound
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.proofs.metrics import events
from keras_pacbayes.proofs.metrics.claim import Answer, MetricsClaim
from keras_pacbayes.proofs.metrics.table import ERROR_INCREASE, metric_named
from keras_pacbayes.proofs.metrics.theorems import THEOREMS
from keras_pacbayes.proofs.table import PREDICTORS

_MOST_CLASSES = 5
_LABELS = {
    **statement.TERM_LABELS,
    **statement.SHARE_LABELS,
    "passes": "Draws for each row",
    "metrics": "These bounds",
    "other_candidates": "The other networks tried",
}


class Line(NamedTuple):
    """One row of the table, as text."""

    metric: str
    data: str
    n: str
    measured: str
    bound: str
    advice: str


HEADINGS = Line("Metric", "Data", "n", "Measured", "Certified", "Too few rows")


def headline(claim: MetricsClaim) -> str:
    count = len(claim.answers)
    bounds = f"all {count:,} bounds below hold together" if count > 1 else "the bound below holds"
    predictor = PREDICTORS.get(claim.predictor, Predictor)
    return (
        f"With probability at least {confidence(claim.delta)}, {bounds} for {predictor.subject} "
        f"predictions{_threshold(claim)} on "
        f"{_data(claim, claim.population, claim.answers).rstrip(',')}{_ending(claim)}"
    )


def sentence(claim: MetricsClaim, answer: Answer) -> str:
    """People quote this alone, so it names all that it would be false without."""
    predictor, population = PREDICTORS.get(claim.predictor, Predictor), claim.population
    if answer.column:
        population = population.replace("new data", f"new data where {subset_in_words(answer)}", 1)
    reads_scores = events.NEED_SCORES.intersection(metric_named(answer.metric).events)
    rule = _ranking(claim, answer) if reads_scores else _threshold(claim)
    return (
        f"With probability at least {confidence(claim.delta)}, {predictor.subject} "
        f"{metric_in_words(claim, answer)}{rule} on "
        f"{_data(claim, population, [answer])} is {bound_in_words(answer)}{_ending(claim)}"
    )


def metric_in_words(claim: MetricsClaim, answer: Answer) -> str:
    metric = metric_named(answer.metric)
    if not answer.classes:
        return metric.noun
    # The classes may have been read from the labels, and so are named.
    if len(answer.classes) > _MOST_CLASSES and len(answer.classes) == claim.class_count:
        return f"{'mean ' * metric.per_class}{metric.noun} over {claim.class_count:,} classes"
    listed = ", ".join(repr(class_key(claim, label)) for label in answer.classes)
    if len(answer.classes) > 1:
        return f"{'mean ' * metric.per_class}{metric.noun} over the classes {listed}"
    return f"{metric.noun} for class {listed}"


def class_key(claim: MetricsClaim, label: int) -> int | str:
    names = claim.class_names
    return names[label] if label < len(names) and names[label] != str(label) else label


def subset_in_words(answer: Answer) -> str:
    if not answer.column:
        return "all"
    return f"{answer.column} is {repr(answer.value) if answer.value else 'blank'}"


def bound_in_words(answer: Answer) -> str:
    if metric_named(answer.metric).is_upper:
        return f"at most {_figure(answer, rounded_up(answer.bound, 100), answer.bound)}"
    return f"at least {_figure(answer, rounded_down(answer.bound, 100), answer.bound)}"


def lines(claim: MetricsClaim) -> list[Line]:
    def line(answer: Answer) -> Line:
        name, needed = metric_in_words(claim, answer), rows_for_a_close_bound(claim, answer)
        value = answer.measured
        return Line(
            metric=name[0].upper() + name[1:],
            data=subset_in_words(answer),
            n=f"{answer.n:,}",
            measured="none" if value is None else _figure(answer, f"{100 * value:.1f}", value),
            bound=bound_in_words(answer),
            advice=f"needs n of about {needed:,}" if needed else "",
        )

    return list(map(line, claim.answers))


def table_notes(claim: MetricsClaim, table: Sequence[Line]) -> list[str]:
    notes = [
        f"n counts the {claim.unit}s that a bound rests on, such as those of one class. Where it "
        "rests on several sets, n is the smallest."
    ]
    if any(line.advice for line in table):
        notes.append(
            "A bound with too few rows holds, but is wide. The n that it needs is an estimate, for "
            f"a bound within {100 * WIDEST_MARGIN:g} percentage points of the measured value."
        )
    return notes


def sections(claim: MetricsClaim) -> dict[str, statement.Table]:
    c, theorem = claim, THEOREMS.get(claim.method)
    metrics = dict.fromkeys(metric_named(answer.metric) for answer in c.answers)
    kl = [("KL (nats)", f"{c.kl:,.2f}")] if c.kl else []
    terms = [
        (_LABELS[k], f"{value:,.6g}") for k, value in c.terms.items() if k in _LABELS and value
    ]
    return {
        "What is covered": [
            ("Predictor", statement.covered(c)),
            ("Decision", c.loss_definition),
            ("Prior", c.prior),
            ("Method", theorem.title if theorem else c.method),
            ("Rows", statement.counted(c)),
            *kl,
            *terms,
        ],
        "What the metrics mean": [(m.noun[0].upper() + m.noun[1:], m.meaning) for m in metrics],
        f"How the failure probability of {c.delta:g} is spent": [
            (_LABELS.get(name, name), f"{part:.4g}") for name, part in c.delta_spent.items()
        ],
    }


def summary(claim: MetricsClaim) -> str:
    """The headline and the table."""
    table = lines(claim)
    has_advice = any(line.advice for line in table)
    rows = [HEADINGS if has_advice else HEADINGS._replace(advice=""), *table]
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pattern = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>><<", widths, strict=True))
    text = [printable(headline(claim)), *(wrapped(caution, "") for caution in claim.cautions), ""]
    text += [pattern.format(*row).rstrip() for row in cells]
    return "\n".join([*text, "", wrapped(" ".join(table_notes(claim, table)), "")])


def full_text(claim: MetricsClaim) -> str:
    return "\n".join([summary(claim), *statement.details(sections(claim), claim.assumptions)])


def _data(claim: MetricsClaim, population: str, answers: Sequence[Answer]) -> str:
    """Within a class, a group counts by its share of rows in that class, and so not equally."""
    if claim.unit == "group" and any(answer.classes for answer in answers):
        return f"{population}, with each example drawn at random from a random new group,"
    return statement.data_in_words(population, claim.unit)


def _ending(claim: MetricsClaim) -> str:
    predictor = PREDICTORS.get(claim.predictor, Predictor)
    return predictor.condition(claim.terms) + statement.ending(claim.provisos, claim.unit)


def _ranking(claim: MetricsClaim, answer: Answer) -> str:
    by_softmax = answer.classes and claim.terms.get("softmax")
    return ", ranked by the softmax of its outputs," if by_softmax else ""


def _figure(answer: Answer, percentage: str, value: float) -> str:
    if not value:
        percentage = "0"
    return percentage + (" percentage points" if answer.metric == ERROR_INCREASE else "%")


def _threshold(claim: MetricsClaim) -> str:
    thresholds = (part.get("threshold", 0.5) for part in claim.loss_config)
    return "".join(f" at a threshold of {each}" for each in thresholds if each != 0.5)
