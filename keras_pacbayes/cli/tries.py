"""The file that remembers which models have met which rows, so that every try is paid for."""

import argparse
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes import _files as files
from keras_pacbayes._files import Count, Probability
from keras_pacbayes._text import confidence, rounded_up, some
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.certificates.evidence import Issued, describe_files, today
from keras_pacbayes.certificates.sealed import Seal
from keras_pacbayes.cli.opening import Inputs, Paths
from keras_pacbayes.data import classes, columns, fingerprints, nests
from keras_pacbayes.data.census import no_labels, take_census
from keras_pacbayes.data.sources import open_source
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.outside import open_predictor

KIND, FORMAT_VERSION = "record of tries", 1

_SKETCH, _DIGITS = 100, 12
_SHARED, _NEAR = 0.05, 0.2
_LARGEST_DELTA = 0.5


@dataclass(frozen=True)
class Try:
    """`digest` is of all that makes it another try, and `spent` is its part of delta.

    `passed` is None unless it was sealed.
    """

    model: str
    digest: str
    spent: Probability
    date: str = ""
    passed: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TestSet:
    """Enough to know some rows again, though they were shuffled, cut down or added to.

    Attributes:
        labels: a digest of how often each label occurs.
        layout: a digest of what the rows' fingerprints were taken of. Empty without any.
        sketch: the lowest of those, joined.
        repeats: the share of rows that are like an earlier one.
        seal: the most tries and passes, or empty.
    """

    name: str
    rows: Count
    labels: str
    layout: str
    sketch: str
    repeats: Probability
    seal: list[Count] = dataclasses.field(default_factory=list)
    tries: list[Try] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, name: str, labels: Sequence[str], layout: str, prints: np.ndarray) -> "TestSet":
        distinct = np.unique(prints)
        return cls(
            name=name,
            rows=len(labels) or len(prints),
            labels=files.digest(sorted(labels))[:_DIGITS],
            layout=layout and files.digest([layout])[:_DIGITS],
            sketch=" ".join(f"{each:016x}"[:_DIGITS] for each in distinct[:_SKETCH].tolist()),
            repeats=round(1 - len(distinct) / len(prints), 3) if len(prints) else 0.0,
        )

    def overlaps(self, other: "TestSet") -> bool:
        if not self.layout or self.layout != other.layout:
            is_near = abs(self.rows - other.rows) <= _NEAR * self.rows
            return self.labels == other.labels or bool(self.seal and is_near)
        sketches = [each.sketch.split() for each in (self, other)]
        # Up to here, both sketches hold every fingerprint of their rows.
        end = min((each[-1] for each in sketches if len(each) == _SKETCH), default="g")
        ours, theirs = ({each for each in sketch if each <= end} for sketch in sketches)
        shared = len(ours & theirs) / max(min(len(ours), len(theirs)), 1)
        # New rows share inputs by chance about as often as these repeat.
        is_beyond_chance = shared > _SHARED + 2 * max(self.repeats, other.repeats)
        return is_beyond_chance or (shared == 1 and self.labels == other.labels)


@dataclass(frozen=True)
class _Stored:
    test_sets: list[TestSet]


@dataclass(frozen=True)
class Ledger:
    """One try of a model on some rows, against the file at `path`."""

    path: Path
    rows: TestSet
    this: Try
    attempts: int
    seal: Seal | None

    def check(self) -> int:
        """The number of this try on the rows, or a refusal."""
        files.check_writable(self.path, "--tries", KIND)
        met, tries = self._met(), self._tries()
        digests = [each.digest for each in tries]
        number = (
            digests.index(self.this.digest) + 1 if self.this.digest in digests else len(tries) + 1
        )
        for each in met:
            self._check_seal(each)
        passes = sum(bool(each.passed) for each in tries)
        if (
            self.seal
            and number > len(tries)
            and (number > self.seal.tries or passes >= self.seal.passes)
        ):
            raise CertificationError(
                f"These rows are used up: {self.path} records {len(tries):,} tries and {passes:,} "
                "passes on them. Label new rows."
            )
        if not self.seal and number > self.attempts:
            earlier = some([each.model for each in tries[: number - 1]], 4)
            raise CertificationError(
                f"This is try {number:,} on these rows: {self.path} records {earlier} before it. "
                f"If no earlier result shaped this model, pay for the tries with --attempts "
                f"{number}. If one did, label new rows, and gate on those with --sealed. If these "
                "rows are new, give the table a column of unique ids, or name another --tries."
            )
        if not self.seal and number > 1 and self._total(number) > _LARGEST_DELTA:
            raise CertificationError(f"The tries in {self.path} have used these rows up.")
        return number

    def with_earlier_tries(self, result: Issued) -> Issued:
        """Those that declared too few attempts spent more than their part, and that is counted."""
        number, tries = self.check(), self._tries()
        if (later := len(tries) - number) > 0:
            caution = (
                f"After this model's first try, {later:,} more met these rows. If you picked it "
                f"from among them, pass --attempts {len(tries)}."
            )
            result = dataclasses.replace(result, cautions=[*result.cautions, caution])
        if self.seal or number == 1 or (total := self._total(number)) <= result.delta:
            return result
        caution = (
            f"The confidence is below {confidence(result.delta)}, because an earlier try on these "
            "rows did not allow for this one. To keep it whole, pass the same --attempts from the "
            "first try on."
        )
        spent = {**result.delta_spent, "earlier_tries": total - result.delta}
        return dataclasses.replace(
            result, delta=total, delta_spent=spent, cautions=[*result.cautions, caution]
        )

    def asking(self, question: object, is_missed: bool = False) -> "Ledger":
        """Once a target was missed, each target for that model is a try of its own."""
        start = f"{self.this.digest}:"
        if not (is_missed or any(each.digest.startswith(start) for each in self._tries())):
            return self
        digest = start + files.digest([repr(question)])[:_DIGITS]
        asked = dataclasses.replace(self, this=dataclasses.replace(self.this, digest=digest))
        # A miss has happened already, so it is recorded whether or not it was paid for.
        return dataclasses.replace(asked, attempts=len(self._tries()) + 1) if is_missed else asked

    def record(self, passed: bool) -> int:
        """Returns the try's number. Another run may have written the file since `check`."""
        number, known = self.check(), self._read()
        own = dataclasses.replace(self.rows, seal=[*(self.seal or ())])
        same = [each for each in known if dataclasses.replace(each, tries=[], name=own.name) == own]
        if not same:
            known.append(own)
        tries = (same or [own])[0].tries
        if all(each.digest != self.this.digest for each in tries):
            tries.append(
                dataclasses.replace(self.this, date=today(), passed=passed if self.seal else None)
            )
            files.write_json(self.path, KIND, FORMAT_VERSION, dataclasses.asdict(_Stored(known)))
        return number

    def _met(self) -> list[TestSet]:
        return [each for each in self._read() if each.overlaps(self.rows)]

    def _tries(self) -> list[Try]:
        return [*{one.digest: one for each in self._met() for one in each.tries}.values()]

    def _total(self, number: int) -> float:
        """The chance that this try's result is false, or that of any before it."""
        total = math.fsum(each.spent for each in [*self._tries()[: number - 1], self.this])
        return float(rounded_up(round(total, 12)))

    def _read(self) -> list[TestSet]:
        if not (self.path.exists() and self.path.stat().st_size):
            return []
        content, _ = files.read_json(self.path, KIND, FORMAT_VERSION)
        return files.checked_record(_Stored, content, self.path).test_sets

    def _check_seal(self, met: TestSet) -> None:
        if met.seal == [*(self.seal or ())]:
            return
        if met.seal:
            raise CertificationError(
                f"These rows are sealed in {self.path}, and any figure from them would void that. "
                f"Use `certify` with --sealed {','.join(map(str, met.seal))}. If they are new, "
                "name another --tries."
            )
        raise CertificationError(
            f"{self.path} records that figures from these rows have been shown, so they cannot be "
            "sealed. Label new rows."
        )


def ledger_for(
    options: argparse.Namespace,
    inputs: Inputs,
    paths: Paths,
    settings: list[object],
    seal: Seal | None,
) -> Ledger:
    """The same model with the same `settings` is one try."""
    rows = _test_set(inputs, paths)
    if seal and not rows.layout:
        raise ValueError(
            "--sealed must know these rows again. Give the table a column `id` with a name for "
            "each row, that no other test set uses. Row numbers from 0 or 1 will not do."
        )
    parts = [open_predictor(inputs.model).digest, repr(settings)]
    if seal:  # A few rows more or fewer, or another baseline, would show something new.
        others = describe_files({role: path for role, path in paths.items() if role != "model"})
        parts += [rows.labels, rows.sketch, *(each.get("sha256", "") for each in others.values())]
    spent = (
        Budget.of(options.delta).among(attempts=checks.integer("attempts", options.attempts)).left
    )
    this = Try(options.model.name, files.digest(parts)[: 2 * _DIGITS], spent)
    return Ledger(options.tries, rows, this, options.attempts, seal)


def _test_set(inputs: Inputs, paths: Paths) -> TestSet:
    """A table of predictions has no inputs, so there the rows' own ids stand for them."""
    data, name = inputs.data, paths["data"].absolute().name
    source = open_source(
        data.x, data.y, dataclasses.replace(open_predictor(inputs.model).form, classes=())
    )
    labels = [
        classes.canonical(row.flat[0]) if row.size == 1 else str(row.sum())
        for batch in source.as_given()
        if batch.y is not None
        for row in np.reshape(nests.flatten(batch.y)[0], (batch.size, -1))
    ]
    if "model" in paths:
        census = take_census(source, no_labels)
        return TestSet.of(name, labels, repr((census.layout, census.columns)), census.inputs)
    for column, cells in data.spare.items():
        is_serial = {*map(classes.canonical, cells)} <= {*classes.counted(len(cells) + 1)}
        if columns.is_an_id(column, cells) and len({*cells}) == len(cells) and not is_serial:
            return TestSet.of(name, labels, "ids", fingerprints.of_group_keys(cells))
    return TestSet.of(name, labels, "", np.empty(0, np.uint64))
