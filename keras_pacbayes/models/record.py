"""The record that a model keeps of its prior and its rows, also once it is exported."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import expit

from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import bases
from keras_pacbayes.backend.keras_private import Untracked, own_weights
from keras_pacbayes.bounds.localized import Grid
from keras_pacbayes.data.footprint import Footprint

FORMAT_VERSION = 3
# The format that first stored each of these arrays of a footprint.
_ADDED_IN = {"unordered": 2, "tokens": 3}

# An optimizer tuned for weights takes steps too small to carry a logit across its range.
_GAIN = 10.0
_LOGIT_LIMIT = 15.0

# Near the optimum for a learnt prior, and mild enough on the KL to start from a random one.
_INITIAL_POSITIONS = {"lambda": 0.35, "xi": 0.002}

# Outputs that are predicted numbers, with nothing on their noise.
POINTS = "points"

TOTALS = ("rows", "risk", "error", "log_partition", "algorithm1", "effective_sample_size")


class Record(bases.Layer):
    """A layer only so that Keras stores it in both `.keras` and `.weights.h5` files.

    Attributes:
        facts: how the prior was declared, and digests of everything that must not change.
        prior_rows: the rows that the prior saw.
        used_rows: the rows that the posterior was trained or certified on.
    """

    def __init__(self, unsaved: Sequence[keras.Variable] = ()) -> None:
        """`unsaved` are weights that Keras alters in a file. It loads this after their layers."""
        super().__init__(name="record", dtype="float32")
        self._unsaved = Untracked(unsaved)
        self.facts = Facts()
        self.prior_rows = Footprint.empty()
        self.used_rows = Footprint.empty()
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        notes = {"format_version": FORMAT_VERSION, "facts": vars(self.facts)}
        for name in ("prior_rows", "used_rows"):
            arrays, notes[name] = getattr(self, name).to_parts()
            for key, array in arrays.items():
                # Bytes pass through every back end unchanged, which 64-bit integers do not.
                store[f"{name}_{key}"] = array.astype("<u8").view(np.uint8)
        for number, weight in enumerate(self._unsaved.items):
            store[f"unsaved_{number}"] = weight.numpy()
        store["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        notes = json.loads(np.asarray(store["notes"]).tobytes())
        check_format_version(version := notes["format_version"])

        def footprint(name: str) -> Footprint:
            def read_array(key: str) -> np.ndarray:
                if version < _ADDED_IN.get(key, 1):
                    return np.empty(0, np.uint64)
                return np.asarray(store[f"{name}_{key}"]).view("<u8")

            return Footprint.from_parts(read_array, notes[name])

        if version != 1:
            for number, weight in enumerate(self._unsaved.items):
                weight.assign(np.asarray(store[f"unsaved_{number}"]))
        notes["facts"].pop("exported", None)  # Format 2 stored it, always empty.
        facts, used_rows = Facts(**notes["facts"]), footprint("used_rows")
        if facts.digests == self.facts.digests:
            # Going back to a checkpoint does not make the rows used since then fresh again.
            used_rows = used_rows.merged(self.used_rows)
            facts.unseen_training |= self.facts.unseen_training
        self.facts, self.prior_rows, self.used_rows = facts, footprint("prior_rows"), used_rows


def joint_record(records: Sequence[Record]) -> Record | None:
    if len(records) < 2:
        return next(iter(records), None)
    joint = Record()
    for each in records:
        joint.prior_rows = joint.prior_rows.merged(each.prior_rows)
        joint.used_rows = joint.used_rows.merged(each.used_rows)
        joint.facts.candidates *= each.facts.candidates
        joint.facts.adapted_elsewhere += each.facts.adapted_elsewhere
        joint.facts.scaler_price += each.facts.scaler_price
        joint.facts.attempts *= each.facts.attempts
        joint.facts.unseen_training |= each.facts.unseen_training
    return joint


@dataclass
class Facts:
    """The scalar part of a record.

    Attributes:
        source: "untrained", "pretrained", or None where only `prior_data` was given.
        candidates: the number of priors that this one was picked from.
        digests: from `frozen_digests`, at conversion.
        unseen_training: whether the posterior trained on rows that could not be fingerprinted.
        posterior: its digest when the last `fit` ended. It is empty before that, and in a fit.
        parent: after `next_stage`, the digest of the model whose posterior is this prior.
        parents_tried: the number of models that it was picked from.
        parent_signature: the signature that its Gibbs certificates have.
        signature: at conversion, that of a network with users' code, which digests cannot cover.
        preprocessor: at conversion, the digest of a Task's preprocessor. It is empty in format 1,
            whose models took preprocessed rows.
        adapted_elsewhere: the paths of the adapted layers that `held_out` vouched for.
        scaler_price: the nats that pay for scalers which were rounded instead.
        outputs: what they were trained to mean: a likelihood's name, `POINTS`, or "" if unknown.
        class_names: those that `fit_and_certify` had as labels, in the order of the outputs.
        predictor: the one that it certified.
        split: its `SplitRule`, as a dict.
        split_rows: the digest of all the rows that it split.
        attempts: its argument, which later bounds on the same rows must pay for too.
        draw_seed: that of the draw which it certified, if any.
        duplicates: what its repeated inputs were declared to be, if anything.
    """

    source: str | None = None
    candidates: int = 1
    digests: list[str] = field(default_factory=list)
    unseen_training: bool = False
    posterior: str = ""
    parent: str | None = None
    parents_tried: int = 1
    parent_signature: list[float] = field(default_factory=list)
    signature: list[float] = field(default_factory=list)
    preprocessor: str = ""
    adapted_elsewhere: list[str] = field(default_factory=list)
    scaler_price: float = 0.0
    outputs: str = ""
    class_names: list[str] = field(default_factory=list)
    predictor: str = ""
    split: dict[str, Any] = field(default_factory=dict)
    split_rows: str = ""
    attempts: int = 1
    draw_seed: str = ""
    duplicates: str | None = None


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer keras-pacbayes, and this one "
            f"reads formats up to {FORMAT_VERSION}. Upgrade keras-pacbayes."
        )


class BoundState(bases.Layer):
    """Lambda and xi, the prior's measured risk, and running totals for `BoundMonitor`.

    Attributes:
        recent_losses: what `pacing.skill` takes.
        rates: the learning rate of an optimizer that was given by name, and the last one that
            `Pace` set, so that a checkpoint's is not taken for the user's choice. Otherwise zeros.
        remaining: the share of the running fit that is still to come.
    """

    def __init__(self) -> None:
        super().__init__(name="bound_state", dtype="float32")
        self._lambda, self._xi = (
            self.add_weight(
                (), keras.initializers.Constant(math.log(p / (1 - p)) / _GAIN), name=name
            )
            for name, p in _INITIAL_POSITIONS.items()
        )
        self.prior_risk_totals = self._tally("prior_risk_totals", 2)
        self._totals = self._tally("totals", len(TOTALS))
        self.recent_losses, self.rates = self._tally("recent_losses", 2), self._tally("rates", 2)
        self.remaining = self._tally("remaining", 1)
        self.validation = dict.fromkeys(TOTALS, math.nan)  # The means of the last evaluation.
        self.built = True

    def lasting_weights(self) -> list[keras.Variable]:
        """Without the three that pace a fit, which formats 1 and 2 and files of adapters lack."""
        return own_weights(self)[:-3]

    def load_own_variables(self, store: Any) -> None:
        has_all = len(store.keys()) == len(self.weights)
        self.rates.assign(np.zeros(2, np.float32))
        for number, weight in enumerate(own_weights(self) if has_all else self.lasting_weights()):
            weight.assign(store[str(number)])

    def positions(self) -> list[Tensor]:
        """Where lambda and xi are in their ranges, from 0 to 1."""
        logits = (_GAIN * raw for raw in (self._lambda, self._xi))
        return [ops.sigmoid(ops.clip(logit, -_LOGIT_LIMIT, _LOGIT_LIMIT)) for logit in logits]

    def exact_lambda_and_xi(self, grid: Grid) -> tuple[float, float]:
        logits = _GAIN * np.array([self._lambda.numpy(), self._xi.numpy()], np.float64)
        lam, xi = grid.at(*expit(np.clip(logits, -_LOGIT_LIMIT, _LOGIT_LIMIT)))
        return float(lam), float(xi)

    def add_batch(self, rows: Tensor, means: Mapping[str, Tensor]) -> None:
        values = ops.stack([ops.ones_like(rows), *(means[name] for name in TOTALS[1:])])
        self._totals.assign(self._totals + rows * ops.stop_gradient(values))

    def totals(self) -> np.ndarray:
        """The number of rows, then sums over those rows, in the order of `TOTALS`."""
        return np.asarray(self._totals.numpy(), np.float64)

    def reset_totals(self) -> None:
        self._totals.assign(np.zeros(len(TOTALS), np.float32))

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Keeps the batches inside the block out of the totals, and notes their means."""
        training = self._totals.numpy()
        self.reset_totals()
        try:
            yield
            totals = self.totals()
            self.validation = {name: mean_of(name, totals) for name in TOTALS}
        finally:
            self._totals.assign(training)

    def _tally(self, name: str, size: int) -> keras.Variable:
        # Each replica keeps its own, and the first one's is read.
        return self.add_weight((size,), "zeros", trainable=False, aggregation="none", name=name)


def mean_of(name: str, totals: np.ndarray) -> float:
    return float(totals[TOTALS.index(name)] / totals[0]) if totals[0] > 0 else math.nan
