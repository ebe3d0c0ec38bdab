"""What a model and its loss say to each other, also where that is a plain Keras model."""

import abc
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import bases, graph
from keras_pacbayes.backend.keras_private import Untracked
from keras_pacbayes.backend.outputs import OutputInfo
from keras_pacbayes.backend.reference import Result
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import LabelReader
from keras_pacbayes.models.exported import exported_record
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.record import BoundState, Record


class Draws(NamedTuple):
    """What the loss needs from the forward pass besides the outputs.

    Attributes:
        log_ratios: log prior - log posterior for each shard's draw.
        positions: those of lambda and xi. On JAX only the forward pass may see their variables.
        masks: the outputs' Keras masks by flat position.
        inputs: the batch.
        run_again: runs other inputs with the same draws.
    """

    log_ratios: Tensor
    kl: Tensor
    positions: list[Tensor]
    masks: dict[int, Tensor]
    training: bool
    inputs: Nest
    run_again: Callable[[Nest], Result]


class Handoff(threading.local):
    """Carries tensors within one trace. A variable would drop their gradients.

    Each TensorFlow replica is traced in its own thread.
    """

    draws: Draws | None = None
    evaluating = False


class ModelObjective(bases.Loss, abc.ABC):
    """A loss that is a function of the whole stochastic model."""

    from_logits: bool | None

    @property
    @abc.abstractmethod
    def meaning_of_outputs(self) -> Any:
        """As the record's `outputs`, or a user's likelihood."""

    @abc.abstractmethod
    def attach(self, model: Any) -> None:
        """Called by `compile`, also after loading, with the `StochasticModel`."""

    @abc.abstractmethod
    def review(self, fit: dict[str, Any], optimizer: keras.Optimizer) -> None:
        """Called when `fit` ends, with the `params` that its callbacks had."""

    @abc.abstractmethod
    def label_check(self, sample: Batch) -> LabelReader:
        """Checks the loss on a few rows, and returns the check for the labels of any others."""


@keras.saving.register_keras_serializable("keras_pacbayes")
class Companion(bases.Layer):
    """Holds a model's record, lambda and xi inside its first layer from `kpb.layers`.

    Only there does Keras train and save them.
    """

    def __init__(self, outputs: Sequence[Sequence[Any]], token: str | None = None) -> None:
        super().__init__(name="companion", dtype="float32")
        self.token = token or uuid.uuid4().hex
        self.bound_state, self.record = BoundState(), Record()
        self._outputs = Untracked(OutputInfo(*output) for output in outputs)
        self.built = True

    def describe_outputs(self) -> list[OutputInfo]:
        return list(self._outputs.items)

    def get_config(self) -> dict[str, Any]:
        return {"outputs": [list(output) for output in self._outputs.items], "token": self.token}


def companion_of(model: Any) -> Companion | None:
    companions = graph.layers_in(model, Companion) if isinstance(model, keras.Model) else []
    return companions[0] if companions else None


def inherited_records(model: keras.Model) -> list[Record]:
    """Those of the models that layers of `model` were exported from, or have trained in."""
    layers = graph.layers_in(model, Stochastic)
    moved = [layer for layer in layers if layer.weight_distribution.has_moved]
    own, records = companion_of(model), [*filter(None, [exported_record(model)])]
    for team in filter(None, {layer.training_state.team for layer in moved}):
        if own is not None and own.token == team:
            records.append(own.record)
        # They may have been taken out of their model, or have trained outside its `fit`.
        records.append(unrecorded := Record())
        unrecorded.facts.unseen_training = True
    return records
