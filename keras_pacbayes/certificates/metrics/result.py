"""`CertifiedMetrics`, its file format and its words."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from keras_pacbayes import _files as files
from keras_pacbayes._text import printable, rounded_down, rounded_up, some, wrapped
from keras_pacbayes.bounds.held_out import BETS, CHERNOFF, CLOPPER_PEARSON, GAFFKE, GAFFKE_CITED
from keras_pacbayes.certificates import evidence, migrations
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.data.classes import class_number, position_of

KIND, FORMAT_VERSION = "set of metrics", 2

_WIDEST_MARGIN = 0.1
"""A bound further than this from the measured value has too few rows."""
_FEWEST_TO_JUDGE, _MOST_ROWS = 10, 10**9

_MOST_CLASSES = 5
_LABELS = {
    **evidence.TERM_LABELS,
    **evidence.SHARE_LABELS,
    "passes": "Draws for each row",
    "labels": "Rows labelled",
    "metrics": "These bounds",
}


@dataclass(frozen=True, kw_only=True)
class MetricBound(table.Answer):
    """One line of `CertifiedMetrics`. Printing it gives its statement.

    Attributes:
        metric: its name.
        classes: the class that it is for, or those that it is the mean over.
        column: the name of the slice, or "" for all data.
        value: the slice's value, as text.
        measured: its value on the rows, or None if no row bears on it.
        bound: on the safe side: above an error, and below any other metric.
        n: the examples or groups that it rests on. For several sets of them, the fewest.
        is_upper: whether `bound` is an upper one.
        statement: the bound in words.
        rows_needed: where `bound` is over 0.1 from `measured`, the `n` that would close that gap.
    """

    is_upper: bool
    statement: str
    rows_needed: int | None

    def __str__(self) -> str:
        return self.statement


@dataclass(frozen=True, kw_only=True, repr=False)
class CertifiedMetrics(evidence.Evidence, Mapping[Any, MetricBound]):
    """With probability 1 - `delta`, all of its bounds hold on new data.

    Printing it gives a table. It maps these keys to a `MetricBound`:

    - `metric`, which for several classes is the mean over them
    - `metric, class`
    - `metric, slice, value`
    - `metric, class, slice, value`

    Its other attributes are those of `Certificate` that describe the model and the rows.

    Attributes:
        answers: the numbers of each line.
        tallies: the counts that those follow from.
    """

    answers: list[table.Answer]
    tallies: list[table.RateTally]

    def __getitem__(self, key: Any) -> MetricBound:
        if (answer := self._answer_to(key)) is None:
            raise KeyError(f"No bound has the key {key!r}. The keys are {some([*self])}.")
        return MetricBound(
            **vars(answer),
            is_upper=table.metric_named(answer.metric).is_upper,
            statement=sentence(self, answer),
            rows_needed=_rows_for_a_close_bound(self, answer),
        )

    def __iter__(self) -> Iterator[Any]:
        for answer in self.answers:
            key = self._keys(answer, [_class_key(self, each) for each in answer.classes])[0]
            yield key if len(key) > 1 else key[0]

    def __len__(self) -> int:
        return len(self.answers)

    def __str__(self) -> str:
        if unsoundness_of_rates(self.tallies):
            return headline(self)
        return evidence.with_details(self, summary(self), sections(self))

    def __repr__(self) -> str:
        return f"CertifiedMetrics({some([*self])}, delta={self.delta})"

    def save(self, path: files.FilePath) -> None:
        """Writes JSON, atomically.

        Args:
            path: the file.
        """
        files.write_json(path, KIND, FORMAT_VERSION, evidence.content_of(self, "answers"))

    @classmethod
    def load(cls, path: files.FilePath) -> "CertifiedMetrics":
        """Reads a file written by `save`. This checks its form, not its truth.

        Args:
            path: the file.
        """
        content, version = files.read_json(path, KIND, FORMAT_VERSION)
        return evidence.loaded(cls, migrations.metrics(content, version), path, version >= 2)

    @property
    def bound(self) -> float:
        """That of its only metric."""
        if len(self.answers) != 1:
            raise AttributeError(f"There are several bounds. Take one of {some([*self])}.")
        return self.answers[0].bound

    @property
    def class_count(self) -> int:
        return int(self.terms["classes"])

    @cached_property
    def tally_of(self) -> dict[table.Rate, table.RateTally]:
        return {tally.rate: tally for tally in self.tallies}

    def _answer_to(self, key: Any) -> table.Answer | None:
        """Classes and values are found however they are spelt."""
        metric, *rest = key if isinstance(key, tuple) and key else (key,)
        try:
            metric = table.canonical_name(metric)
        except ValueError:
            return None
        place: list[Any] = []
        if len(rest) % 2:
            place = [class_number(rest.pop(0), self.class_names, self.class_count)]
        if len(rest) == 2:
            values = list(dict.fromkeys(a.value for a in self.answers if a.column == rest[0]))
            known = position_of(rest[1], values)
            rest[1] = None if known is None else values[known]
        return self._answers.get((metric, *place, *rest))

    @cached_property
    def _answers(self) -> dict[tuple[Any, ...], table.Answer]:
        return {key: each for each in self.answers for key in self._keys(each, each.classes)}

    @cached_property
    def _has_one_class(self) -> bool:
        return all(
            len(a.classes) == 1 for a in self.answers if table.metric_named(a.metric).per_class
        )

    def _keys(self, answer: table.Answer, labels: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The usual one comes first. `labels` stand for its classes."""
        subset = answer.subset if answer.column else ()
        short, full = (answer.metric, *subset), (answer.metric, *labels, *subset)
        if not (table.metric_named(answer.metric).per_class and len(labels) == 1):
            return [short]
        return [short, full] if self._has_one_class else [full]


class Line(NamedTuple):
    """One row of the table, as text."""

    metric: str
    data: str
    n: str
    measured: str
    bound: str
    advice: str


def tallies_for(c: CertifiedMetrics, answer: table.Answer) -> list[table.RateTally]:
    return [c.tally_of[rate] for rate in table.rates_for(answer, c.class_count, c.tally_of)]


def unsoundness_of_rates(tallies: Iterable[table.RateTally]) -> str | None:
    """Each metric gets worse with each rate, so this covers the answers that follow from them."""
    for tally in tallies:
        if evidence.is_below(tally.bound, tally.measured):
            reason = "a bound lies on the wrong side of its measured value"
            return evidence.by_scipy(reason, tally.measured * tally.n)
    return None


def headline(c: CertifiedMetrics) -> str:
    if reason := unsoundness_of_rates(c.tallies):
        return evidence.unsound_notice(reason)
    count = len(c.answers)
    bounds = f"all {count:,} bounds below hold together" if count > 1 else "the bound below holds"
    predictor, bounds = evidence.kind_named(c.predictor), bounds.replace("all 2 ", "both ")
    rule = _thresholds(c, with_baseline=True)
    data = _data(c, c.population, c.answers).rstrip(",")
    text = f"{bounds} for {predictor.subject} predictions{rule} on {data}"
    return evidence.whole_sentence(c, text + predictor.when(c.terms))


def sentence(c: CertifiedMetrics, answer: table.Answer) -> str:
    if reason := unsoundness_of_rates(tallies_for(c, answer)):
        return evidence.unsound_notice(reason)
    predictor, population = evidence.kind_named(c.predictor), c.population
    if answer.column:
        population = population.replace("new data", f"new data where {_subset_in_words(answer)}", 1)
    if table.NEED_SCORES.intersection(table.metric_named(answer.metric).events):
        by_softmax = answer.classes and c.terms.get("softmax")
        rule = ", ranked by the softmax of its outputs," if by_softmax else ""
    else:
        rule = _thresholds(c, with_baseline=table.metric_named(answer.metric).is_change)
    text = (
        f"{predictor.subject} {_metric_in_words(c, answer)}{rule} on "
        f"{_data(c, population, [answer])} is {_bound_in_words(answer)}"
    )
    return evidence.whole_sentence(c, text + predictor.when(c.terms))


def warnings(c: CertifiedMetrics) -> list[str]:
    """What a reader should know before relying on the headline."""
    error = c.tally_of.get(table.Rate(table.ERROR, 0))
    constant = _percentage(c, "constant_risk")
    if not (error and constant and error.bound >= c.terms["constant_risk"]):
        return c.cautions
    verdict = (
        "The bound on the error rate is no better than always predicting the commonest class, a "
        f"constant prediction that gives {constant} on these rows."
    )
    return [*c.cautions, verdict]


def summary(c: CertifiedMetrics) -> str:
    """The headline and the table."""
    if unsoundness_of_rates(c.tallies):
        return headline(c)
    shown = lines(c)
    advice = "Too few rows" if any(line.advice for line in shown) else ""
    rows = [Line("Metric", "Data", "n", "Measured", "Certified", advice), *shown]
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pattern = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>><<", widths, strict=True))
    text = [printable(headline(c)), *(wrapped(caution, "") for caution in warnings(c)), ""]
    text += [pattern.format(*row).rstrip() for row in cells]
    return "\n".join([*text, "", wrapped(" ".join(table_notes(c, shown)), "")])


def lines(c: CertifiedMetrics) -> list[Line]:
    def line(answer: table.Answer) -> Line:
        name, value = _metric_in_words(c, answer), answer.measured
        needed = _rows_for_a_close_bound(c, answer)
        return Line(
            metric=_capital(name),
            data=_subset_in_words(answer),
            n=f"{answer.n:,}",
            measured="none" if value is None else _figure(answer, f"{100 * value:.1f}", value),
            bound=_bound_in_words(answer),
            advice=f"needs n of about {needed:,}" if needed else "",
        )

    return list(map(line, c.answers))


def table_notes(c: CertifiedMetrics, shown: Sequence[Line]) -> list[str]:
    notes = [
        f"n counts the {c.unit}s that a bound rests on, such as those of one class. Where it "
        "rests on several sets, n is the smallest."
    ]
    if any(line.advice for line in shown):
        notes.append(
            "A bound with too few rows holds, but is wide. The n that it needs is an estimate, for "
            f"a bound within {100 * _WIDEST_MARGIN:g} percentage points of the measured value."
        )
    return notes


def sections(c: CertifiedMetrics) -> dict[str, evidence.Table]:
    constant = _percentage(c, "constant_risk")
    metrics = dict.fromkeys(table.metric_named(answer.metric) for answer in c.answers)
    kl = [("KL (nats)", f"{c.kl:,.2f}")] if c.kl else []
    terms = [(_LABELS[k], f"{v:,.6g}") for k, v in c.terms.items() if k in _LABELS and v]
    return {
        "What is covered": [
            ("Predictor", evidence.kind_named(c.predictor).description),
            ("Decision", c.loss_definition),
            ("Output", evidence.logit_reading(c)),
            ("Baseline", _baseline(c)),
            (
                "Commonest class",
                constant and f"Always guessing that class would err on {constant}.",
            ),
            ("Prior" if c.kl else "Network", c.prior),
            ("Method", _method(c)),
            ("Rows", evidence.n_in_words(c)),
            *kl,
            *terms,
        ],
        "What the metrics mean": [(_capital(m.in_words()), m.meaning) for m in metrics],
        **evidence.spending(c, _LABELS),
    }


def _rows_for_a_close_bound(c: CertifiedMetrics, answer: table.Answer) -> int | None:
    """An estimate of the `n` that it would take, or None if the bound is close already."""
    if _is_close(answer) or "labels" in c.terms:
        return None
    tallies, rate_bound = tallies_for(c, answer), table.RateBound.of(c)
    if c.method in (GAFFKE.name, BETS.name):  # New groups' values are not known.
        rate_bound = rate_bound._replace(method=CHERNOFF.name)

    def grown(tally: table.RateTally, n: int) -> table.RateTally:
        if tally.n >= n:
            return tally
        # The widest case, where next to nothing is known.
        is_known = tally.n >= _FEWEST_TO_JUDGE
        measured, changed = (tally.measured, tally.changed) if is_known else (0.5, 1.0)
        bound = rate_bound(tally.event, measured, n, tally.delta, changed)
        return replace(tally, n=n, measured=measured, bound=bound)

    def is_enough(n: int) -> bool:
        return _is_close(table.answer(answer, [grown(tally, n) for tally in tallies]))

    return bisect.bisect_left(range(_MOST_ROWS), True, answer.n + 1, key=is_enough)


def _is_close(answer: table.Answer) -> bool:
    if answer.measured is None or answer.n < _FEWEST_TO_JUDGE:
        return False
    return abs(answer.bound - answer.measured) <= _WIDEST_MARGIN


def _class_key(c: CertifiedMetrics, label: int) -> int | str:
    names = c.class_names
    return names[label] if label < len(names) and names[label] != str(label) else label


def _metric_in_words(c: CertifiedMetrics, answer: table.Answer) -> str:
    metric = table.metric_named(answer.metric)
    if not answer.classes:
        return metric.in_words()
    # The classes may have been read from the labels, and so are named.
    listed = ", ".join(repr(_class_key(c, label)) for label in answer.classes)
    if len(answer.classes) == 1:
        return metric.in_words(f" for class {listed}")
    are_many = _MOST_CLASSES < len(answer.classes) == c.class_count
    over = f"{c.class_count:,} classes" if are_many else f"the classes {listed}"
    return "mean " * metric.per_class + metric.in_words(f" over {over}")


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _subset_in_words(answer: table.Answer) -> str:
    if not answer.column:
        return "all"
    return f"{answer.column} is {repr(answer.value) if answer.value else 'blank'}"


def _bound_in_words(answer: table.Answer) -> str:
    if table.metric_named(answer.metric).is_upper:
        return f"at most {_figure(answer, rounded_up(answer.bound, 100), answer.bound)}"
    return f"at least {_figure(answer, rounded_down(answer.bound, 100), answer.bound)}"


def _data(c: CertifiedMetrics, population: str, answers: Sequence[table.Answer]) -> str:
    is_within_class = any(answer.classes for answer in answers)
    sample = evidence.sample_of(c)
    return evidence.data_in_words(population, sample, c.unit, is_within_class)


def _percentage(c: CertifiedMetrics, term: str) -> str:
    return f"{100 * c.terms[term]:.3g}%" if term in c.terms else ""


def _method(c: CertifiedMetrics) -> str:
    theorem = table.RATE_THEOREMS.get(c.method)
    title = theorem.wording.title if theorem else c.method
    title = title.replace("Hold-out bound", "Hold-out bounds")
    events = {tally.event for tally in c.tallies}
    if table.MISORDERED in events:
        title += ", and Hoeffding's for an AUC"
    if c.method == CLOPPER_PEARSON.name and events & table.PAIRED:
        paired = "fixed bets, at any stop" if "in_rounds" in c.terms else GAFFKE_CITED
        title += f", and one for a difference ({paired})"
    return title


def _baseline(c: CertifiedMetrics) -> str:
    if not (error := _percentage(c, "baseline_error")):
        return ""
    text = f"Its error rate on these rows is {error}"
    if "baseline_threshold" not in c.terms:
        return f"{text}."
    text += f", at a threshold of {c.terms['baseline_threshold']}."
    return text + " Its outputs are read as logits." * bool(c.terms.get("baseline_from_logits"))


def _figure(answer: table.Answer, percentage: str, value: float) -> str:
    if not value:
        percentage = "0"
    is_change = table.metric_named(answer.metric).is_change
    return percentage + (" percentage points" if is_change else "%")


def _thresholds(c: CertifiedMetrics, with_baseline: bool) -> str:
    own = evidence.at_threshold(c, evidence.thresholds(c))
    if not (with_baseline and "baseline_threshold" in c.terms):
        return own and f" {own}"
    other = c.terms["baseline_threshold"]
    if own:
        return f" {own} (the baseline's threshold is {other})"
    return f" (with the baseline {evidence.at_threshold(c, [other])})"
