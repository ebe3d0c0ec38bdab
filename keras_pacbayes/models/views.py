"""A plain model that trains on a bound, seen as the `StochasticModel` that it stands for."""

from typing import Any

import keras

from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.companion import companion_of
from keras_pacbayes.models.settings import Settings
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.network.outputs import describe_outputs, made_up_inputs


def as_stochastic(model: Any) -> Any:
    """For a plain model that trains on a bound, a view that shares all of its state."""
    if isinstance(model, StochasticModel) or (companion := companion_of(model)) is None:
        return model
    parts = graph.layers_of(model)
    if any(isinstance(part.layer, StochasticModel) for part in parts):
        return model
    choices = [
        (i, part.path, ()) for i, part in enumerate(parts) if isinstance(part.layer, Stochastic)
    ]
    # Not the companion's: they are stale if an activation was added since.
    inputs = made_up_inputs(model)
    outputs = None if inputs is None else describe_outputs(model, inputs)
    view = StochasticModel(model, Settings(choices, outputs), seed=0, companion=companion)
    view.loss = getattr(model, "loss", None)
    return view


def is_view(model: keras.Model) -> bool:
    """Whether `as_stochastic` made it, so that the user predicts with its network instead."""
    if not isinstance(model, StochasticModel):
        return False
    companion = companion_of(model.network)
    return companion is not None and companion.record is model.record


def require_stochastic(model: Any, caller: str) -> StochasticModel:
    if isinstance(model := as_stochastic(model), StochasticModel):
        return model
    if isinstance(model, keras.Layer) and graph.layers_in(model, Stochastic):
        state = "has stochastic layers, but has not been given to `PacBayesLoss`"
    else:
        state = "has no stochastic layer"
    raise ValueError(
        f"`{caller}` needs the model that `make_stochastic` returns, and `model` {state}. Call "
        '`kpb.make_stochastic(model, prior_source="untrained")`, or with `prior_data=` if it has '
        f"been trained. Received: an object of type {type(model).__name__}"
    )
