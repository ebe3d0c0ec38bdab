"""Looking at the loss and the optimizer that `compile` is given."""

import warnings
from typing import Any

import keras

from keras_pacbayes.models.objective import ModelObjective
from keras_pacbayes.network import graph
from keras_pacbayes.network.adapting.adapted import base_of


def check_loss(loss: Any, loss_weights: Any) -> None:
    if isinstance(loss, ModelObjective):
        if loss_weights is not None:
            raise ValueError(
                "`loss_weights` has no effect on `PacBayesLoss`, which averages the outputs. "
                "Choose among them with its `loss=`, or weight them with `sample_weight`."
            )
    elif any(isinstance(part, ModelObjective) for part in keras.tree.flatten(loss)):
        raise ValueError(
            "Pass one `PacBayesLoss` as `loss`, not a list or dict: it covers all outputs and "
            "counts the KL once. Its own `loss=` argument takes one loss per output."
        )


def warn_of_own_training(network: keras.Model) -> None:
    base = base_of(network)
    if graph.has_own_training(base):
        warnings.warn(
            f"The `train_step` and `compute_loss` of {base.name!r} are not used: its weights are "
            "the prior, and stay as they are. Train the prior with them first, move any "
            "augmentation into layers, or write a custom loop.",
            stacklevel=3,
        )


def with_loss_scaling(
    optimizer: keras.Optimizer | None, network: keras.Model
) -> keras.Optimizer | None:
    """Keras would decide this from the stochastic model's dtype policy, which is always float32."""
    if optimizer is None or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer
    if any(part.layer.dtype_policy.name == "mixed_float16" for part in graph.layers_of(network)):
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer
