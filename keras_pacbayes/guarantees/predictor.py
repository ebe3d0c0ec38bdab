"""`Predictor` and `Meter`, which are all that a guarantee knows of a model."""

from __future__ import annotations

import abc
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._files import FilePath, digest
from keras_pacbayes._types import Nest
from keras_pacbayes.certificates.evidence import DRAW, Evidence, Kind
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.data import nests
from keras_pacbayes.data.arrays import Batch, check_labels
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Source
from keras_pacbayes.losses.model_loss import ModelLoss

BATCHES_PER_PART = 16
_INPUTS_PER_BATCH, _LARGEST_BATCH = 2**20, 4096

Score = Callable[[Batch, np.random.Generator], np.ndarray]
"""A value per row, or several stacked. Where the network has a frozen part, `x` holds features."""
Run = Callable[[Batch, np.random.Generator], "Outputs"]


class Outputs(NamedTuple):
    """A network's outputs, and their Keras masks by flat position, as NumPy arrays."""

    values: Nest
    masks: dict[int, np.ndarray]


class Role(enum.Enum):
    """What rows are for, which decides who may have seen them."""

    PAC_BAYES = enum.auto()
    """The posterior may have trained on them, and the prior may not."""

    HELD_FROM_PRIOR = enum.auto()
    """They test the prior's network."""

    HELD_OUT = enum.auto()
    """They test the model as it is now, so nothing may have seen them."""


class Route(NamedTuple):
    """What a statement covers. `is_held_out`: whether that owes nothing to the rows."""

    kind: Kind
    role: Role
    is_held_out: bool


@dataclass(frozen=True)
class History:
    """What is known of how a model was made. The defaults are those of one without a record.

    Attributes:
        prior_rows: the rows that its prior saw.
        used_rows: those that its posterior was trained or certified on.
        is_whole: whether it has seen no others.
        is_as_recorded: whether it still is the model that the rest describes.
        is_vouched_for: whether giving such a model declares that it has not seen the rows.
        candidates: the number of priors that it may have been picked from.
        attempts: the number of calls of `fit_and_certify` that it may have been picked from.
        needs_groups: whether its rows came in groups.
        has_unsorted_classes: whether its outputs are in an order that it does not record.
        is_stochastic: whether it has a prior and a posterior.
        is_converted: whether `make_stochastic` made it, and not its own layers.
        is_at_its_prior: whether its posterior owes nothing to the rows that it has met.
        has_scale_grid: whether its prior's scale was chosen from several.
        has_paid_scaler: whether its prior holds a scaler that may be adapted on any rows.
        source: "untrained" or "pretrained", if either was declared.
        duplicates: what `fit_and_certify` was told of repeated inputs.
        certified_as: the predictor that `fit_and_certify` certified.
        draw_seed: that of the draw which it certified.
        split: its `SplitRule`, as a dict.
        split_rows: the digest of all the rows that it split.
    """

    prior_rows: Footprint = field(default_factory=Footprint.empty)
    used_rows: Footprint = field(default_factory=Footprint.empty)
    is_whole: bool = False
    is_as_recorded: bool = False
    is_vouched_for: bool = False
    candidates: int = 1
    attempts: int = 1
    needs_groups: bool = False
    has_unsorted_classes: bool = False
    is_stochastic: bool = False
    is_converted: bool = False
    is_at_its_prior: bool = False
    has_scale_grid: bool = False
    has_paid_scaler: bool = False
    source: str | None = None
    duplicates: str | None = None
    certified_as: str = ""
    draw_seed: str = ""
    split: Mapping[str, Any] = field(default_factory=dict)
    split_rows: str = ""

    @property
    def is_one_network(self) -> bool:
        """Whether `fit_and_certify` only trained and tested it, so that its user knows no prior."""
        return bool(self.split) and (self.is_at_its_prior or not self.is_stochastic)


class Review(NamedTuple):
    """What trying a predictor on some rows showed, in sentences.

    Attributes:
        problems: what would void a guarantee.
        provisos: what a statement must name.
        checks: what was confirmed.
        assumptions: what the user vouches for.
        not_checked: what this kind of model does not allow to be looked at.
    """

    problems: Sequence[str] = ()
    provisos: Sequence[str] = ()
    checks: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    not_checked: Sequence[str] = ()


class Predictor(abc.ABC):
    """A function, a table, a .tflite file, a Keras model, a posterior or one of its draws.

    Attributes:
        kind: how a result names it.
        has_scores: False if it returns classes alone.
    """

    kind: Kind
    has_scores: bool = True

    @property
    @abc.abstractmethod
    def form(self) -> InputForm:
        """What it takes."""

    @property
    def history(self) -> History:
        return History()

    # Reading rows for it

    @abc.abstractmethod
    def trial(self, x: Nest, argument: str = "x") -> Outputs:
        """Its outputs for a few rows, or an error that says what is wrong with those."""

    @abc.abstractmethod
    def resolve(self, loss: Any, from_logits: bool | None, x: Nest, tried: Outputs) -> ModelLoss:
        """A user's `loss=`, for the outputs that `trial` gave."""

    @abc.abstractmethod
    def returns_logits(self, x: Nest) -> bool | None:
        """None unless it shows that by itself."""

    def match_classes(
        self, source: Source, loss: Any, known: Sequence[str], ordered: Sequence[str] = ()
    ) -> tuple[str, ...]:
        """The `known` classes, or those that its outputs name. `ordered` are a Categorical's."""
        return tuple(known)

    @property
    def output_names(self) -> tuple[str, ...]:
        """Those of its scores' columns as they are read, if it has run and they have any."""
        return ()

    def spare_columns(self, x: Any) -> dict[Any, Any]:
        """Those of a table that it does not use."""
        return self.form.spare_columns(x)

    def check_ready(self) -> None:  # noqa: B027
        """Refuses a model that is not finished."""

    def check_values(self, rows: Batch, first_row: int) -> None:
        """Refuses blanks that it cannot take."""
        check_labels(rows, first_row)

    # Auditing and measuring it

    def route(self, kind: Kind | None) -> Route:
        """For the user's `predictor=`."""
        if kind is not None:
            raise ValueError("`predictor` is for a stochastic model. Leave it out.")
        return Route(self.kind, Role.HELD_OUT, True)

    @abc.abstractmethod
    def review(
        self, rows: Rows | None, loss: ModelLoss | None, role: Role, has_trained_on: bool
    ) -> Review:
        """Without `rows`, what shows in the model alone."""

    @abc.abstractmethod
    def meter(self, rows: Rows, loss: ModelLoss, effort: Effort) -> Meter: ...

    def runner(self) -> Run:
        """For a fixed one, on any rows that are prepared for it."""
        return lambda batch, noise: self.trial(batch.x)

    def forecaster(self) -> Callable[[Batch], np.ndarray] | None:
        """If it knows how far off it may be: each row's expected target and standard deviation."""
        return None

    def note_use(self, census: Census) -> None:  # noqa: B027
        """A posterior may be chosen by its certificates, so it must remember their rows."""

    # Telling it from any other

    def of_kind(self, kind: Kind, digests: Mapping[str, str] | None = None) -> Predictor:
        """The one that a result with these digests covers. A plain model has only itself."""
        return self

    @property
    @abc.abstractmethod
    def digest(self) -> str:
        """Of the whole model. It is the same before and after saving."""

    @abc.abstractmethod
    def identity(self, rows: Rows) -> Identity: ...

    @abc.abstractmethod
    def check_identity(self, result: Evidence, found: Verification) -> Predictor:
        """Notes whether it is the certified one. Returns it without what `export` added."""

    def check_on_rows(self, result: Evidence, rows: Rows, found: Verification) -> None:  # noqa: B027
        """Notes what `check_identity` needs real rows for."""

    def complexity(self) -> tuple[float | None, dict[str, float]]:
        """The KL, and the terms, that its results record."""
        return None, {}


class Identity(NamedTuple):
    """The fields of these names in a result."""

    digests: Mapping[str, str]
    signature: Sequence[float] = ()
    input_dtypes: Sequence[str] = ()
    versions: Mapping[str, str] = {}


class Effort(NamedTuple):
    """The arguments of `certify` that say how to measure.

    Attributes:
        subject: where the work is shared out between devices, processes and runs, all that the
            values depend on beside the model, the rows and the loss.
    """

    seed: int | None = None
    attack: Any = None
    passes: int | None = None
    batch_size: int | None = None
    checkpoint: FilePath | None = None
    verbose: bool = False
    subject: str | None = None


class PendingPart(NamedTuple):
    """`size` counts the evaluations that `measure` makes."""

    size: int
    measure: Callable[[np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Meter:
    """Measures a loss on rows, and hides batching. That of Keras also hides devices and draws.

    Each method takes the predictor to measure: the meter's own, or one of `covered`.
    """

    predictor: Predictor
    rows: Rows
    loss: ModelLoss
    effort: Effort
    noise: np.random.Generator

    def batch_size(self, wanted: int | None = None) -> int:
        return wanted or guessed_batch_size(self.rows)

    def runner(self, fixed: Predictor) -> Run:
        return fixed.runner()

    def covered(self, kind: Kind, draw_seed: str = "") -> Predictor:
        if kind is not DRAW:
            return self.predictor.of_kind(kind)
        return self.predictor.of_kind(kind, {"draw_seed": draw_seed or self.noise.bytes(16).hex()})

    def outputs_by_row(
        self, covered: Predictor, passes: int = 1
    ) -> Iterator[tuple[int, np.ndarray, Outputs]]:
        """A pass's number, some rows' positions, and their outputs. A fixed one has one pass."""
        run = self.runner(covered)
        for block, positions in self.rows.blocks(self.batch_size()):
            yield 0, positions, run(block, self.noise)

    def risks(self, covered: Predictor) -> list[float]:
        """For each reading of the rows. Every row is evaluated once, so that errors stay whole."""
        return self.mean_losses(self.row_losses(covered))

    def mean_losses(self, losses: np.ndarray) -> list[float]:
        means = self.rows.shares @ losses
        return (np.minimum(means, 1.0) if self.loss.is_bounded else means).tolist()

    def row_losses(self, covered: Predictor) -> np.ndarray:
        run = self.runner(covered)
        return self.row_values(lambda batch, noise: self.loss.measure(batch.y, *run(batch, noise)))

    def row_values(self, score: Score, size: int | None = None) -> np.ndarray:
        """In the order of the census. `score` is given at most `size` rows at a time."""
        size = size or self.batch_size(self.effort.batch_size)

        def measure(block: Batch, positions: np.ndarray, noise: np.random.Generator) -> np.ndarray:
            scores = np.concatenate([score(batch, noise) for batch in block.slices(size)])
            return np.stack([positions, scores])

        parts = (
            PendingPart(block.size, functools.partial(measure, block, positions))
            for block, positions in self.rows.blocks(BATCHES_PER_PART * size)
        )
        positions, values = np.concatenate(self.run_parts("Measuring", size, parts), axis=1)
        return values[np.argsort(positions)]

    def run_parts(self, title: str, size: int, parts: Iterable[PendingPart]) -> list[np.ndarray]:
        return [part.measure(self.noise) for part in parts]

    def affordable_passes(self) -> int:
        """How often new draws can meet each row at little cost."""
        return 1

    def is_random(self) -> bool:
        """Whether even fixed weights give other outputs each time."""
        return False

    def rounding_slack(self, fixed: Predictor) -> float:
        """How far other hardware may move its risk."""
        return 0.0


def guessed_batch_size(rows: Rows) -> int:
    """For a model that cannot be traced."""
    size = sum(leaf[:1].size for leaf in nests.flatten(rows.probe.x))
    return int(np.clip(_INPUTS_PER_BATCH // max(size, 1), 1, _LARGEST_BATCH))


def noise_for(predictor: Predictor, rows: Rows, seed: int | None) -> np.random.Generator:
    """It follows from the model and the rows, and not from any noise that shaped the model."""
    inputs = np.sort(rows.census.inputs).view(np.int64)
    return np.random.default_rng(int(digest([predictor.digest, inputs, repr(seed)]), 16))
