"""`audit`, and the `Auditor` that every guarantee goes through."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.auditing import assumptions, freshness, label_checks, weight_checks
from keras_pacbayes.auditing.behaviour import artefact_problems, behaviour_problems
from keras_pacbayes.auditing.deployed import deployment_problems
from keras_pacbayes.auditing.freshness import Declared, Role, Seen
from keras_pacbayes.auditing.padding_checks import PaddingFindings, check_padding
from keras_pacbayes.auditing.preprocessor_checks import preprocessor_problems, preprocessor_provisos
from keras_pacbayes.auditing.reading import Reading, read_labelled, read_unlabelled, spare_columns
from keras_pacbayes.auditing.repeated_inputs import repeat_cautions, repeat_problems
from keras_pacbayes.auditing.scope import (
    COPIES,
    EVENLY_COPIED,
    OWN_PREVALENCE,
    Scope,
    declared_unseen,
)
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.conversion.requirements import check_preprocessor, reject_unadapted
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.declared import declared_sets, read_declared
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.identifiers import refuse_shared_sources
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.models.any_model import (
    attempts_of,
    digest_of,
    form_of,
    network_of,
    record_of,
    require_stochastic,
    usage_of,
)
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.artefacts.tflite import TFLiteFile
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.adapting.adapted import Adapted
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.reference import Assignments
from keras_pacbayes.network.usage import Usage, trace_usage
from keras_pacbayes.predictors.gibbs import predictor_of

_PADDED_BY_BATCH = (
    "The batches are padded to different lengths, and whether that changes a row's result cannot "
    "be checked outside Keras. Pad all rows to one fixed length, or pass batches of one row."
)


@dataclass(frozen=True)
class Audit:
    """A model and rows in which an audit found no problem.

    Attributes:
        usage: how the network runs on the rows.
        scope: which data a bound on them speaks of.
        checks: what was checked, in words.
        not_checked: what could not be, as assumptions.
        attempts: how many certificates the model was already picked from. Every bound pays.
    """

    model: keras.Model
    rows: Rows
    role: Role
    usage: Usage
    scope: Scope
    checks: list[str]
    not_checked: list[str]
    attempts: int

    @cached_property
    def digest(self) -> str:
        return digest_of(self.model)

    def joined(self, other: "Audit") -> "Audit":
        """For a statement that also rests on another audit of the same rows."""
        whose = "" if other.model is self.model else "For the other model: "
        checks = [whose + text for text in other.checks if text not in self.checks]
        return replace(
            self,
            scope=self.scope.joined(other.scope),
            checks=[*self.checks, *checks],
            attempts=self.attempts * (1 if other.model is self.model else other.attempts),
            rows=replace(self.rows, seen=_seen_by_either(self.rows, other.rows)),
        )


def audit(
    model: StochasticModel,
    x: Any = None,
    y: Any = None,
    *,
    loss: Any = "zero_one",
    groups: Any = None,
    duplicates: str | None = None,
    from_logits: bool | None = None,
    trained_on: Any = None,
    prevalence: str | None = None,
) -> None:
    """Runs the checks of `certify` without computing a bound, so that they can precede training.

    Without `x`, the model is checked on made-up inputs and the rows are not checked.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`.
        y: as for `certify`.
        loss: as for `certify`.
        groups: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `certify`.
        trained_on: as for `certify`.
        prevalence: as for `certify`.

    Raises:
        CertificationError: listing every problem found.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> audit(kpb.make_stochastic(net, prior_source="untrained"))
    """
    declared = Declared(trained_on, prevalence=prevalence)
    auditor = Auditor(require_stochastic(model, "audit"), Role.PAC_BAYES, declared)
    if x is not None:
        reading = Reading(loss, duplicates, from_logits)
        auditor.check(*auditor.read_labelled(Given.of(x, y, groups), reading))
    elif problems := auditor.problems_without_rows():
        raise CertificationError(problems)


class Auditor:
    """Admits rows for a guarantee about `model`, or lists all that stands in its way."""

    def __init__(self, model: keras.Model, role: Role, declared: Declared | None = None) -> None:
        self._model, self._role, self._declared = model, role, declared or Declared()
        self._declared.check()
        self._network = network_of(model)
        check_preprocessor(self._network)
        reject_unadapted(self._network)
        self._weight_problems = self._find_weight_problems()

    def read_labelled(self, given: Given, reading: Reading) -> tuple[Rows, ModelLoss]:
        reading = reading._replace(duplicates=self._duplicates(reading.duplicates))
        with self._listing_other_problems():
            rows, loss = read_labelled(self._model, given, reading)
            # Of rows that passed together, a part may have a single one at a true limit.
            is_new = not isinstance(given.x, Rows)
            if is_new and (problems := label_checks.range_problems(rows, loss, self._trained_on())):
                raise CertificationError(problems)
        return rows, loss

    def read_unlabelled(self, given: Given, duplicates: str | None, argument: str = "x") -> Rows:
        with self._listing_other_problems():
            return read_unlabelled(self._model, given, self._duplicates(duplicates), argument)

    def check(
        self,
        rows: Rows,
        loss: ModelLoss | None = None,
        certified: Census | None = None,
        by_class: bool = False,
    ) -> Audit:
        """The audit, or a refusal.

        Args:
            certified: other rows that the same call certifies on.
            by_class: whether all that is asked holds whatever the classes' frequencies are.
        """
        model, role, declared = self._model, self._role, self._declared
        usage = usage_of(model, rows.probe.x)
        problems, padding = self._running_problems(rows, loss, usage)

        seen = freshness.seen_rows(model, role, self._read_trained_on(rows), certified)
        knows_training = freshness.knows_training(model, role, declared)
        rows = with_seen(rows, seen)
        problems += overlap_problems(rows, loss, seen, knows_training)
        problems += freshness.record_problems(model, role, rows.census, declared, seen)

        matters = label_checks.has_classes(loss) and not by_class
        earlier = [each.rows for each in seen] + _rows_of_the_posterior(model, role)
        shift = label_checks.class_shift(rows, earlier) if matters else None
        if shift and declared.prevalence != "rows":
            problems.append(label_checks.prevalence_problem(shift, rows, declared.prevalence))
        if role is Role.PAC_BAYES and not problems:
            problems += too_few_problems(rows)
        if isinstance(model, StochasticModel) and loss:
            problems += weight_checks.untrained_problems(model, rows, loss, usage)
        if problems := self._weight_problems + problems:
            raise CertificationError(list(dict.fromkeys(problems)))

        has_repeats = rows.has_repeats or any(each.rows.has_repeats for each in seen)
        provisos = (
            *self._vouched_for(knows_training),
            *([COPIES] if has_repeats and rows.duplicates == "copies" else []),
            *([EVENLY_COPIED] if rows.has_repeats else []),
            *([OWN_PREVALENCE] if shift else []),
            *weight_checks.adapting_provisos(model),
            *padding.provisos,
            *preprocessor_provisos(rows),
        )
        return Audit(
            model=model,
            rows=rows,
            role=role,
            usage=usage,
            scope=Scope(provisos=provisos, cautions=tuple(repeat_cautions(rows))),
            checks=assumptions.checks_made(model, role, seen, rows),
            not_checked=assumptions.checks_left_out(model, knows_training),
            attempts=attempts_of(model),
        )

    def problems_without_rows(self) -> list[str]:
        if isinstance(self._model, Artefact) or (inputs := made_up_inputs(self._network)) is None:
            return self._weight_problems
        draw, usage = (
            predictor_of(self._model).probing_weights(),
            trace_usage(self._network, inputs),
        )
        return self._weight_problems + self._behaviour_problems(draw, inputs, usage)

    def _duplicates(self, given: str | None) -> str | None:
        """What `fit_and_certify` was told need not be said again."""
        is_stochastic = isinstance(self._model, StochasticModel)
        return self._model.record.facts.duplicates if given is None and is_stochastic else given

    def _trained_on(self) -> list[Given]:
        """As the user gave them."""
        data = self._declared.trained_on
        if data is None or isinstance(data, Rows):
            return []
        return declared_sets(data, form_of(self._model), "trained_on")

    def _read_trained_on(self, rows: Rows) -> list[Census]:
        if self._declared.trained_on is None:
            return []
        model, trained_on = self._model, self._declared.trained_on
        form = replace(form_of(model), classes=rows.source.form.classes)
        found = read_declared(trained_on, form, "trained_on")
        if self._role is not Role.PAC_BAYES and rows.census.groups is None:
            for given in self._trained_on():
                ours, theirs = (spare_columns(model, x) for x in (rows.given.x, given.x))
                refuse_shared_sources(ours, theirs)
        return found

    def _vouched_for(self, knows_training: bool) -> list[str]:
        """What the user declared the model not to have seen, for the statement."""
        record = record_of(self._model)
        if not knows_training:
            return [declared_unseen(self._declared.subject, self._declared.rows)]
        if record and record.facts.source == "pretrained":
            return [declared_unseen("the pretrained network", self._declared.rows)]
        return []

    @contextlib.contextmanager
    def _listing_other_problems(self) -> Iterator[None]:
        try:
            yield
        except CertificationError as error:
            raise CertificationError([*self.problems_without_rows(), *error.problems]) from None

    def _find_weight_problems(self) -> list[str]:
        if not isinstance(self._model, StochasticModel):
            return []
        problems = weight_checks.unused_preprocessor_problems(self._model)
        if self._role is not Role.HELD_OUT:
            return problems + weight_checks.weight_problems(self._model)
        problems += weight_checks.non_finite_problems(self._model)
        if self._declared.trained_on is None and weight_checks.changed_parts(self._model):
            problems.append(
                "A frozen weight or the prior changed after `make_stochastic`, on rows that were "
                "not recorded. Pass them as `trained_on=`, to show that these are fresh."
            )
        return problems

    def _running_problems(
        self, rows: Rows, loss: ModelLoss | None, usage: Usage
    ) -> tuple[list[str], PaddingFindings]:
        """What shows when the model runs on some of the rows."""
        model, padding = self._model, PaddingFindings()
        block = next(rows.blocks(usage.independent_batch_size()))[0].x
        if isinstance(model, Artefact):
            if not rows.census.one_shape and rows.source.has_batch_mates:
                return [_PADDED_BY_BATCH], padding
            problems = artefact_problems(model, rows.probe.x, block)
            if isinstance(model, TFLiteFile):
                misread, provisos = model.review(rows.probe.x, (c.x for c, _ in rows.chunks()))
                return problems + misread, PaddingFindings(provisos=tuple(provisos))
            return problems, padding
        draw = predictor_of(model).probing_weights()
        problems = self._behaviour_problems(draw, rows.probe.x, usage, block)
        problems += preprocessor_problems(self._network, rows)
        # Only a function of the row alone can be compared between two runs.
        if not (problems or usage.written):
            padding = check_padding(self._network, draw, rows, loss)
            problems += [*padding.problems, *deployment_problems(model, draw, rows)]
        return problems, padding

    def _behaviour_problems(
        self, draw: Assignments, inputs: Nest, usage: Usage, block: Nest = None
    ) -> list[str]:
        problems = behaviour_problems(self._network, draw, inputs, usage, block)
        if isinstance(self._network, Adapted):
            problems += self._network.merging_problems(usage.shared)
        return problems


def _rows_of_the_posterior(model: keras.Model, role: Role) -> list[Footprint]:
    return [model.record.used_rows] if role is Role.PAC_BAYES else []


def with_seen(rows: Rows, seen: Sequence[Seen]) -> Rows:
    taken = [rows.census.taken[each.rows.has_seen(rows.census)] for each in seen]
    return replace(rows, seen=np.unique(np.concatenate([rows.census.taken[:0], *taken])))


def overlap_problems(
    rows: Rows, loss: ModelLoss | None, seen: Sequence[Seen], knows_training: bool
) -> list[str]:
    """For rows that are `with_seen`. A plain leak makes the questions about repeats moot."""
    leaks = [text for each in seen for text in each.problems(rows.census, rows.duplicates)]
    return leaks or repeat_problems(rows, knows_training, label_checks.has_classes(loss))


def _seen_by_either(rows: Rows, other: Rows) -> np.ndarray:
    """Two models may take the same rows as different tokens."""
    if not len(other.seen):
        return rows.seen
    return np.union1d(rows.seen, rows.census.taken[np.isin(other.census.taken, other.seen)])


def too_few_problems(rows: Rows) -> list[str]:
    if rows.n >= MINIMUM_ROWS:
        return []
    return [
        f"The {rows.census.rows:,} rows count as {rows.n} independent {rows.unit}s, and the bound "
        f"is proved from {MINIMUM_ROWS} on. Add data. If identical inputs are independent "
        'examples, pass `duplicates="natural"`.'
    ]
