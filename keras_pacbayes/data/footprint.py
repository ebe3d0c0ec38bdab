"""What is remembered of rows that shaped a model, and whether other rows are fresh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binom

from keras_pacbayes.data.census import COPIES, NATURAL, Census, no_labels, take_census
from keras_pacbayes.data.forms import InputForm, column_problem
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given, is_dataset, open_source
from keras_pacbayes.errors import naming

_IMPLAUSIBLE = math.log(1e-5)
_DEVIATIONS = 5

# With fewer distinct inputs, two independent samples can be equal by chance.
_DISTINCTIVE = 16

_ARRAYS = ("inputs", "counts", "rounded", "coarse", "groups", "ungrouped", "unordered", "tokens")
_NOTES = ("layouts", "scales", "columns")

# So few rows can have the same values in another order by chance, whatever the other rows show.
_FEWEST_REORDERED = 5

# By this factor, nearly all rows of one sample exceed nearly all of the other.
_RESCALED = 1.5


class Counts(NamedTuple):
    """How often each input occurs in the earlier sample and in the new one."""

    before: np.ndarray
    now: np.ndarray

    @classmethod
    def of(cls, inputs: np.ndarray, counts: np.ndarray, new_rows: np.ndarray) -> "Counts":
        every = np.union1d(inputs, new_rows)
        before = np.bincount(np.searchsorted(every, inputs), counts, len(every))
        return cls(before, np.bincount(np.searchsorted(every, new_rows), minlength=len(every)))

    def lack_a_common_input(self) -> bool:
        """Whether the new sample has far too few rows of an input that the earlier one repeats."""
        share, repeated = self.now.sum() / np.sum(self), self.before > 1
        chances = binom.logcdf(self.now[repeated], (self.before + self.now)[repeated], share)
        return bool(chances.min(initial=0) + math.log(max(len(chances), 1)) < _IMPLAUSIBLE)

    def were_copied_after_the_split(self) -> bool:
        """Any split would have left some of so many repeated inputs in the new sample."""
        before, now = np.count_nonzero(self.before), np.count_nonzero(self.now)
        chance = np.sum(self.before > 1) * math.log(before / (before + now))
        return bool(self.now.max() == 1 and chance < _IMPLAUSIBLE)

    def are_too_alike(self) -> bool:
        """Independent samples divide each input's rows between them like coin tosses.

        Rows that are in both make those divisions too even.
        """
        before, now = self
        total = before + now
        if np.array_equal(before, now) and len(total) >= _DISTINCTIVE:
            return True
        share = before.sum() / total.sum()
        spread = share * (1 - share)
        if before.max() == now.max() == 1:
            return bool(np.sum(total == 2) * math.log(2 * spread) < _IMPLAUSIBLE)
        for part, chance in ((before, share), (now, 1 - share)):
            is_contained = (2 * part <= total).all()
            if is_contained and binom.logcdf(total // 2, total, chance).sum() < 2 * _IMPLAUSIBLE:
                return True
        chi_square = np.sum((before - share * total) ** 2 / (total * spread))
        variance = np.sum(2 + (1 - 6 * spread) / (total * spread))
        return bool(chi_square < len(total) - 1 - _DEVIATIONS * math.sqrt(max(variance, 1)))


@dataclass(frozen=True)
class Footprint:
    """Sorted, distinct fingerprints, as `Census` describes them.

    Attributes:
        counts: the number of rows for each of `inputs`.
        ungrouped: those of `inputs` that never came with a group id.
        tokens: those of `Census.taken` that are not of raw inputs.
        scales: for each data set added, the 10th and 90th percentile of its rows' magnitudes.
        columns: for each table added, the names of its columns.
        classes: about how many independent rows each class had.
    """

    inputs: np.ndarray
    counts: np.ndarray
    rounded: np.ndarray
    coarse: np.ndarray
    groups: np.ndarray
    ungrouped: np.ndarray
    unordered: np.ndarray
    tokens: np.ndarray
    layouts: tuple[str, ...] = ()
    scales: tuple[tuple[float, float], ...] = ()
    columns: tuple[tuple[str, ...], ...] = ()
    classes: dict[int, float] = field(default_factory=dict)

    @classmethod
    def empty(cls) -> "Footprint":
        nothing = np.empty(0, np.uint64)
        counts = np.empty(0, np.int64)
        return cls(nothing, counts, nothing, nothing, nothing, nothing, nothing, nothing)

    @classmethod
    def of(cls, census: Census) -> "Footprint":
        inputs, counts = np.unique(census.inputs, return_counts=True)
        nothing = inputs[:0]
        return cls(
            inputs=inputs,
            counts=counts,
            rounded=np.unique(census.rounded),
            coarse=np.unique(census.coarse),
            groups=nothing if census.group_keys is None else np.unique(census.group_keys),
            ungrouped=inputs if census.groups is None else nothing,
            unordered=np.unique(census.unordered),
            tokens=np.unique(census.taken[census.taken != census.inputs]),
            layouts=(census.layout,),
            scales=(_scale(census),),
            columns=(census.columns,) if census.columns else (),
            classes=census.class_counts(),
        )

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def has_repeats(self) -> bool:
        return self.rows > len(self.inputs)

    def merged(self, other: "Footprint", other_rows: bool = False) -> "Footprint":
        """Adding the same rows a second time changes nothing. With `other_rows`, counts add up."""
        is_same = all(map(np.array_equal, (self.inputs, self.counts), (other.inputs, other.counts)))
        combine = np.add if other_rows and not is_same else np.maximum
        inputs = np.union1d(self.inputs, other.inputs)
        counts = np.zeros(len(inputs), np.int64)
        for part in (self, other):
            combine.at(counts, np.searchsorted(inputs, part.inputs), part.counts)
        grouped = [np.setdiff1d(part.inputs, part.ungrouped, True) for part in (self, other)]
        return Footprint(
            inputs=inputs,
            counts=counts,
            rounded=np.union1d(self.rounded, other.rounded),
            coarse=np.union1d(self.coarse, other.coarse),
            groups=np.union1d(self.groups, other.groups),
            ungrouped=np.setdiff1d(inputs, np.concatenate(grouped)),
            unordered=np.union1d(self.unordered, other.unordered),
            tokens=np.union1d(self.tokens, other.tokens),
            layouts=tuple(sorted({*self.layouts, *other.layouts})),
            scales=tuple(sorted({*self.scales, *other.scales})),
            columns=tuple(sorted({*self.columns, *other.columns})),
            classes={
                label: float(combine(self.classes.get(label, 0), other.classes.get(label, 0)))
                for label in sorted({*self.classes, *other.classes})
            },
        )

    def to_parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        notes = {name: getattr(self, name) for name in _NOTES}
        return arrays, {**notes, "classes": list(self.classes.items())}

    @classmethod
    def from_parts(cls, read_array: Callable[[str], Any], notes: dict[str, Any]) -> "Footprint":
        arrays = {name: np.asarray(read_array(name)) for name in _ARRAYS}
        arrays["counts"] = arrays["counts"].astype(np.int64)
        return cls(
            **arrays,
            layouts=tuple(notes["layouts"]),
            scales=tuple((low, high) for low, high in notes["scales"]),
            columns=tuple(map(tuple, notes.get("columns", ()))),
            classes=dict(notes.get("classes", ())),
        )

    def problems(self, census: Census, duplicates: str, seen_by: str, remedy: str) -> list[str]:
        """Why `census` is not fresh. `seen_by` completes "rows that ..."."""
        if not self.rows:
            return []
        found = self._form_problems(census, seen_by) + self.column_problems(census, seen_by)
        same = self._same_inputs(census)
        shared_rows = f"{same.sum():,} of the {census.rows:,} rows have inputs that {seen_by}"
        if duplicates == COPIES:
            if same.any():
                found.append(f'{shared_rows}. {remedy} Pass `duplicates="copies"` to `split` too.')
        elif (excess := self._excess_over_chance(census, same)) > 0:
            found.append(f"{shared_rows}, which is more than natural repeats would give. {remedy}")
        elif excess < 0:
            found.append(
                f"The rows that {seen_by} have repeated inputs, and these share far fewer of them "
                f"than chance would give{', as if they were copies' * (duplicates == NATURAL)}. If "
                'they are copies that were kept on one side, pass `duplicates="copies"`. If new '
                "data repeat them too, split by row, as `split` does by default."
            )
        if reordered := self._reordered(census, same):
            found.append(
                f"{reordered:,} of the {census.rows:,} rows have the values of rows that "
                f"{seen_by}, in another order or with other padding. {remedy}"
            )
        if census.groups is not None and census.group_keys is not None:
            # Stored files of format 2 hold the ids as they were spelt.
            is_shared = np.isin([census.group_keys, census.groups], self.groups).any(axis=0)
            if shared := len(np.unique(census.groups[is_shared])):
                found.append(
                    f"{shared:,} of the ids in `groups` are of groups that {seen_by}. {remedy}"
                )
        elif len(self.groups):
            found.append(
                f"The rows that {seen_by} came in groups, and these have none. Pass `groups=`."
            )
        return found

    def has_seen(self, census: Census) -> np.ndarray:
        """For each row, whether its input or its tokens are among these."""
        if not self.rows:
            return np.zeros(census.rows, bool)
        return self._same_inputs(census) | np.isin(census.taken, self.tokens)

    def column_problems(self, census: Census, seen_by: str) -> list[str]:
        whose = f"the table that {seen_by}"
        problems = (column_problem(census.columns, names, whose) for names in self.columns)
        return [problem for problem in problems if problem][:1]

    def _same_inputs(self, census: Census) -> np.ndarray:
        same = np.isin(census.inputs, self.inputs)
        for ours, theirs in ((self.rounded, census.rounded), (self.coarse, census.coarse)):
            near = np.isin(theirs, ours)
            was_cast = np.array_equal(census.inputs, theirs) or np.array_equal(self.inputs, ours)
            expected = self._chance_meetings(ours, theirs, census)
            met = len(np.unique(census.inputs[near & ~same]))
            if met > expected + (2 if was_cast else 6) * math.sqrt(expected):
                same |= near
        return same

    def _reordered(self, census: Census, same: np.ndarray) -> int:
        near = np.isin(census.unordered, self.unordered) & ~same
        expected = self._chance_meetings(self.unordered, census.unordered, census)
        met = len(np.unique(census.inputs[near]))
        is_beyond_chance = met > expected + 6 * math.sqrt(expected) + _FEWEST_REORDERED
        return int(near.sum()) if is_beyond_chance else 0

    def _chance_meetings(self, ours: np.ndarray, theirs: np.ndarray, census: Census) -> float:
        """Under a coarser fingerprint, inputs meet across two sets about as often as within one."""
        distinct = len(np.unique(census.inputs))
        collisions = len(self.inputs) - len(ours) + 1
        return 2 * max(
            collisions * distinct / len(self.inputs),
            (distinct - len(np.unique(theirs))) * len(self.inputs) / distinct,
        )

    def _form_problems(self, census: Census, seen_by: str) -> list[str]:
        remedy = "Give all rows in the form that the model takes, so that they can be compared."
        others = [layout for layout in self.layouts if layout != census.layout]
        if others:
            return [
                f"`x` is {census.layout}, but the rows that {seen_by} were {others[0]}. {remedy}"
            ]
        low, high = _scale(census)
        return [
            f"`x` has values up to about {high:.3g}, but the rows that {seen_by} had values up to "
            f"about {other_high:.3g}. One of them seems to have been rescaled. {remedy}"
            for other_low, other_high in self.scales
            if low > _RESCALED * other_high > 0 or other_low > _RESCALED * high > 0
        ][:1]

    def _excess_over_chance(self, census: Census, same: np.ndarray) -> int:
        """1 if more rows are the `same` than chance explains, -1 if fewer are, and otherwise 0."""
        # The share of rows that chance would repeat (Good-Turing), and how far that may be off.
        expected = 1 - np.sum(self.counts == 1) / self.rows
        before = len(self.groups) or self.rows
        now = int(census.declared_units().max()) + 1
        slack = 6 * math.sqrt(expected * (1 - expected) * (4 / before + 1 / now))
        slack += 10 * (1 / before + 1 / now)
        counts = Counts.of(self.inputs, self.counts, census.inputs)
        if same.any() and (same.mean() > expected + slack or counts.are_too_alike()):
            return 1
        keeps_repeats = census.groups is not None  # A group keeps its own on one side.
        if keeps_repeats or not self.has_repeats or counts.were_copied_after_the_split():
            return 0
        return -1 if same.mean() < expected - slack or counts.lack_a_common_input() else 0


def declared_sets(data: Any, form: InputForm, argument: str) -> list[Given]:
    """One data set, or each of a list of them."""
    is_a_list_of_sets = isinstance(data, list) and bool(data) and all(map(_is_set, data))
    if not (is_a_list_of_sets or _is_set(data)):
        if form.is_language_model:
            return [Given.of(data)]
        raise ValueError(
            f"`{argument}` must be `(x, y)`, `(x, y, groups)`, a dataset, or a list of those. "
            f"Received: an object of type {type(data).__name__}"
        )
    sets = data if is_a_list_of_sets else [data]
    return [Given.of(*each) if isinstance(each, tuple) else Given(each) for each in sets]


def read_declared(data: Any, form: InputForm, argument: str) -> list[Census]:
    """Counts each of the `declared_sets`."""
    if isinstance(data, Rows):
        return [data.census]
    found = []
    for given in declared_sets(data, form, argument):
        with naming(argument):
            source = open_source(given.x, given.y, form, needs_labels=False)
            found.append(take_census(source, no_labels, given.groups))
    if len({census.groups is None for census in found}) > 1:
        raise ValueError(f"Only some sets in `{argument}` have groups. Give them to all.")
    return found


def footprint_of(sets: Sequence[Census]) -> Footprint:
    footprint = Footprint.empty()
    for census in sets:
        footprint = footprint.merged(Footprint.of(census), other_rows=True)
    return footprint


def _scale(census: Census) -> tuple[float, float]:
    low, high = np.percentile(np.nan_to_num(census.magnitudes), [10, 90])
    return float(low), float(high)


def _is_set(data: Any) -> bool:
    return is_dataset(data) or (isinstance(data, tuple) and len(data) in (2, 3))
