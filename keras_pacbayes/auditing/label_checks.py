"""Whether the labels are like those of new data, as far as the rows can show."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_pacbayes.data.census import reread
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.label_counts import Shift, largest_shift
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.losses.binding.model_loss import ModelLoss, ScoredOutput
from keras_pacbayes.losses.regression import RegressionLoss

_FEWEST_DISTINCT = 20
_ENOUGH_ROWS = 10_000


def has_classes(loss: ModelLoss | None) -> bool:
    """Whole numbers may also be counts to predict."""
    return loss is not None and not any(isinstance(p.loss, RegressionLoss) for p in loss.parts())


def class_shift(rows: Rows, earlier: Sequence[Footprint]) -> Shift | None:
    counts = rows.census.class_counts()
    return next(filter(None, (largest_shift(each.classes, counts) for each in earlier)), None)


def prevalence_problem(shift: Shift, rows: Rows, prevalence: str | None) -> str:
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


def range_problems(rows: Rows, loss: ModelLoss, trained_on: Sequence[Given]) -> list[str]:
    """New targets pass a sample's extreme, and then the loss is not bounded as declared."""
    return [
        f"The range of the loss ends at {end:g}, which is the one most extreme target among the "
        "rows, so new targets will lie beyond it. Declare limits that hold for all future data, "
        "from what the target measures. If this is such a limit, widen it a little."
        for place, part in enumerate(loss.parts())
        for end in _ends_read_off(rows, part, place, trained_on)
    ][:1]


def _ends_read_off(
    rows: Rows, part: ScoredOutput, place: int, trained_on: Sequence[Given]
) -> list[float]:
    settings = vars(part.loss)
    if not {"low", "high"} <= set(settings):
        return []
    ends = np.array(np.broadcast_arrays(settings["low"], settings["high"]), np.float32)
    ends, at_ends, sample = ends.reshape(2, 1, -1), 0, []
    for chunk, positions in reread(rows.source, rows.census, rows.read_labels):
        labels = keras.tree.flatten(rows.read_labels(chunk.y))[place].astype(np.float32)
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
