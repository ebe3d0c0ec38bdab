"""What a stochastic model adds to the `compile` and `fit` of Keras."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_pacbayes._files import digest
from keras_pacbayes.backend import bases, keras_private
from keras_pacbayes.backend.feeding import for_keras, parts_of, peek, preprocess_arguments
from keras_pacbayes.backend.inputs import check_values
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.arrays import without_blanks
from keras_pacbayes.data.census import no_labels, take_census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.sources import Source, is_dataset, open_source
from keras_pacbayes.models.objective import ModelObjective
from keras_pacbayes.models.record import EpochTotals

STEPS_AT_FULL_RATE = 4000

RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)

SAMPLE_ROWS = 64

# A fit has a training set and a validation set.
_MOST_KEPT = 2


class Settling(bases.Callback):
    """After the first steps, lowers the rate in a straight line to zero at the end of the fit.

    At a constant rate the weights keep jittering, and the KL pays for every move. A short fit needs
    all of its steps at the full rate, so it is left alone.
    """

    def __init__(self, rate: keras.Variable) -> None:
        super().__init__()
        self._rate = rate
        self._full_rate = float(rate.numpy())
        self._last_set: float | None = None

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if epoch == 0:  # A resumed fit comes with a lowered rate, which is ours too.
            self._last_set = self._full_rate
        steps_per_epoch = self.params["steps"] or 0  # None for data of unknown length.
        total = steps_per_epoch * self.params["epochs"]
        if total > STEPS_AT_FULL_RATE and not self._is_overruled():
            remaining = total - (epoch + 0.5) * steps_per_epoch
            self._rate.assign(self._full_rate * min(1, remaining / (total - STEPS_AT_FULL_RATE)))
            self._last_set = float(self._rate.numpy())

    def restore(self) -> None:
        if self._last_set is not None and not self._is_overruled():
            self._rate.assign(self._full_rate)

    def _is_overruled(self) -> bool:
        """Whether a callback of the user's has set another rate."""
        return self._last_set not in (None, float(self._rate.numpy()))


def steer_the_rate(callbacks: Sequence[Any]) -> bool:
    return any(isinstance(callback, RATE_CALLBACKS) for callback in callbacks)


@contextlib.contextmanager
def with_our_callbacks(callbacks: Any, to_settle: keras.Optimizer | None) -> Iterator[Any]:
    """`to_settle` is the optimizer, if its learning rate is left to us."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        yield callbacks
        return
    listed = [EpochTotals(), *sorted(keras.tree.flatten(callbacks or []), key=_rank)]
    rate = getattr(to_settle, "learning_rate", None)  # Under a schedule it is no variable.
    if not isinstance(rate, keras.Variable) or steer_the_rate(listed):
        yield listed
        return
    settling = Settling(rate)
    try:
        yield [settling, *listed]
    finally:  # The next fit starts at the full rate, even after an error.
        settling.restore()


def call_fed(form: InputForm, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `evaluate` or `predict` on tables, lists or a Task's raw rows, which Keras refuses."""
    call = inspect.signature(method).bind(*args, **kwargs)
    given = call.arguments
    if not form.preprocessing:
        given["x"] = for_keras(given.get("x"), form)
    elif not keras_private.is_validating(given.get("kwargs", {})):
        preprocess_arguments(given, form)
    return method(*call.args, **call.kwargs)


def feed_fit_arguments(given: dict[str, Any], form: InputForm) -> list[tuple[Any, Any]]:
    """Puts the inputs among `fit`'s arguments in a form that Keras takes.

    Returns the training and validation sets as the user gave them.
    """
    sets = [(given.get("x"), given.get("y"))]
    validation = given.get("validation_data")
    if form.preprocessing:
        preprocess_arguments(given, form, trains=True)
        return sets if validation is None else [*sets, parts_of(validation)[:2]]
    given["x"] = for_keras(given.get("x"), form)
    if isinstance(validation, list | tuple) and len(validation) > 1:
        sets.append((validation[0], validation[1]))
        given["validation_data"] = (for_keras(validation[0], form), *validation[1:])
    elif validation is not None:
        sets.append((validation, None))
        given["validation_data"] = for_keras(validation, form)
    return sets


def inspect_training_data(
    network: keras.Model, form: InputForm, x: Any, y: Any, loss: ModelObjective | None
) -> Source | None:
    """Checks arrays in full and a dataset's first batch. Returns the rows of arrays only.

    A training dataset may be endless, augmented or costly to read, so it is not counted.
    """
    if is_dataset(x):
        sample = peek(x, form)
        if sample is not None and loss:
            check_labels = loss.label_check(without_blanks(sample.take(slice(SAMPLE_ROWS))))
            check_values(network, sample)
            check_labels(sample.y)
        return None
    if (y is None and not form.is_language_model) or not hasattr(x, "__len__"):
        if loss and hasattr(x, "__len__"):
            open_source(x, y)  # Raises, naming the missing labels.
        return None
    source = open_source(x, y, form)
    check = loss.label_check(without_blanks(source.trial_rows(SAMPLE_ROWS))) if loss else None
    first_row = 0
    for batch in source.pieces():
        check_values(network, batch, first_row)
        if check and batch.y is not None:
            check(batch.y)
        first_row += batch.size
    return source


class RecentFootprints:
    """Arrays are known by their content, since a user may change one in place."""

    def __init__(self) -> None:
        self._known: dict[str, Footprint] = {}

    def of(self, source: Source) -> Footprint:
        name = _content_digest(source)
        footprint = self._known.pop(name, None) or Footprint.of(
            take_census(source, read_labels=no_labels)
        )
        self._known = dict([*self._known.items(), (name, footprint)][-_MOST_KEPT:])
        return footprint


def _rank(callback: Any) -> int:
    """Those that add to the logs go first, so that any other can monitor their values."""
    if getattr(callback, "runs_last", False):
        return 1
    return -1 if getattr(callback, "adds_logs", False) else 0


def _content_digest(source: Source) -> str:
    parts = []
    for x, y in source.pieces():
        parts.append(fingerprints.layout(x))
        for leaf in (leaf for leaf in keras.tree.flatten((x, y)) if leaf is not None):
            # The bytes of an array of objects are only their addresses.
            values = fingerprints.of_rows(leaf) if leaf.dtype.hasobject else leaf
            parts.append(digest([f"{leaf.dtype} {leaf.shape}", values]))
    return digest([*parts, repr(source.columns)])
