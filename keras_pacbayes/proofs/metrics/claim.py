"""The fields of `CertifiedMetrics`, which proofs and wording read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import msgspec

from keras_pacbayes._support.documents import Finite, Fraction, Probability
from keras_pacbayes.proofs.claim import Evidence

Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Subset(NamedTuple):
    """The rows in which `column` has `value`, or with no column, all rows."""

    column: str = ""
    value: str = ""


class Rate(NamedTuple):
    """How often one of `EVENTS` happens. `number` is its class, or the k of top-k."""

    event: str
    number: int
    subset: Subset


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
        return Rate(self.event, self.number, Subset(self.column, self.value))


@dataclass(frozen=True, kw_only=True)
class Question:
    """One metric, as a mean over `classes` where it has any, within one subset."""

    metric: str
    classes: list[Natural]
    column: str = ""
    value: str = ""

    @property
    def subset(self) -> Subset:
        return Subset(self.column, self.value)


@dataclass(frozen=True, kw_only=True)
class Answer(Question):
    """`MetricBound` documents these."""

    measured: Finite | None
    bound: Finite
    n: Natural


@dataclass(frozen=True, kw_only=True, repr=False)
class MetricsClaim(Evidence):
    """Bounds that hold together. `CertifiedMetrics` adds their words and their file."""

    answers: list[Answer]
    tallies: list[RateTally]

    @property
    def class_count(self) -> int:
        return int(self.terms["classes"])

    @cached_property
    def tally_of(self) -> dict[Rate, RateTally]:
        return {tally.rate: tally for tally in self.tallies}
