"""`DriftMonitor`."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any

import keras
import msgspec
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes import _files as files
from keras_pacbayes.bounds import sampling
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.census import numbered
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.resolving import share_per_row
from keras_pacbayes.models.classifier import SelectiveClassifier
from keras_pacbayes.models.scorer import Predictions

FORMAT_VERSION = 2

_HORIZON = 10**9
_LONGEST = 10**15
_BETS = len(sampling.BETS)


@dataclass(frozen=True)
class _State:
    false_alarm: float
    horizon: int
    seen: Annotated[int, msgspec.Meta(ge=0, lt=_LONGEST)]
    alarm_at: files.Count | None
    log_wealth: Annotated[list[files.Finite], msgspec.Meta(min_length=_BETS, max_length=_BETS)]


class DriftMonitor:
    """Watches a stream of inputs, and raises an alarm when the classifier abstains too often.

    While inputs are independent and come from the distribution behind the classifier's guarantee,
    the chance of ever raising an alarm is at most `false_alarm`. Drift that leaves the model
    confident goes unnoticed. `calibrate` is the usual way to make one.

    Args:
        classifier: one with a guarantee, whose rejection rate is taken as the normal one.
        false_alarm: the whole probability of a false alarm. It includes the guarantee's delta.
        horizon: for about this many inputs the monitor is equally quick. Later, the delay grows
            with the log of the count. A smaller horizon makes it slightly quicker until then.

    Attributes:
        classifier: the rule that is watched.
        predictions: its `Predictions` for the inputs last given to `update`.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(2000, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> monitor = DriftMonitor.calibrate(net, x[:1000], held_out=True)
    >>> monitor.update(x[1000:]), monitor.update(x[1000:1100] / 1000)
    (False, True)
    """

    def __init__(
        self, classifier: SelectiveClassifier, false_alarm: float, *, horizon: int = _HORIZON
    ) -> None:
        proved = getattr(classifier, "guarantee", None)
        if not isinstance(classifier, SelectiveClassifier) or proved is None:
            raise ValueError(
                "`classifier` must be a `SelectiveClassifier` with a guarantee. To start from a "
                "model, use `DriftMonitor.calibrate(model, unlabelled_inputs)`."
            )
        if checks.fraction("false_alarm", false_alarm, 0.01) <= proved.delta:
            raise CertificationError(
                f"`false_alarm` must exceed {proved.delta:g}, the chance that the classifier's "
                "guarantee is false. Raise it, or make the classifier with a smaller `delta`."
            )
        if proved.only_labelled or proved.rejection_rate >= 1:
            raise CertificationError(
                "The classifier's guarantee does not limit the rejection rate over all positions. "
                "Use `DriftMonitor.calibrate`."
            )
        if proved.omits_common_input:
            raise CertificationError(
                "One input is common in the data, but missing from the rows that set the "
                "normal rate. Split and calibrate again."
            )
        if checks.integer("horizon", horizon) > _LONGEST:
            raise ValueError(f"`horizon` must be at most {_LONGEST:.0e}. Received: {horizon}")
        self.classifier, self._guarantee = classifier, proved
        self.predictions: Predictions | None = None
        wealth = [sampling.NO_WEALTH] * _BETS
        self._state = _State(float(false_alarm), int(horizon), 0, None, wealth)

    @classmethod
    def calibrate(
        cls,
        model: keras.Model,
        x: Any,
        *,
        false_alarm: float = 0.01,
        rejection_rate: float = 0.1,
        horizon: int = _HORIZON,
        **options: Any,
    ) -> "DriftMonitor":
        """Watches the confidence score, with its normal rate bounded on fresh unlabelled rows.

        Args:
            model: a stochastic model, or a plain one such as `export` returns.
            x: normal inputs that nothing was trained or certified on.
            false_alarm: half of it pays for the bound on the normal rate.
            rejection_rate: the share of normal inputs that may count as suspicious.
            horizon: as for the constructor.
            **options: those of `SelectiveClassifier.for_rejection_rate`, such as `held_out`.
        """
        delta = checks.fraction("false_alarm", false_alarm, 0.01) / 2
        checks.integer("horizon", horizon)
        classifier = SelectiveClassifier.for_rejection_rate(
            model, x, rejection_rate=rejection_rate, delta=delta, **options
        )
        return cls(classifier, false_alarm, horizon=horizon)

    @property
    def seen(self) -> int:
        """The number of inputs, or groups, so far."""
        return self._state.seen

    @property
    def alarm_at(self) -> int | None:
        """The value of `seen` at which the alarm went off, if it has."""
        return self._state.alarm_at

    def update(self, x: Any, groups: Any = None) -> bool:
        """Takes the next inputs in their order, and tells whether the alarm is on.

        Args:
            x: a batch of inputs, of any size.
            groups: one id per row, if the classifier was made with groups. All of a group's rows
                must come in one call.
        """
        if (groups is not None) != (self._guarantee.unit == "group"):
            raise ValueError(
                "`groups` must be given to `update` if, and only if, the classifier was made with "
                "groups: the normal rate and the stream must count the same thing."
            )
        predictions = self.classifier._predict(x, None, independent=True)
        values = share_per_row(predictions.abstain, predictions.unmasked)
        if groups is not None:
            units = numbered(fingerprints.of_groups(groups))
            if len(units) != len(values):
                raise ValueError(f"`groups` has {len(units)} ids for {len(values)} rows.")
            values = np.bincount(units, values) / np.bincount(units)
        self.predictions, self._state = predictions, self._advanced(values)
        return self.alarm_at is not None

    def reset(self) -> None:
        """Turns the alarm off and forgets the evidence. `false_alarm` covers all resets at once."""
        wealth = [sampling.NO_WEALTH] * _BETS
        self._state = dataclasses.replace(self._state, alarm_at=None, log_wealth=wealth)

    def save(self, path: files.FilePath) -> None:
        """Writes the state and the classifier as JSON, atomically.

        Args:
            path: the file.
        """
        content = {"state": dataclasses.asdict(self._state), **self.classifier._content()}
        files.write_json(path, "monitor", FORMAT_VERSION, content)

    @classmethod
    def load(cls, path: files.FilePath, model: keras.Model) -> "DriftMonitor":
        """Reads a file written by `save`.

        Args:
            path: the file.
            model: the model that it was made with.
        """
        content, version = files.read_json(path, "monitor", FORMAT_VERSION)
        state = files.checked_record(_State, content.get("state"), path)
        if (state.alarm_at or 0) > state.seen:
            raise files.invalid_entry(path, "alarm_at")
        classifier = SelectiveClassifier._from_content(content, version, path, model)
        monitor = cls(classifier, state.false_alarm, horizon=state.horizon)
        monitor._state = state
        return monitor

    def _advanced(self, values: np.ndarray) -> _State:
        state, proved = self._state, self._guarantee
        wealth, evidence = sampling.advance(
            np.array(state.log_wealth), values, proved.rejection_rate, state.seen, state.horizon
        )
        alarms = np.flatnonzero(evidence >= -math.log(state.false_alarm - proved.delta))
        alarm_at = state.alarm_at or (state.seen + int(alarms[0]) + 1 if len(alarms) else None)
        return dataclasses.replace(
            state, seen=state.seen + len(values), alarm_at=alarm_at, log_wealth=wealth.tolist()
        )
