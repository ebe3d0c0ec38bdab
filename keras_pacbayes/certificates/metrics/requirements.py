"""Requirements such as "sensitivity>=0.9", which only a certified bound can meet."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_pacbayes._support.text import some
from keras_pacbayes.certificates.metrics import wording
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics, Result
from keras_pacbayes.proofs.metrics.claim import Answer
from keras_pacbayes.proofs.metrics.table import ERROR_INCREASE, canonical_name, metric_named

MEAN = "mean"
"""In place of a class, it asks for the mean over all classes."""

_FORM = re.compile(
    r"(?P<metric>\w+)\s*(\[(?P<label>.+)\])?\s*(@(?P<column>[^=]+?)(=(?P<value>.*?))?)?"
    r"\s*(?P<sign>[<>]=)\s*(?P<limit>-?(\d+\.?\d*|\.\d+)([eE]-?\d+)?)\s*(?P<percent>%?)"
)


class Requirement(NamedTuple):
    """Without a `label` it is for each certified class, and likewise without a slice's `value`."""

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
        name, limit = canonical_name(parts["metric"]), float(parts["limit"])
        limit, is_upper = limit / 100 if parts["percent"] else limit, metric_named(name).is_upper
        if (parts["sign"] == "<=") != is_upper:
            raise ValueError(
                f"In {text!r}: {name} has {'an upper' if is_upper else 'a lower'} bound, so use "
                f"{'<=' if is_upper else '>='}."
            )
        if not (-1 if name == ERROR_INCREASE else 0) < limit < 1:
            raise ValueError(f"In {text!r}: the limit must lie between 0 and 1, or end in %.")
        if parts["label"] and not metric_named(name).per_class:
            raise ValueError(f"In {text!r}: {name} has no form for one class.")
        return cls(parts[0], name, parts["label"], parts["column"] or "", parts["value"], limit)

    @property
    def is_per_class(self) -> bool:
        return metric_named(self.metric).per_class

    def is_met_by(self, answer: Answer) -> bool:
        if metric_named(self.metric).is_upper:
            return answer.bound <= self.limit
        return answer.bound >= self.limit


class Judgement(NamedTuple):
    text: str
    is_met: bool
    verdict: str


def judge(result: Result, requirements: str | Sequence[str]) -> list[Judgement]:
    texts = [requirements] if isinstance(requirements, str) else list(requirements)
    if not texts:
        return []
    if not isinstance(result, CertifiedMetrics):
        raise ValueError(
            "Requirements need certified metrics, and this is a single certificate. Make them "
            "with `certify_metrics`, or pass --require to `keras-pacbayes certify`."
        )
    return [_judged(result, Requirement.parse(text)) for text in texts]


def _judged(result: CertifiedMetrics, requirement: Requirement) -> Judgement:
    answers = _answers_to(result, requirement)
    is_upper = metric_named(requirement.metric).is_upper
    worst = (max if is_upper else min)(answers, key=lambda answer: answer.bound)
    where = f" where {wording.subset_in_words(worst)}" if worst.column else ""
    fact = f"the {wording.metric_in_words(result, worst)}{where} is {wording.bound_in_words(worst)}"
    is_met = requirement.is_met_by(worst)
    verdict = f"Met: {fact}." if is_met else f"Not met: it is only certified that {fact}."
    return Judgement(requirement.text, is_met, verdict)


def _answers_to(result: CertifiedMetrics, wanted: Requirement) -> list[Answer]:
    of_metric = [answer for answer in result.answers if answer.metric == wanted.metric]

    def has_class(answer: Answer) -> bool:
        if wanted.label is None:
            return True
        if wanted.label == MEAN and MEAN not in result.class_names:
            return len(answer.classes) == result.class_count
        if wanted.label in result.class_names:
            return answer.classes == [result.class_names.index(wanted.label)]
        return list(map(str, answer.classes)) == [wanted.label]

    found = [
        answer
        for answer in of_metric
        if has_class(answer)
        and answer.column == wanted.column
        and wanted.value in (None, answer.value)
    ]
    if not found:
        raise ValueError(
            f"No bound answers the requirement {wanted.text!r}. Its metric, class and slice must "
            f"be among those certified: {some([*result], 12)}."
        )
    return found
