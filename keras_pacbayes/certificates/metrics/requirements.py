"""Requirements such as "sensitivity>=0.9", which only a certified bound can meet."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from keras_pacbayes._text import some
from keras_pacbayes.bounds.theorem import InconsistentError
from keras_pacbayes.certificates.certificate import Certificate, headline
from keras_pacbayes.certificates.evidence import Evidence
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics, sentence
from keras_pacbayes.data import classes as spelling

MEAN = "mean"
"""In place of a class, it asks for the mean over all classes."""

Judged = TypeVar("Judged", bound=Evidence)
Texts = str | Sequence[str]

_LIMIT = r"\s*(?P<sign>[<>]=)\s*(?P<limit>-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*(?P<percent>%?)"
_FORM = re.compile(
    r"(?P<metric>\w+)\s*(\[(?P<label>.+)\])?\s*(@(?P<column>[^=]+?)(=(?P<value>.*?))?)?" + _LIMIT
)
_RISK = re.compile("risk" + _LIMIT)


class Requirement(NamedTuple):
    """Without `label` it is for the usual classes, and without `value` for all of a slice's."""

    text: str
    metric: str
    label: str | None
    column: str
    value: str | None
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (parts := _FORM.fullmatch(str(text).strip())):
            raise ValueError(
                f"{text!r} is not a requirement. Write it like 'sensitivity>=0.9', for a class "
                "like 'f1[cat]>=0.8', and for a slice like 'error@site<=0.1' or "
                "'error@site=north<=0.1'."
            )
        name, limit = table.canonical_name(parts["metric"]), _limit(parts)
        is_upper = table.metric_named(name).is_upper
        if (parts["sign"] == "<=") != is_upper:
            raise ValueError(
                f"In {text!r}: {name} has {'an upper' if is_upper else 'a lower'} bound, so use "
                f"{'<=' if is_upper else '>='}."
            )
        if not (-1 if table.metric_named(name).is_change else 0) < limit < 1:
            raise ValueError(f"In {text!r}: the limit must lie between 0 and 1, or end in %.")
        if parts["label"] and not table.metric_named(name).per_class:
            raise ValueError(f"In {text!r}: {name} has no form for one class.")
        return cls(parts[0], name, parts["label"], parts["column"] or "", parts["value"], limit)

    def classes(self, names: Sequence[str]) -> list[int]:
        """Those that it is about, or is about the mean of."""
        if not table.metric_named(self.metric).per_class:
            return []
        if self.label is None:
            return _usual_classes(names)
        if spelling.canonical(self.label) == MEAN and spelling.position_of(MEAN, names) is None:
            return list(range(len(names)))
        if (label := spelling.class_number(self.label, names, len(names))) is None:
            raise ValueError(
                f"In {self.text!r}: there is no class {self.label!r}. The classes are "
                f"{some(names, 12)}."
            )
        return [label]

    def naming(self, label: str) -> str:
        """Its text, with a class."""
        return re.sub(r"^\w+", lambda metric: f"{metric[0]}[{label}]", self.text)


class Judgement(NamedTuple):
    """`verdict` is true by itself."""

    text: str
    is_met: bool
    verdict: str


def parse_all(texts: Texts) -> list[Requirement]:
    return list(map(Requirement.parse, _listed(texts)))


def max_risk(limit: float) -> str:
    """The requirement that a single certificate's bound is at most `limit`."""
    return f"risk<={float(limit)!r}"


def planned(
    required: Sequence[Requirement], names: Sequence[str], listed: Sequence[int]
) -> tuple[list[str], list[int]]:
    """The texts to store, and the classes that get metrics of their own.

    The user's `listed` classes are among those, and stand in each requirement that names none.
    """
    texts: list[str] = []
    for each in required:
        takes_listed = listed and table.metric_named(each.metric).per_class and each.label is None
        if takes_listed and {*listed} != {*_usual_classes(names)}:
            texts += [each.naming(names[label]) for label in listed]
        else:
            texts.append(each.text)
    needed = (label for each in parse_all(texts) for label in each.classes(names))
    return texts, sorted({*listed, *needed}) or _usual_classes(names)


def with_requirements(result: Judged, texts: Texts) -> Judged:
    """A copy that stores them with their verdicts. It is for a result that is being issued."""
    verdicts = {each.text: each.is_met for each in judge(result, texts)}
    return dataclasses.replace(result, requirements=verdicts)


def judge(result: Evidence, added: Texts = ()) -> list[Judgement]:
    """The stored requirements, judged again, and then those of `added` that are new."""
    found = []
    for text in dict.fromkeys([*result.requirements, *_listed(added)]):
        if isinstance(result, Certificate):
            is_met, reason = _judged_risk(result, text)
        elif isinstance(result, CertifiedMetrics):
            is_met, reason = _judged(result, Requirement.parse(text))
        elif text in result.requirements:
            is_met, reason = result.requirements[text], "as stated above."
        else:
            raise ValueError("This result answers only the requirement that it was issued for.")
        when = "" if text in result.requirements else " (added after the result was issued)"
        found.append(Judgement(text, is_met, f"{'Met' if is_met else 'Not met'}{when}: {reason}"))
    return found


def check_verdicts(result: Evidence) -> None:
    """Raises `InconsistentError` unless its bounds give the verdicts that it stores."""
    try:
        judgements = judge(result)
    except ValueError:
        raise InconsistentError("none of its bounds answers one of its requirements") from None
    for text, is_met, _ in judgements:
        if is_met != result.requirements[text]:
            raise InconsistentError(f"its bounds contradict its verdict on {text[:80]!r}")


def as_required(result: Certificate | CertifiedMetrics) -> list[str]:
    """The statements behind requirements that are met, with their limits in place of the bounds."""
    if isinstance(result, Certificate):
        limits = (_limit(parts) for parts in map(_RISK.fullmatch, result.requirements) if parts)
        return [headline(dataclasses.replace(result, bound=limit)) for limit in limits]
    return [
        sentence(result, dataclasses.replace(answer, bound=wanted.limit))
        for wanted in parse_all([*result.requirements])
        for answer in _of_its_value(_answers_to(result, wanted), wanted)
    ]


def _usual_classes(names: Sequence[str]) -> list[int]:
    """The positive one, where the names show it. Otherwise any may be the one that matters."""
    positive = spelling.positive_class(names, len(names))
    return list(range(len(names))) if positive is None else [positive]


def _listed(texts: Texts) -> list[str]:
    return [str(text).strip() for text in ([texts] if isinstance(texts, str) else texts)]


def _limit(parts: re.Match[str]) -> float:
    return float(parts["limit"]) / (100 if parts["percent"] else 1)


def _judged_risk(result: Certificate, text: str) -> tuple[bool, str]:
    if not (parts := _RISK.fullmatch(text)) or parts["sign"] != "<=":
        raise ValueError(
            "A single certificate takes only a requirement like 'risk<=0.05'. Others need "
            "certified metrics: make them with `certify_metrics`, or pass --require to "
            "`keras-pacbayes certify`."
        )
    if result.loss == "zero_one" and _limit(parts) >= 1:
        raise ValueError(f"No error rate could fail {text!r}. For 2%, write 0.02 or 2%.")
    is_met = result.bound <= _limit(parts)
    return is_met, _certified(is_met, headline(result))


def _answers_to(result: CertifiedMetrics, wanted: Requirement) -> list[table.Answer]:
    """For every value of its slice."""
    classes = wanted.classes(result.class_names or spelling.counted(result.class_count))
    sets = [classes] if wanted.label or not classes else [[label] for label in classes]
    columns = list(dict.fromkeys(answer.column for answer in result.answers))
    column = _spelt_as_in(columns, wanted.column)
    answers = [
        answer
        for answer in result.answers
        if answer.metric == wanted.metric
        and answer.column == column
        and (not classes or sorted(answer.classes) in sets)
    ]
    if not answers:
        raise ValueError(
            f"No bound answers the requirement {wanted.text!r}. Its metric, class and slice must "
            f"be among those certified: {some([*result], 12)}."
        )
    return answers


def _of_its_value(answers: list[table.Answer], wanted: Requirement) -> list[table.Answer]:
    if wanted.value is None:
        return answers
    value = _spelt_as_in(list(dict.fromkeys(answer.value for answer in answers)), wanted.value)
    return [answer for answer in answers if answer.value == value]


def _judged(result: CertifiedMetrics, wanted: Requirement) -> tuple[bool, str]:
    names = result.class_names or spelling.counted(result.class_count)
    classes, in_slice = wanted.classes(names), _answers_to(result, wanted)
    if not (answers := _of_its_value(in_slice, wanted)):
        values = list(dict.fromkeys(answer.value for answer in in_slice))
        return False, f"no row has that {wanted.column}. Its values are {some(values, 12)}."
    bounded = {label for answer in answers for label in answer.classes}
    if missing := [names[label] for label in classes if label not in bounded]:
        return False, (
            f"it names no class, so it must hold for all, and {some(missing)} got no bound. "
            f"For one class, write it like {wanted.naming(names[min(bounded)])!r}."
        )
    is_upper = table.metric_named(wanted.metric).is_upper
    worst = (max if is_upper else min)(answers, key=lambda answer: answer.bound)
    is_within = worst.bound <= wanted.limit if is_upper else worst.bound >= wanted.limit
    is_met = is_within and all(answer.n for answer in answers)
    reason = _certified(is_met, sentence(result, worst))
    if not worst.n:
        reason = f"no row bears on it, so {reason}"
    return is_met, reason


def _spelt_as_in(known: list[str], text: str) -> str | None:
    place = spelling.position_of(text, known)
    return None if place is None else known[place]


def _certified(is_met: bool, text: str) -> str:
    return ("" if is_met else "it is only certified that, ") + text[0].lower() + text[1:]
