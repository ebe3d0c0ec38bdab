"""Certified metrics in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from keras_pacbayes._text import printable, rounded_down, rounded_up, wrapped
from keras_pacbayes.certificates import arithmetic, statement
from keras_pacbayes.certificates.arithmetic import WIDEST_MARGIN, unsoundness_of_rates
from keras_pacbayes.certificates.evidence import kind_named
from keras_pacbayes.certificates.metrics import table

if TYPE_CHECKING:
    from keras_pacbayes.certificates.metrics.result import CertifiedMetrics

_MOST_CLASSES = 5
_LABELS = {
    **statement.TERM_LABELS,
    **statement.SHARE_LABELS,
    "passes": "Draws for each row",
    "metrics": "These bounds",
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


def headline(claim: CertifiedMetrics) -> str:
    if reason := unsoundness_of_rates(claim.tallies):
        return statement.unsound(reason)
    count = len(claim.answers)
    bounds = f"all {count:,} bounds below hold together" if count > 1 else "the bound below holds"
    predictor = kind_named(claim.predictor)
    rule = _thresholds(claim, with_baseline=True)
    data = _data(claim, claim.population, claim.answers).rstrip(",")
    text = f"{bounds} for {predictor.subject} predictions{rule} on {data}"
    return statement.whole(claim, text + predictor.when(claim.terms))


def sentence(claim: CertifiedMetrics, answer: table.Answer) -> str:
    if reason := unsoundness_of_rates(arithmetic.tallies_for(claim, answer)):
        return statement.unsound(reason)
    predictor, population = kind_named(claim.predictor), claim.population
    if answer.column:
        population = population.replace("new data", f"new data where {_subset_in_words(answer)}", 1)
    if table.NEED_SCORES.intersection(table.metric_named(answer.metric).events):
        by_softmax = answer.classes and claim.terms.get("softmax")
        rule = ", ranked by the softmax of its outputs," if by_softmax else ""
    else:
        rule = _thresholds(claim, with_baseline=answer.metric == table.ERROR_INCREASE)
    text = (
        f"{predictor.subject} {_metric_in_words(claim, answer)}{rule} on "
        f"{_data(claim, population, [answer])} is {_bound_in_words(answer)}"
    )
    return statement.whole(claim, text + predictor.when(claim.terms))


def warnings(claim: CertifiedMetrics) -> list[str]:
    """What a reader should know before relying on the headline."""
    error = claim.tally_of.get(table.Rate(table.ERROR, 0, table.Subset()))
    constant = _percentage(claim, "constant_risk")
    if not (error and constant and error.bound >= claim.terms["constant_risk"]):
        return claim.cautions
    verdict = (
        "The bound on the error rate is no better than always predicting the commonest class, a "
        f"constant prediction that gives {constant} on these rows."
    )
    return [*claim.cautions, verdict]


def class_key(claim: CertifiedMetrics, label: int) -> int | str:
    names = claim.class_names
    return names[label] if label < len(names) and names[label] != str(label) else label


def lines(claim: CertifiedMetrics) -> list[Line]:
    def line(answer: table.Answer) -> Line:
        name, value = _metric_in_words(claim, answer), answer.measured
        needed = arithmetic.rows_for_a_close_bound(claim, answer)
        return Line(
            metric=name[0].upper() + name[1:],
            data=_subset_in_words(answer),
            n=f"{answer.n:,}",
            measured="none" if value is None else _figure(answer, f"{100 * value:.1f}", value),
            bound=_bound_in_words(answer),
            advice=f"needs n of about {needed:,}" if needed else "",
        )

    return list(map(line, claim.answers))


def table_notes(claim: CertifiedMetrics, shown: Sequence[Line]) -> list[str]:
    notes = [
        f"n counts the {claim.unit}s that a bound rests on, such as those of one class. Where it "
        "rests on several sets, n is the smallest."
    ]
    if any(line.advice for line in shown):
        notes.append(
            "A bound with too few rows holds, but is wide. The n that it needs is an estimate, for "
            f"a bound within {100 * WIDEST_MARGIN:g} percentage points of the measured value."
        )
    return notes


def sections(claim: CertifiedMetrics) -> dict[str, statement.Table]:
    c, constant = claim, _percentage(claim, "constant_risk")
    metrics = dict.fromkeys(table.metric_named(answer.metric) for answer in c.answers)
    kl = [("KL (nats)", f"{c.kl:,.2f}")] if c.kl else []
    terms = [
        (_LABELS[k], f"{value:,.6g}") for k, value in c.terms.items() if k in _LABELS and value
    ]
    return {
        "What is covered": [
            ("Predictor", kind_named(c.predictor).description),
            ("Decision", c.loss_definition),
            ("Output", statement.logit_reading(c)),
            ("Baseline", _baseline(c)),
            ("Commonest class", constant and f"Always predicting it errs on {constant}."),
            ("Prior", c.prior),
            ("Method", _method(c)),
            ("Rows", statement.counted(c)),
            *kl,
            *terms,
        ],
        "What the metrics mean": [(m.noun[0].upper() + m.noun[1:], m.meaning) for m in metrics],
        **statement.spending(c, _LABELS),
    }


def summary(claim: CertifiedMetrics) -> str:
    """The headline and the table."""
    if unsoundness_of_rates(claim.tallies):
        return headline(claim)
    shown = lines(claim)
    has_advice = any(line.advice for line in shown)
    rows = [HEADINGS if has_advice else HEADINGS._replace(advice=""), *shown]
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pattern = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>><<", widths, strict=True))
    text = [printable(headline(claim)), *(wrapped(caution, "") for caution in warnings(claim)), ""]
    text += [pattern.format(*row).rstrip() for row in cells]
    return "\n".join([*text, "", wrapped(" ".join(table_notes(claim, shown)), "")])


def full_text(claim: CertifiedMetrics) -> str:
    if unsoundness_of_rates(claim.tallies):
        return headline(claim)
    return statement.with_details(claim, summary(claim), sections(claim))


def _metric_in_words(claim: CertifiedMetrics, answer: table.Answer) -> str:
    metric = table.metric_named(answer.metric)
    if not answer.classes:
        return metric.noun
    # The classes may have been read from the labels, and so are named.
    if len(answer.classes) > _MOST_CLASSES and len(answer.classes) == claim.class_count:
        return f"{'mean ' * metric.per_class}{metric.noun} over {claim.class_count:,} classes"
    listed = ", ".join(repr(class_key(claim, label)) for label in answer.classes)
    if len(answer.classes) > 1:
        return f"{'mean ' * metric.per_class}{metric.noun} over the classes {listed}"
    return f"{metric.noun} for class {listed}"


def _subset_in_words(answer: table.Answer) -> str:
    if not answer.column:
        return "all"
    return f"{answer.column} is {repr(answer.value) if answer.value else 'blank'}"


def _bound_in_words(answer: table.Answer) -> str:
    if table.metric_named(answer.metric).is_upper:
        return f"at most {_figure(answer, rounded_up(answer.bound, 100), answer.bound)}"
    return f"at least {_figure(answer, rounded_down(answer.bound, 100), answer.bound)}"


def _data(claim: CertifiedMetrics, population: str, answers: Sequence[table.Answer]) -> str:
    is_within_class = any(answer.classes for answer in answers)
    sample = statement.sample_of(claim)
    return statement.data_in_words(population, sample, claim.unit, is_within_class)


def _percentage(claim: CertifiedMetrics, term: str) -> str:
    return f"{100 * claim.terms[term]:.3g}%" if term in claim.terms else ""


def _method(claim: CertifiedMetrics) -> str:
    title = claim.method
    if title in table.RATE_THEOREMS:
        title = table.RATE_THEOREMS[title].wording.title.replace(
            "Hold-out bound", "Hold-out bounds"
        )
    has_auc = any(tally.event == table.MISORDERED for tally in claim.tallies)
    return f"{title}, and Hoeffding's for an AUC" if has_auc else title


def _baseline(claim: CertifiedMetrics) -> str:
    if not (error := _percentage(claim, "baseline_error")):
        return ""
    text = f"Its error rate on these rows is {error}"
    if "baseline_threshold" not in claim.terms:
        return f"{text}."
    text += f", at a threshold of {claim.terms['baseline_threshold']}."
    return text + " Its outputs are read as logits." * bool(claim.terms.get("baseline_from_logits"))


def _figure(answer: table.Answer, percentage: str, value: float) -> str:
    if not value:
        percentage = "0"
    return percentage + (" percentage points" if answer.metric == table.ERROR_INCREASE else "%")


def _thresholds(claim: CertifiedMetrics, with_baseline: bool) -> str:
    own = statement.at_threshold(claim, statement.thresholds(claim))
    if not (with_baseline and "baseline_threshold" in claim.terms):
        return own and f" {own}"
    other = claim.terms["baseline_threshold"]
    if own:
        return f" {own} (the baseline's threshold is {other})"
    return f" (with the baseline {statement.at_threshold(claim, [other])})"
