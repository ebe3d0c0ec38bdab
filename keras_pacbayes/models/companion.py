"""What lets a plain Keras model of `kpb.layers` train on a bound and keep a record."""

import uuid
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend, bases
from keras_pacbayes._backend.keras_private import Untracked
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.layers.stochastic import COMPANIONS, Stochastic
from keras_pacbayes.models.bound_state import BoundState
from keras_pacbayes.models.exported import exported_record
from keras_pacbayes.models.objective import BoundOwner, Draws
from keras_pacbayes.models.record import Record
from keras_pacbayes.network import graph
from keras_pacbayes.network.outputs import OutputInfo
from keras_pacbayes.network.reference import Result, masks_of
from keras_pacbayes.weights.distribution import WeightDistribution


@keras.saving.register_keras_serializable("keras_pacbayes")
class Companion(BoundOwner, bases.Layer):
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

    def __dir__(self) -> list[str]:
        """Keras would save a second copy of whatever a listed property gives."""
        return [name for name in super().__dir__() if name != "distributions"]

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
