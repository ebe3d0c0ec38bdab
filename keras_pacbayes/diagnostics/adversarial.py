"""`adversarial_examples`."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _arguments, _backend
from keras_pacbayes.certification.sample import open_labelled
from keras_pacbayes.losses.decisions import DecisionRule
from keras_pacbayes.models.attack import PGD, Threat, check_attack, perturbed
from keras_pacbayes.models.inference import FixedWeights, one_draw
from keras_pacbayes.models.inputs import check_values
from keras_pacbayes.models.stochastic_model import StochasticModel, network_of


def adversarial_examples(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    attack: PGD,
    draws: int = 8,
    seed: int = 0,
    batch_size: int = 256,
    loss: Any = "zero_one",
    from_logits: bool | None = None,
) -> np.ndarray:
    """The inputs after `attack`, which at each step averages the gradient over new draws.

    Args:
        model: a stochastic model, or a plain one.
        x: one array of floats, or a dataset.
        y: the true labels; None with a dataset.
        attack: a `PGD`.
        draws: draws per step. A plain model is run once.
        seed: seeds the draws and the random start.
        batch_size: rows attacked together.

    `loss` and `from_logits` are those of `SelectiveClassifier`.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> moved = adversarial_examples(net, np.zeros((2, 4)), [0, 1], attack=kpb.PGD(0.5))
    >>> float(abs(moved).max())
    0.5
    """
    if check_attack(attack) is None:
        raise ValueError("`attack` must be a `kpb.PGD`. Received: None")
    draws = _arguments.integer("draws", draws)
    batch_size = _arguments.integer("batch_size", batch_size)
    noise = np.random.default_rng(_arguments.integer("seed", seed, minimum=0))
    source, checked = open_labelled(model, x, y, loss, from_logits)
    threat = Threat(attack, DecisionRule.of(checked.loss, "`adversarial_examples`"))
    is_stochastic = isinstance(model, StochasticModel)
    run = FixedWeights(network_of(model), model.centres() if is_stochastic else [], threat)

    def gradient(classes: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        total = np.zeros(inputs.shape)
        for _ in range(draws if is_stochastic else 1):
            values = one_draw(model, noise) if is_stochastic else []
            key = ops.convert_to_tensor(_backend.new_key(noise))
            total += run.gradient(inputs, classes, values, key)
        return total

    parts: list[np.ndarray] = []
    for batch in source.batches_of(batch_size):
        check_values(network_of(model), batch, batch_size * len(parts))
        of_batch = functools.partial(gradient, checked.read_labels(batch)[0])
        parts.append(perturbed(attack, batch.x, of_batch, noise))
    return np.concatenate(parts)
