"""The audit that every guarantee goes through."""

from dataclasses import dataclass, replace

import numpy as np

from keras_pacbayes.certificates.scope import (
    COPIES,
    EVENLY_COPIED,
    OWN_PREVALENCE,
    Scope,
    declared_unseen,
)
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.guarantees.measuring import Effort, Meter
from keras_pacbayes.guarantees.predictor import History, Predictor, Role
from keras_pacbayes.guarantees.reading import Declared, Reading, Sample, read_sample
from keras_pacbayes.guarantees.row_checks import (
    Seen,
    class_shift,
    has_classes,
    overlap_problems,
    prevalence_problem,
    repeat_cautions,
    seen_rows,
    too_few_problems,
    with_seen,
)
from keras_pacbayes.losses.binding.model_loss import ModelLoss


@dataclass(frozen=True)
class Audit:
    """A predictor and rows in which an audit found no problem.

    Attributes:
        scope: which data a bound on them speaks of.
        checks: what was checked, in words.
        assumptions: what could not be, of the model.
        attempts: how many results this one may be picked from. Every bound pays for them.
        candidates: how many networks the rows may have picked this one from.
    """

    predictor: Predictor
    rows: Rows
    loss: ModelLoss | None
    role: Role
    scope: Scope
    checks: list[str]
    assumptions: list[str]
    attempts: int
    candidates: int

    def meter(self, effort: Effort | None = None) -> Meter:
        assert self.loss is not None
        return self.predictor.meter(self.rows, self.loss, effort or Effort())

    def joined(self, other: "Audit") -> "Audit":
        """For a statement that also rests on another audit of the same rows."""
        is_same = other.predictor is self.predictor
        whose = "" if is_same else "For the other model: "
        checks = [whose + text for text in other.checks if text not in self.checks]
        return replace(
            self,
            scope=self.scope.joined(other.scope),
            checks=[*self.checks, *checks],
            attempts=self.attempts * (1 if is_same else other.predictor.history.attempts),
            candidates=self.candidates * (1 if is_same else other.candidates),
            rows=replace(self.rows, seen=_seen_by_either(self.rows, other.rows)),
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
    history, (rows, loss, training) = predictor.history, sample
    review = predictor.review(rows, loss, role, training is not None)
    seen = seen_rows(history, role, training or (), certified)
    knows_training = training is not None or role is not Role.HELD_OUT or history.is_whole
    rows = with_seen(rows, seen)

    problems = [*review.problems, *overlap_problems(rows, loss, seen, knows_training)]
    problems += _record_problems(history, role, rows.census, seen)
    if not (knows_training or declared.held_out or history.is_vouched_for):
        problems.append(_training_is_unknown(history, declared.subject))
    earlier = [each.rows for each in seen] + [history.used_rows] * (role is Role.PAC_BAYES)
    shift = class_shift(rows, earlier) if has_classes(loss) and not by_class else None
    if shift and declared.prevalence != "rows":
        problems.append(prevalence_problem(shift, rows, declared.prevalence))
    if role is Role.PAC_BAYES and not problems:
        problems += too_few_problems(rows)
    if problems:
        raise CertificationError(list(dict.fromkeys(problems)))

    has_repeats = rows.has_repeats or any(each.rows.has_repeats for each in seen)
    provisos = (
        *_vouched_for(history, declared, knows_training),
        *([COPIES] if has_repeats and rows.duplicates == "copies" else []),
        *([EVENLY_COPIED] if rows.has_repeats else []),
        *([OWN_PREVALENCE] if shift else []),
        *review.provisos,
    )
    not_checked = [*review.not_checked]
    if not (knows_training or history.is_vouched_for):
        not_checked.append(
            "Whether the model trained on these rows. The user declares that it did not."
        )
    return Audit(
        predictor=predictor,
        rows=rows,
        loss=loss,
        role=role,
        scope=Scope(provisos=provisos, cautions=tuple(repeat_cautions(rows))),
        checks=[*(_compared(each, rows) for each in seen), *review.checks],
        assumptions=[*review.assumptions, *(f"Not checked: {text}" for text in not_checked)],
        attempts=int(declared.attempts) * history.attempts,
        candidates=history.candidates,
    )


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


def _record_problems(history: History, role: Role, census: Census, seen: list[Seen]) -> list[str]:
    problems = []
    if role is not Role.HELD_OUT:
        used = "the posterior was trained or certified on"
        problems += history.used_rows.column_problems(census, used)
    is_named = any(len(each.rows.groups) for each in seen)
    if census.groups is None and history.needs_groups and not is_named:
        problems.append(
            "The rows that the model was trained or certified on came in groups, and these have "
            "none. Pass `groups=`."
        )
    return problems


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


def _vouched_for(history: History, declared: Declared, knows_training: bool) -> list[str]:
    """What the user declared the model not to have seen, for the statement."""
    if not knows_training:
        return [declared_unseen(declared.subject, declared.rows)]
    if history.source == "pretrained":
        return [declared_unseen("the pretrained network", declared.rows)]
    return []


def _compared(seen: Seen, rows: Rows) -> str:
    shared = seen.rows.has_seen(rows.census).sum()
    found = f"{shared:,} have the same input as one" if shared else "none is an exact copy of one"
    return f"The rows were compared with the {seen.rows.rows:,} that {seen.by}, and {found}."


def _seen_by_either(rows: Rows, other: Rows) -> np.ndarray:
    """Two models may take the same rows as different tokens."""
    if not len(other.seen):
        return rows.seen
    return np.union1d(rows.seen, rows.census.taken[np.isin(other.census.taken, other.seen)])
