"""`CertifiedMetrics` and its file format."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from keras_pacbayes import _files as files
from keras_pacbayes._text import some
from keras_pacbayes.certificates import migrations
from keras_pacbayes.certificates.arithmetic import rows_for_a_close_bound
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import Evidence, content_of
from keras_pacbayes.certificates.metrics import table, wording
from keras_pacbayes.data.classes import class_number, position_of

KIND, FORMAT_VERSION = "set of metrics", 2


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
class CertifiedMetrics(Evidence, Mapping[Any, MetricBound]):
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
            statement=wording.sentence(self, answer),
            rows_needed=rows_for_a_close_bound(self, answer),
        )

    def __iter__(self) -> Iterator[Any]:
        for answer in self.answers:
            key = self._keys(answer, [wording.class_key(self, each) for each in answer.classes])[0]
            yield key if len(key) > 1 else key[0]

    def __len__(self) -> int:
        return len(self.answers)

    def __str__(self) -> str:
        return wording.full_text(self)

    def __repr__(self) -> str:
        return f"CertifiedMetrics({some([*self])}, delta={self.delta})"

    def save(self, path: files.FilePath) -> None:
        """Writes JSON, atomically.

        Args:
            path: the file.
        """
        files.write_json(path, KIND, FORMAT_VERSION, content_of(self, "answers"))

    @classmethod
    def load(cls, path: files.FilePath) -> "CertifiedMetrics":
        """Reads a file written by `save`. This checks its form, not its truth.

        Args:
            path: the file.
        """
        content, version = files.read_json(path, KIND, FORMAT_VERSION)
        found = files.checked_record(cls, migrations.metrics(content, version), path)
        if version >= 2 and not found.checksum:
            raise files.invalid_entry(path, "checksum")
        return dataclasses.replace(
            found,
            answers=msgspec.convert(found.answers, list[table.Answer]),
            tallies=msgspec.convert(found.tallies, list[table.RateTally]),
        )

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
            values = self._values.get(rest[0], [])
            known = position_of(rest[1], values)
            rest[1] = None if known is None else values[known]
        return self._answers.get((metric, *place, *rest))

    @cached_property
    def _values(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for column, value in dict.fromkeys(answer.subset for answer in self.answers):
            found.setdefault(column, []).append(value)
        return found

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


Result = Certificate | CertifiedMetrics


def require_result(result: Any) -> Result:
    if not isinstance(result, Result):
        raise ValueError(
            "`certificate` must be a `Certificate` or `CertifiedMetrics`, as `certify` and "
            f"`Certificate.load` return. Received: an object of type {type(result).__name__}"
        )
    return result


def load_result(path: files.FilePath) -> Result:
    return (CertifiedMetrics if files.kind_of(path) == KIND else Certificate).load(path)
