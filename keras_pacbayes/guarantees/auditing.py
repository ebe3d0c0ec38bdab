"""The audit of every guarantee: whether rows are new, independent and like new data.

For repeated inputs that were declared neither copies nor chance, a bound is the larger of two: one
on all rows, and one on the inputs that training did not see, once each. Some cases remain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certificates import evidence
from keras_pacbayes.data import nests
from keras_pacbayes.data.census import (
    NO_CLASS,
    UNKNOWN,
    Census,
    Shift,
    effective_counts,
    largest_shift,
)
from keras_pacbayes.data.footprint import Footprint, footprint_of
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.guarantees.predictor import Effort, History, Meter, Predictor, Role, Route
from keras_pacbayes.guarantees.reading import Declared, Reading, Sample, read_sample
from keras_pacbayes.losses.model_loss import ModelLoss

_SET_ASIDE = "Use rows that were set aside before any training."
_SECOND_PART = "Certify only the second part of `split`, and train the prior only on the first."
_USED = "the posterior was trained or certified on"

_FEWEST_NEW = 20
# Fewer repeated inputs than these leave too few copies in training to move a bound.
_FEW_REPEATED, _FEW_REPEATED_SHARE = 3, 0.01
_CONFLICTING_SHARE = 0.05
_MOST_COLUMNS = 32
_NO_GROUPS = (
    "The rows that the model was trained or certified on came in groups, and these have none. Pass "
    "`groups=`."
)
_UNPAID_SCALER = (
    "The model's `Normalization` was adapted on rows that were not recorded, and only a PAC-Bayes "
    "bound pays for that. If `adapt` saw none of these rows, declare it with `held_out=True`."
)
_VOUCHED_FOR = "Whether the model trained on these rows. The user declares that it did not."
_DECLARE = (
    'If identical inputs are independent examples, which new data repeat too, pass `duplicates="'
    'natural"`. If they are copies, pass `duplicates="copies"` here and to `split`, which then '
    "keeps them on one side."
)


@dataclass(frozen=True, kw_only=True)
class Audit(Sample):
    """A sample in which an audit for a predictor found no problem.

    Attributes:
        scope: which data a bound on them speaks of.
        checks: what was checked, in words.
        assumptions: what could not be, of the model.
        attempts: how many results this one may be picked from. Every bound pays for them.
        candidates: how many networks the rows may have picked this one from.
    """

    predictor: Predictor
    role: Role
    scope: evidence.Scope
    checks: list[str]
    assumptions: list[str]
    attempts: int
    candidates: int

    def meter(self, effort: Effort | None = None) -> Meter:
        return self.predictor.meter(self.rows, self.loss, effort or Effort())

    def joined(self, other: "Audit") -> "Audit":
        """For a statement that also rests on another audit of the same rows."""
        is_same, rows = other.predictor is self.predictor, self.rows
        whose = "" if is_same else "For the other model: "
        if len(other.rows.seen):  # Two models may take the same rows as different tokens.
            theirs = rows.census.taken[np.isin(other.rows.census.taken, other.rows.seen)]
            rows = replace(rows, seen=np.union1d(rows.seen, theirs))
        return replace(
            self,
            rows=rows,
            scope=self.scope.joined(other.scope),
            checks=self.checks + [whose + text for text in other.checks if text not in self.checks],
            attempts=self.attempts * (1 if is_same else other.predictor.history.attempts),
            candidates=self.candidates * (1 if is_same else other.candidates),
        )


def check(
    predictor: Predictor,
    sample: Sample,
    declared: Declared,
    role: Role = Role.HELD_OUT,
    certified: Census | None = None,
    by_class: bool = False,
) -> Audit:
    """The audit, or a refusal that lists every problem.

    Args:
        certified: other rows that the same call certifies on.
        by_class: whether all that is asked holds whatever the classes' frequencies are.
    """
    history, loss, has_trained_on = predictor.history, sample.scoring, sample.training is not None
    review = predictor.review(sample.rows, loss, role, has_trained_on)
    seen = _seen_rows(history, role, sample.training or (), certified)
    rows = with_seen(sample.rows, seen)
    knows_training = has_trained_on or role is not Role.HELD_OUT or history.is_whole
    must_vouch = not (knows_training or history.is_vouched_for)

    problems = [*review.problems, *overlap_problems(rows, loss, seen, knows_training)]
    if role is not Role.HELD_OUT:
        problems += history.used_rows.column_problems(rows.census, _USED)
    is_named = any(len(each.rows.groups) for each in seen)
    if rows.census.groups is None and history.needs_groups and not is_named:
        problems.append(_NO_GROUPS)
    if must_vouch and not declared.held_out:
        problems.append(_training_is_unknown(history, declared.subject))
    has_unpaid_scaler = history.has_paid_scaler and role is not Role.PAC_BAYES
    if has_unpaid_scaler and not declared.held_out:
        problems.append(_UNPAID_SCALER)
    earlier = [each.rows for each in seen] + [history.used_rows] * (role is Role.PAC_BAYES)
    shift = class_shift(rows, earlier) if _has_classes(loss) and not by_class else None
    if shift and declared.prevalence != "rows":
        problems.append(_prevalence_problem(shift, rows, declared.prevalence))
    if role is Role.PAC_BAYES and not problems:
        problems += too_few_problems(rows)
    if problems:
        raise CertificationError(list(dict.fromkeys(problems)))

    repeats, provisos = _scope_of_repeats(rows, seen), []
    if not knows_training or history.source == "pretrained":
        subject = "the pretrained network" if knows_training else declared.subject
        provisos.append(evidence.declared_unseen(subject, declared.rows))
    if has_unpaid_scaler:
        provisos.append(
            f"its scaler was adapted on none of {declared.rows} (declared, not checked)"
        )
    provisos += [*repeats.provisos, *([evidence.OWN_PREVALENCE] if shift else []), *review.provisos]
    not_checked = [*review.not_checked, *([_VOUCHED_FOR] if must_vouch else [])]
    return Audit(
        rows=rows,
        scoring=loss,
        predictor=predictor,
        role=role,
        scope=replace(repeats, provisos=provisos),
        checks=[*(each.compared(rows.census) for each in seen), *review.checks],
        assumptions=[*review.assumptions, *(f"Not checked: {text}" for text in not_checked)],
        attempts=int(declared.attempts) * history.attempts,
        candidates=history.candidates,
    )


def check_route(
    predictor: Predictor, sample: Sample, declared: Declared, route: Route, by_class: bool
) -> Audit:
    audit = check(predictor, sample, declared, route.role, by_class=by_class)
    if not (route.is_held_out and route.role is Role.PAC_BAYES) or declared.trained_on is None:
        return audit
    # That role allows training on the rows, and this route does not.
    return audit.joined(check(predictor, sample, declared, Role.HELD_FROM_PRIOR, by_class=by_class))


def audit_unlabelled(
    predictor: Predictor,
    given: Given,
    reading: Reading,
    declared: Declared,
    certified: Census | None = None,
) -> Audit:
    """For an argument `unlabelled`. The `certified` rows may not recur in it."""
    with naming("unlabelled"):
        sample = read_sample(predictor, given, reading, declared, unlabelled="unlabelled")
        return check(predictor, sample, declared, certified=certified)


class Seen(NamedTuple):
    """Rows that must not come again. `by` completes "rows that ..."."""

    rows: Footprint
    by: str
    remedy: str

    def problems(self, census: Census, duplicates: str) -> list[str]:
        found = self.rows.problems(census, duplicates, self.by, self.remedy)
        if census.groups is not None and len(self.rows.ungrouped):
            found.append(
                f"{len(self.rows.ungrouped):,} of the inputs that {self.by} have no group id, so a "
                "shared group could not be detected. Declare those rows with their ids: as "
                "`prior_data=(x, y, groups)` when the prior is made, or else as "
                "`trained_on=(x, y, groups)`."
            )
        return found

    def compared(self, census: Census) -> str:
        count = self.rows.has_seen(census).sum()
        same = f"{count:,} have the same input as one" if count else "none is an exact copy of one"
        return f"The rows were compared with the {self.rows.rows:,} that {self.by}, and {same}."


def with_seen(rows: Rows, seen: Sequence[Seen]) -> Rows:
    taken = [rows.census.taken[each.rows.has_seen(rows.census)] for each in seen]
    return replace(rows, seen=np.unique(np.concatenate([rows.census.taken[:0], *taken])))


def overlap_problems(
    rows: Rows, loss: ModelLoss | None, seen: Sequence[Seen], knows_training: bool
) -> list[str]:
    """For rows that are `with_seen`. A plain leak makes the questions about repeats moot."""
    leaks = [text for each in seen for text in each.problems(rows.census, rows.duplicates)]
    return leaks or _repeat_problems(rows, knows_training, _has_classes(loss))


def too_few_problems(rows: Rows) -> list[str]:
    if rows.n >= MINIMUM_ROWS:
        return []
    return [
        f"The {rows.census.rows:,} rows count as {rows.n} independent {rows.unit}s, and the bound "
        f"is proved from {MINIMUM_ROWS} on. Add data. If identical inputs are independent "
        'examples, pass `duplicates="natural"`.'
    ]


def class_shift(rows: Rows, earlier: Sequence[Footprint]) -> Shift | None:
    counts = rows.census.class_counts()
    return next(filter(None, (largest_shift(each.classes, counts) for each in earlier)), None)


def _seen_rows(
    history: History, role: Role, trained_on: Sequence[Census], certified: Census | None
) -> list[Seen]:
    """All that is known of the rows that may not be among those in this role."""
    known = [*trained_on, *([certified] if certified else [])]
    remedy = _SET_ASIDE if role is Role.HELD_OUT else _SECOND_PART
    by = "the network trained on" if history.is_one_network else "the prior saw"
    found = [Seen(_with_groups(history.prior_rows, known), by, remedy)]
    if role is Role.HELD_OUT:
        used = _with_groups(history.used_rows, known)
        by = "the model was certified on" if history.is_one_network else _USED
        found.append(Seen(used, by, _SET_ASIDE))
    if role is not Role.PAC_BAYES:
        found.append(Seen(footprint_of(trained_on), "are in `trained_on`", _SET_ASIDE))
    if certified:
        found.append(Seen(Footprint.of(certified), "are being certified", _SET_ASIDE))
    return [each for each in found if each.rows.rows]


def _with_groups(rows: Footprint, known: Sequence[Census]) -> Footprint:
    """`fit` records no groups, so declared rows supply those."""
    for census in known:
        named = np.isin(census.inputs, rows.ungrouped)
        if census.groups is not None and named.any():
            rows = rows.merged(Footprint.of(census.subset(named)))
    return rows


def _repeat_problems(rows: Rows, knows_training: bool, by_class: bool) -> list[str]:
    """`knows_training`: whether `rows.seen` covers all that the model has seen."""
    every = rows.readings[-1].n
    if rows.n < min(_FEWEST_NEW, every / 2) and (rows.duplicates == UNKNOWN or not rows.n):
        units = "groups" if rows.unit == "group" else "rows"
        return [
            f"Only {rows.n:,} of the {every:,} {units} are left if inputs that are identical, or "
            "have the same tokens, count once, and those seen in training not at all. Use rows "
            f"that were set aside before any training. {_DECLARE}"
        ]
    if rows.duplicates != UNKNOWN or not rows.has_repeats:
        return []
    if by_class and (shift := _class_of_the_repeats(rows)):
        return [
            f"Class {rows.class_name(shift.label)} makes up {shift.now:.0%} of the inputs that "
            f"repeat most, and {shift.before:.0%} of the others. If it was oversampled, pass the "
            f"rows as they were before that, and oversample only in training. {_DECLARE}"
        ]
    if not knows_training and (count := _repeats_that_may_be_split_copies(rows)):
        return [
            f"{count:,} inputs occur more than once, so the model may have trained on copies of "
            "these rows. Pass its training rows as `trained_on=`, which settles that. "
            f"{_DECLARE}"
        ]
    return []


def _class_of_the_repeats(rows: Rows) -> Shift | None:
    """Compares the inputs that occur more than 1, 2, 4, ... times with the rest."""
    census = rows.census
    if (census.classes == NO_CLASS).any():
        return None
    _, first, counts = np.unique(census.inputs, return_index=True, return_counts=True)
    counts += np.isin(census.taken[first], rows.seen)
    classes, units = census.classes[first], census.declared_units()[first]
    for most in 2 ** np.arange(int(counts.max() - 1).bit_length()):
        sides = (counts <= most, counts > most)
        shares = (effective_counts(classes[s], units[s]) for s in sides if s.any())
        if all(map(np.any, sides)) and (shift := largest_shift(*shares)):
            return shift
    return None


def _repeats_that_may_be_split_copies(rows: Rows) -> int:
    """The number of repeated inputs, or 0 if they show that they are something else."""
    census = rows.census
    # Rows of one group stay together, so only repeats between groups can have been split.
    pairs = np.unique(np.stack([census.taken, census.declared_units().astype(np.uint64)]), axis=1)
    inputs, counts = np.unique(pairs[0], return_counts=True)
    repeated = int(np.sum(counts > 1))
    if repeated <= max(_FEW_REPEATED, _FEW_REPEATED_SHARE * len(inputs)):
        return 0
    if counts.min() == counts.max():  # A split by row would have left uneven numbers.
        return 0
    leaves = nests.flatten(census.probes[0].x)
    is_one_text = len(leaves) == 1 and leaves[0].dtype.kind in "OSU" and leaves[0][:1].size == 1
    if is_one_text or sum(leaf[:1].size for leaf in leaves) > _MOST_COLUMNS:
        return repeated  # Texts and images are often labelled several times.
    # In a table, copies share their label.
    labelled = np.unique(np.stack([census.inputs, census.keys]), axis=1)
    conflicting = np.sum(np.unique(labelled[0], return_counts=True)[1] > 1)
    return 0 if conflicting > max(1, _CONFLICTING_SHARE * repeated) else repeated


def _has_classes(loss: ModelLoss | None) -> bool:
    """Whole numbers may also be counts to predict."""
    return loss is not None and all(part.loss.reads_probabilities for part in loss.parts())


def _prevalence_problem(shift: Shift, rows: Rows, prevalence: str | None) -> str:
    found = (
        f"The class frequencies differ far beyond chance: class {rows.class_name(shift.label)} "
        f"makes up {shift.before:.1%} of the training rows, but {shift.now:.1%} of these. The "
        "error rate, precision and their like depend on that."
    )
    remedy = (
        "certify rows that were sampled as new data come, or only metrics that do not depend on "
        "it: sensitivity, balanced accuracy and, for two classes, specificity and AUC."
    )
    if prevalence == "training":
        return f"{found} Since new data are like the training rows, {remedy}"
    return (
        f'{found} If new data are like these rows, pass `prevalence="rows"`. If they are like the '
        f"training rows, {remedy}"
    )


def _training_is_unknown(history: History, subject: str) -> str:
    why = f"Nothing records all the rows that {subject} has seen, and a bound on those is false."
    if history.is_stochastic:
        why = (
            "The posterior was trained on a dataset, in a custom loop or in another model, or its "
            "weights were set, so its rows were not recorded."
        )
    return (
        f"{why} Pass its training rows as `trained_on=`, to have these checked against them. Or "
        "pass `held_out=True`, to declare that these had no part in its training, tuning or choice."
    )


def _scope_of_repeats(rows: Rows, seen: Sequence[Seen]) -> evidence.Scope:
    """Its caution says why a bound is wider than the number of rows suggests."""
    has_repeats = rows.has_repeats or any(each.rows.has_repeats for each in seen)
    provisos = [evidence.COPIES] if has_repeats and rows.duplicates == "copies" else []
    provisos += [evidence.EVENLY_COPIED] if rows.has_repeats else []
    if rows.duplicates != UNKNOWN or 2 * rows.n > rows.readings[-1].n:
        return evidence.Scope(provisos=provisos)
    caution = (
        f"The repeated inputs may be copies, so the bound also had to hold on the {rows.n:,} "
        f'{rows.unit}s that are new. If they are independent examples, `duplicates="natural"` is '
        "tighter."
    )
    return evidence.Scope(provisos=provisos, cautions=[caution])
