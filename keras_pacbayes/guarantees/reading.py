"""Reading a user's rows and loss for a predictor. Raw `x` ends here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Nest
from keras_pacbayes.data import nests
from keras_pacbayes.data.arrays import Batch, without_blanks
from keras_pacbayes.data.census import Census, reread
from keras_pacbayes.data.classes import are_counted, counted, order_in
from keras_pacbayes.data.columns import named_as_ids, refuse_repeating_ids, refuse_shared_sources
from keras_pacbayes.data.footprint import declared_sets, read_declared
from keras_pacbayes.data.forms import InputForm, is_table
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.data.sources import Given, Source, open_source
from keras_pacbayes.data.splitting import part_of
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import classes
from keras_pacbayes.guarantees.predictor import Outputs, Predictor, Role
from keras_pacbayes.losses.base import BoundedLoss, highest_decides
from keras_pacbayes.losses.classification import DecisionLoss
from keras_pacbayes.losses.model_loss import ModelLoss, ScoredOutput, with_class_axis
from keras_pacbayes.losses.resolving import check_loss, is_custom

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
        checks.integer("attempts", self.attempts)
        if self.prevalence is not None:
            checks.choice("prevalence", self.prevalence, ("rows", "training"))


@dataclass(frozen=True)
class Sample:
    """Rows that were read for a guarantee.

    Attributes:
        scoring: their `loss`, which unlabelled ones lack.
        training: the sets in `trained_on`, if that was given.
    """

    rows: Rows
    scoring: ModelLoss | None = None
    training: Sequence[Census] | None = None

    @property
    def loss(self) -> ModelLoss:
        assert self.scoring is not None
        return self.scoring

    def part(self, kept: np.ndarray) -> "Sample":
        return self if kept.all() else replace(self, rows=part_of(self.rows, kept))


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
            for place, part in enumerate(loss.parts()):
                _refuse_a_range_from_the_rows(rows, part, place, sets)
            sample = Sample(rows, loss)
    except CertificationError as error:  # All problems are listed at once.
        others = predictor.review(None, None, role, trained_on is not None).problems
        raise CertificationError([*others, *error.problems]) from None
    if trained_on is None:
        return sample
    form = replace(predictor.form, classes=sample.rows.source.form.classes)
    return replace(sample, training=read_declared(trained_on, form, "trained_on"))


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
    loss, _ = bound_loss(predictor, reading.loss, reading.from_logits, trial.x)
    if not names:
        names = classes.names_for_scores(source, trial, loss, ordered)
        if not (ordered or are_counted(names)):
            classes.check_may_be_sorted(predictor.history)
    if names:
        source = open_source(given.x, given.y, replace(form, classes=names))
        trial = without_blanks(source.trial_rows(TRIAL_ROWS))
        classes.check_names(names, loss)
    return source, checked_loss(predictor, reading.loss, reading.from_logits, trial)


def read_unlabelled(
    predictor: Predictor, given: Given, reading: Reading, argument: str = "x"
) -> Rows:
    form = replace(predictor.form, classes=reading.class_names or predictor.form.classes)
    source = open_source(given.x, None, form, needs_labels=False)
    predictor.match_classes(source, reading.loss, form.classes or counted(reading.class_count))
    predictor.trial(without_blanks(source.trial_rows(2)).x, argument)
    return Rows.read(given, source, reading.duplicates, check=predictor.check_values)


def loss_of(predictor: Predictor, sample: Sample, reading: Reading) -> ModelLoss:
    """That of the sample, or for an unlabelled one the loss that its labels would get."""
    if sample.scoring:
        return sample.scoring
    inputs = without_blanks(sample.rows.probe).x
    loss, (outputs, masks) = bound_loss(predictor, reading.loss, reading.from_logits, inputs)
    loss.check_outputs(nests.flatten(outputs), masks)
    return loss


def trial_inputs(predictor: Predictor, x: Any) -> Nest:
    source = open_source(x, None, predictor.form, needs_labels=False)
    return without_blanks(source.trial_rows(TRIAL_ROWS)).x


def check_from_logits(from_logits: Any) -> bool | None:
    if from_logits is not None and not isinstance(from_logits, bool):
        raise ValueError(f"`from_logits` must be True, False or None. Received: {from_logits!r}")
    return from_logits


def bound_loss(
    predictor: Predictor, loss: Any, from_logits: bool | None, x: Nest
) -> tuple[ModelLoss, Outputs]:
    """`loss`, bound to the shapes of the predictor's outputs, and those for the inputs `x`."""
    tried = predictor.trial(x)
    shapes = [leaf.shape for leaf in nests.flatten(tried.values)]
    varying = [(None, *[None] * len(shape[1:-1]), *shape[1:][-1:]) for shape in shapes]
    return predictor.resolve(loss, check_from_logits(from_logits), x, tried).bind(varying), tried


def checked_loss(
    predictor: Predictor, loss: Any, from_logits: bool | None, sample: Batch, soft: bool = False
) -> ModelLoss:
    """Binds `loss` and tries it on `sample`, so that a mismatch shows before any long work."""
    resolved, (outputs, masks) = bound_loss(predictor, loss, from_logits, sample.x)
    shapes = [tuple(leaf.shape) for leaf in nests.flatten(outputs)]
    if any(shape[:1] != (sample.size,) for shape in shapes):
        raise ValueError(
            f"Each output of the model must have one row per example, but {sample.size} examples "
            f"gave shapes {shapes}. Keep pixels and tokens on axes of their own."
        )
    resolved.bind(shapes).read_labels(sample.y, soft)
    values = resolved.measure(sample.y, outputs, masks, allow_unscored=soft)
    if is_custom(loss) and sample.size > 1:
        # Two copies of a row, not one, in case the function squeezes its arguments.
        for row in range(min(sample.size, 8)):
            own, y = Batch(outputs, sample.y).take([row, row])
            if not np.allclose(resolved.measure(y, own, {}), values[row], atol=1e-4):
                raise ValueError(
                    "`loss` gives an example a different value depending on the rest of its batch. "
                    "It must be a function of that example's label and output alone."
                )
    return resolved


def reads_the_size(loss: BoundedLoss, shape: tuple[int, ...]) -> bool:
    """Whether a score's size matters to the loss, and not only which score is the highest."""
    if isinstance(loss, DecisionLoss):
        return not highest_decides(with_class_axis(shape)[-1], loss.threshold)
    return loss.reads_probabilities


def check_is_not_squashed_twice(part: ScoredOutput, shape: tuple[int, ...]) -> None:
    if part.from_logits and reads_the_size(part.loss, shape):
        raise ValueError(
            "`from_logits=True` was given, but the outputs all lie between 0 and 1, as "
            "probabilities do. Leave it out."
        )


def _spare_columns(predictor: Predictor, x: Any) -> dict[Any, Any]:
    """With any level of a table's index that names a source."""
    names = filter(None, x.index.names) if is_table(x) else ()
    levels = {name: x.index.get_level_values(name) for name in names}
    return predictor.spare_columns(x) | named_as_ids(levels)


def _refuse_a_range_from_the_rows(
    rows: Rows, part: ScoredOutput, place: int, trained_on: Sequence[Given]
) -> None:
    """New targets pass a sample's extreme, and then the loss is not bounded as declared."""
    settings = vars(part.loss)
    if not {"low", "high"} <= set(settings):
        return
    ends = np.array(np.broadcast_arrays(settings["low"], settings["high"]), np.float32)
    ends, at_ends, sample = ends.reshape(2, 1, -1), 0, []
    for chunk, positions in reread(rows.source, rows.census, rows.read_labels):
        labels = nests.flatten(rows.read_labels(chunk.y))[place].astype(np.float32)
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
    is_natural = np.isin(np.abs(ends[:, 0]), (0, 1, 100))  # As for a share or a percentage.
    if read_off := ends[:, 0][is_suspect & (is_rescaled | ~is_natural)].tolist():
        raise CertificationError(
            f"The range of the loss ends at {read_off[0]:g}, which is the one most extreme target "
            "among the rows, so new targets will lie beyond it. Declare limits that hold for all "
            "future data, from what the target measures. If this is such a limit, widen it a "
            "little."
        )
