"""Reading a user's rows for a predictor. Raw `x` ends here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._support import trees, validate
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.blanks import without_blanks
from keras_pacbayes.data.census import Census, reread
from keras_pacbayes.data.declared import declared_sets, read_declared
from keras_pacbayes.data.identifiers import (
    named_as_ids,
    refuse_repeating_ids,
    refuse_shared_sources,
)
from keras_pacbayes.data.reading.class_names import are_counted, counted, order_in
from keras_pacbayes.data.reading.forms import InputForm, is_table
from keras_pacbayes.data.reading.sources import Given, Source, open_source
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.data.splitting import part_of
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import classes
from keras_pacbayes.guarantees.predictor import Predictor, Role
from keras_pacbayes.guarantees.scoring import bound_loss, checked_loss, tried_on
from keras_pacbayes.losses.binding.model_loss import ModelLoss, ScoredOutput
from keras_pacbayes.losses.binding.resolving import check_loss, is_custom

_FEWEST_DISTINCT = 20
_ENOUGH_ROWS = 10_000


class Reading(NamedTuple):
    """The arguments that say how rows are counted and scored.

    Attributes:
        class_count: for unlabelled rows whose classes have no names, how many there are.
    """

    loss: Any = "zero_one"
    duplicates: str | None = None
    from_logits: bool | None = None
    class_names: tuple[str, ...] = ()
    class_count: int = 0


class Declared(NamedTuple):
    """What a user says of the rows, in the arguments of these names.

    Attributes:
        subject: the model, as a statement calls it.
        rows: the same for the rows.
    """

    trained_on: Any = None
    held_out: bool = False
    prevalence: str | None = None
    attempts: int = 1
    subject: str = "the model"
    rows: str = "these rows"

    def check(self) -> None:
        if not isinstance(self.held_out, bool | np.bool_):
            raise ValueError(
                "`held_out` must be True or False. Pass the training rows as `trained_on=`. "
                f"Received: an object of type {type(self.held_out).__name__}"
            )
        validate.integer("attempts", self.attempts)
        if self.prevalence is not None:
            validate.choice("prevalence", self.prevalence, ("rows", "training"))


class Sample(NamedTuple):
    """Rows that were read for a guarantee.

    Attributes:
        loss: None for unlabelled ones.
        training: the sets in `trained_on`, if that was given.
    """

    rows: Rows
    loss: ModelLoss | None = None
    training: Sequence[Census] | None = None

    def part(self, kept: np.ndarray) -> "Sample":
        return self if kept.all() else self._replace(rows=part_of(self.rows, kept))


def read_sample(
    predictor: Predictor,
    given: Given,
    reading: Reading,
    declared: Declared,
    role: Role = Role.HELD_OUT,
    unlabelled: str = "",
) -> Sample:
    """With `unlabelled`, which names their argument, the rows need no labels."""
    declared.check()
    predictor.check_ready()
    if reading.duplicates is None:  # What `fit_and_certify` was told need not be said again.
        reading = reading._replace(duplicates=predictor.history.duplicates)
    trained_on = declared.trained_on
    sets = [] if trained_on is None else declared_sets(trained_on, predictor.form, "trained_on")
    try:
        spare = _spare_columns(predictor, given.x)
        refuse_repeating_ids(spare, given.groups)
        for each in sets if spare and role is not Role.PAC_BAYES and given.groups is None else ():
            refuse_shared_sources(spare, _spare_columns(predictor, each.x))
        if unlabelled:
            sample = Sample(read_unlabelled(predictor, given, reading, unlabelled))
        else:
            rows, loss = read_labelled(predictor, given, reading)
            _refuse_a_range_from_the_rows(rows, loss, sets)
            sample = Sample(rows, loss)
    except CertificationError as error:  # All problems are listed at once.
        others = predictor.review(None, None, role, trained_on is not None).problems
        raise CertificationError([*others, *error.problems]) from None
    if trained_on is None:
        return sample
    form = replace(predictor.form, classes=sample.rows.source.form.classes)
    return sample._replace(training=read_declared(trained_on, form, "trained_on"))


def read_labelled(
    predictor: Predictor, given: Given, reading: Reading, form: InputForm | None = None
) -> tuple[Rows, ModelLoss]:
    """`form` replaces the predictor's own."""
    source, loss = open_labelled(predictor, given, reading, form)
    rows = Rows.read(given, source, reading.duplicates, loss.read_labels, predictor.check_values)
    if is_custom(reading.loss):  # Only distinct rows show whether it reads the rest of its batch.
        checked_loss(predictor, reading.loss, reading.from_logits, rows.probe)
    return rows, loss


def open_labelled(
    predictor: Predictor, given: Given, reading: Reading, form: InputForm | None = None
) -> tuple[Source, ModelLoss]:
    """The data, and the loss after a trial on a few rows."""
    check_loss(reading.loss)
    form, ordered = form or predictor.form, order_in(given.y)
    source = open_source(given.x, given.y, replace(form, classes=()))
    names = predictor.match_classes(
        source, reading.loss, reading.class_names or form.classes, ordered
    )
    trial = without_blanks(source.trial_rows(TRIAL_ROWS))
    loss, tried = bound_loss(predictor, reading.loss, reading.from_logits, trial.x)
    if not names:
        names = classes.names_for_scores(source, trial, loss, ordered)
        if not (ordered or are_counted(names)):
            classes.check_may_be_sorted(predictor.history)
    if names:
        source = open_source(given.x, given.y, replace(form, classes=names))
        trial = without_blanks(source.trial_rows(TRIAL_ROWS))
        classes.check_names(names, loss)
    return source, tried_on(trial, reading.loss, loss, tried)


def read_unlabelled(
    predictor: Predictor, given: Given, reading: Reading, argument: str = "x"
) -> Rows:
    form = replace(predictor.form, classes=reading.class_names or predictor.form.classes)
    source = open_source(given.x, None, form, needs_labels=False)
    predictor.match_classes(source, reading.loss, form.classes or counted(reading.class_count))
    predictor.trial(without_blanks(source.trial_rows(2)).x, argument)
    return Rows.read(given, source, reading.duplicates, check=predictor.check_values)


def trial_inputs(predictor: Predictor, x: Any) -> Nest:
    source = open_source(x, None, predictor.form, needs_labels=False)
    return without_blanks(source.trial_rows(TRIAL_ROWS)).x


def _spare_columns(predictor: Predictor, x: Any) -> dict[Any, Any]:
    """With any level of a table's index that names a source."""
    names = filter(None, x.index.names) if is_table(x) else ()
    levels = {name: x.index.get_level_values(name) for name in names}
    return predictor.spare_columns(x) | named_as_ids(levels)


def _refuse_a_range_from_the_rows(rows: Rows, loss: ModelLoss, trained_on: Sequence[Given]) -> None:
    """New targets pass a sample's extreme, and then the loss is not bounded as declared."""
    for place, part in enumerate(loss.parts()):
        if ends := _ends_read_off(rows, part, place, trained_on):
            raise CertificationError(
                f"The range of the loss ends at {ends[0]:g}, which is the one most extreme target "
                "among the rows, so new targets will lie beyond it. Declare limits that hold for "
                "all future data, from what the target measures. If this is such a limit, widen it "
                "a little."
            )


def _ends_read_off(
    rows: Rows, part: ScoredOutput, place: int, trained_on: Sequence[Given]
) -> list[float]:
    settings = vars(part.loss)
    if not {"low", "high"} <= set(settings):
        return []
    ends = np.array(np.broadcast_arrays(settings["low"], settings["high"]), np.float32)
    ends, at_ends, sample = ends.reshape(2, 1, -1), 0, []
    for chunk, positions in reread(rows.source, rows.census, rows.read_labels):
        labels = trees.flatten(rows.read_labels(chunk.y))[place].astype(np.float32)
        labels = labels.reshape(-1, ends.shape[-1])
        at_ends = at_ends + np.sum(labels == ends, axis=1)
        if positions[0] < _ENOUGH_ROWS:
            sample.append(labels[:_ENOUGH_ROWS])
    # The range is often read before the split, which may put the extreme into training.
    for given in (given for given in trained_on if hasattr(given.y, "shape")):
        labels = np.asarray(given.y, np.float32)
        if labels.size == len(labels) * ends.shape[-1]:
            at_ends = at_ends + np.sum(labels.reshape(len(labels), -1) == ends, axis=1)
    is_continuous = [len(np.unique(each)) >= _FEWEST_DISTINCT for each in np.concatenate(sample).T]
    is_suspect = np.logical_and(at_ends == 1, is_continuous)
    is_rescaled = is_suspect.all(axis=0)  # As by a min-max scaler.
    return ends[:, 0][is_suspect & (is_rescaled | ~_is_natural_limit(ends[:, 0]))].tolist()


def _is_natural_limit(ends: np.ndarray) -> np.ndarray:
    """0, or the end of a share or a percentage."""
    return np.isin(np.abs(ends), (0, 1, 100))
