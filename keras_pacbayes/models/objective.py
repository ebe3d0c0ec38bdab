"""What a model and its loss say to each other, also where that is a plain Keras model."""

import abc
import math
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, bases, graph
from keras_pacbayes.backend.keras_private import Untracked
from keras_pacbayes.backend.outputs import OutputInfo
from keras_pacbayes.backend.reference import Result, masks_of
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import LabelReader
from keras_pacbayes.models.distribution import ExposesDistributions, WeightDistribution
from keras_pacbayes.models.exported import exported_record
from keras_pacbayes.models.layers import COMPANIONS, Stochastic
from keras_pacbayes.models.record import BoundState, Record


class Draws(NamedTuple):
    """What the loss needs from the forward pass besides the outputs.

    Attributes:
        log_ratios: log prior - log posterior for each shard's draw.
        positions: those of lambda and xi. On JAX only the forward pass may see their variables.
        masks: the outputs' Keras masks by flat position.
        run_prior: runs the same batch with draws from the prior.
        inputs: the batch.
        run_again: runs other inputs with the same draws.
        is_drawn: False where the outputs are those of the posterior mean.
    """

    log_ratios: Tensor
    kl: Tensor
    positions: list[Tensor]
    masks: dict[int, Tensor]
    training: bool
    run_prior: Callable[[], Result]
    inputs: Nest = None
    run_again: Callable[[Nest], Result] | None = None
    is_drawn: bool = True


class Handoff(threading.local):
    """Carries tensors within one trace. A variable would drop their gradients.

    Each TensorFlow replica is traced in its own thread.
    """

    draws: Draws | None = None
    evaluating = False


class BoundOwner:
    """What `PacBayesLoss` trains: a `StochasticModel`, or a plain model's `Companion`."""

    distributions: Sequence[WeightDistribution]
    bound_state: BoundState
    record: Record

    def kl(self) -> float:
        """KL(posterior || prior) in nats, summed in float64 over distinct weights."""
        return math.fsum(each.exact_kl() for each in self.distributions)

    def log_priors(self) -> float:
        """Log of the number of priors that this one may have been picked from."""
        grids = (each.prior_count for each in self.distributions)
        return math.log(self.record.facts.candidates) + sum(map(math.log, grids))

    def stochastic_size(self) -> int:
        return sum(each.size for each in self.distributions)

    def set_sampling(self, sampling: str, shards: int) -> None:
        raise NotImplementedError

    def draws_for(self, outputs: Nest) -> Draws | None:
        """What the forward pass that gave `outputs` left for the loss."""
        raise NotImplementedError


class ModelObjective(bases.Loss, abc.ABC):
    """A loss that is a function of the whole stochastic model."""

    from_logits: bool | None

    @abc.abstractmethod
    def attach(self, model: BoundOwner) -> None:
        """Called by `compile`, also after loading."""

    @abc.abstractmethod
    def review(self) -> None:
        """Called when `fit` ends."""

    @abc.abstractmethod
    def label_check(self, sample: Batch) -> LabelReader:
        """Checks the loss on a few rows, and returns the check for the labels of any others."""


@keras.saving.register_keras_serializable("keras_pacbayes")
class Companion(BoundOwner, ExposesDistributions, bases.Layer):
    """Holds what a `StochasticModel` would, inside the model's first stochastic layer.

    Only there does Keras train and save it. To `PacBayesLoss` it stands in for the model.
    """

    def __init__(self, outputs: Sequence[Sequence[Any]], token: str | None = None) -> None:
        super().__init__(name="companion", dtype="float32")
        self.token = token or uuid.uuid4().hex
        self.bound_state, self.record = BoundState(), Record()
        self._outputs = Untracked(OutputInfo(*output) for output in outputs)
        self._members = Untracked([])
        self.built = True
        COMPANIONS[self.token] = self

    @property
    def distributions(self) -> Sequence[WeightDistribution]:  # type: ignore[override]
        return tuple(layer.weight_distribution for layer in self._members.items)

    def join(self, layer: Stochastic) -> None:
        layer.training_state.team = self.token
        self._members = Untracked([*self._members.items, layer])

    def set_sampling(self, sampling: str, shards: int) -> None:
        for layer in self._members.items:
            layer.training_state.sampling, layer.shards = sampling, shards

    def describe_outputs(self) -> list[OutputInfo]:
        return list(self._outputs.items)

    def draws_for(self, outputs: Nest) -> Draws:
        """Keras evaluates a plain model at its posterior mean, and then nothing was drawn."""
        log_ratios, kl, training = ops.zeros((self._members.items[0].shards,)), 0.0, False
        for layer in self._members.items:
            last, each = layer.training_state.last_draw, layer.weight_distribution
            if last.value is None:
                law = each.law()
                law.sample(backend.new_key(np.random.default_rng(0)), layer.shards)
                kl += law.kl()
            else:
                log_ratios, kl, training = log_ratios + last.value[0], kl + last.value[1], True
            last.value = None
        result = Result(outputs, masks_of(outputs), [])
        positions = self.bound_state.positions()
        # The posterior starts at the prior, so the first batches stand in for the prior's risk.
        return Draws(
            log_ratios, kl, positions, result.masks, training, lambda: result, is_drawn=training
        )

    def get_config(self) -> dict[str, Any]:
        return {"outputs": [list(output) for output in self._outputs.items], "token": self.token}


def companion_of(model: Any) -> Companion | None:
    companions = graph.layers_in(model, Companion) if isinstance(model, keras.Model) else []
    return companions[0] if companions else None


def inherited_records(model: keras.Model) -> list[Record]:
    """Those of the models that layers of `model` were exported from, or have trained in."""
    layers = graph.layers_in(model, Stochastic)
    moved = [layer for layer in layers if np.any(layer.weight_distribution.standardised()[0])]
    own, records = companion_of(model), [*filter(None, [exported_record(model)])]
    for team in filter(None, {layer.training_state.team for layer in moved}):
        # Layers that were taken out of their model have left its record behind.
        records.append(own.record if own is not None and own.token == team else Record())
        records[-1].facts.unseen_training = True
    return records
