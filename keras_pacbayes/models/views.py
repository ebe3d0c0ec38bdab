"""A model of `kpb.layers` as a `StochasticModel`, which shares all of its state and trains it."""

from typing import Any

import keras
import wrapt

from keras_pacbayes.backend import graph, keras_private
from keras_pacbayes.backend.outputs import OutputInfo, describe_outputs, made_up_inputs
from keras_pacbayes.models.fitting import Method, Trainer
from keras_pacbayes.models.layers import DROPS_THE_KL, Stochastic
from keras_pacbayes.models.objective import Companion, ModelObjective, companion_of
from keras_pacbayes.models.stochastic_model import Settings, StochasticModel


def as_stochastic(model: Any) -> Any:
    """For a plain model that trains on a bound, a view that shares all of its state."""
    if isinstance(model, StochasticModel) or (companion := companion_of(model)) is None:
        return model
    if graph.layers_in(model, StochasticModel):
        return model
    # Not the companion's outputs: they are stale if an activation was added since.
    return _view(model, companion, _described(model))


def drawable(model: Any, caller: str) -> StochasticModel:
    """Weights can be drawn from `kpb.layers` even if they have not met `PacBayesLoss`."""
    is_plain = isinstance(model, keras.Model) and not graph.layers_in(model, StochasticModel)
    if is_plain and graph.layers_in(model, Stochastic) and companion_of(model) is None:
        return _view(model, None, _described(model))
    return require_stochastic(model, caller)


def trained_as_view(model: keras.Model, companion: Companion) -> StochasticModel:
    """The view through which a model of `kpb.layers` compiles and fits from now on."""
    return (Trainer.of(model) or _new_trainer(model, companion)).stochastic


def _new_trainer(model: keras.Model, companion: Companion) -> Trainer:
    keras_private.list_for_torch(model)
    return Trainer(model, _view(model, companion, companion.describe_outputs()))


def _view(
    model: keras.Model, companion: Companion | None, outputs: list[OutputInfo] | None
) -> StochasticModel:
    parts = enumerate(graph.layers_of(model))
    choices = [(i, part.path, ()) for i, part in parts if isinstance(part.layer, Stochastic)]
    view = StochasticModel(model, Settings(choices, outputs), seed=0, companion=companion)
    view.loss = getattr(model, "loss", None)
    return view


def _described(model: keras.Model) -> list[OutputInfo] | None:
    inputs = made_up_inputs(model)
    return None if inputs is None else describe_outputs(model, inputs)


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
        state = "has no stochastic layer. For a finished model and a test set, call `holdout_bound`"
    raise ValueError(
        f"`{caller}` needs the model that `make_stochastic` returns, and `model` {state}. To "
        'convert it, call `kpb.make_stochastic(model, prior_source="untrained")`. If it has been '
        "trained, pass `prior_data=` instead. Received: an object of type "
        f"{type(model).__name__}"
    )


def _compile(original: Method, model: keras.Model, args: Any, kwargs: Any) -> None:
    """Wraps `keras.Model.compile`, and leaves any model without a posterior to Keras.

    Only here does a loaded model meet its loss. Nor could a loss extend `compile` in time, since
    in `model.compile("adam", PacBayesLoss(model, n))` Python looks the method up first.
    """
    trainer, loss = Trainer.of(model), args[1] if len(args) > 1 else kwargs.get("loss")
    if trainer:
        trainer.compile(original, *args, **kwargs)
        if model.optimizer and not model.optimizer.built:  # Or `load_weights` would skip it.
            model.optimizer.build(model.trainable_variables)
    elif isinstance(loss, ModelObjective) and (companion := companion_of(model)):
        _new_trainer(model, companion).compile(original, *args, **kwargs)
    else:
        original(*args, **kwargs)


def _fit(original: Method, model: keras.Model, args: Any, kwargs: Any) -> Any:
    """The layers would refuse too, but within a step, which on JAX costs the model its weights."""
    loss = getattr(model, "loss", None)
    if not (loss is None or isinstance(loss, ModelObjective) or graph.has_own_training(model)):
        layers = graph.layers_in(model, Stochastic)
        if any(each.trainable and each.training_state.needs_its_kl for each in layers):
            raise ValueError(DROPS_THE_KL)
    return original(*args, **kwargs)


wrapt.wrap_function_wrapper(keras.Model, "compile", _compile)
wrapt.wrap_function_wrapper(keras.Model, "fit", _fit)
