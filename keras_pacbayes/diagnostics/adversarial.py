"""`adversarial_examples`."""

import functools
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._support import validate
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.forward.attack import PGD, Threat, check_attack, perturbed
from keras_pacbayes.guarantees.reading import Reading, open_labelled
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.models.predictors import Fixed, keras_predictor
from keras_pacbayes.models.preprocessor_checks import reject_attack
from keras_pacbayes.network.inputs import check_values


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
        loss: as for `SelectiveClassifier`.
        from_logits: as for `SelectiveClassifier`.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> moved = adversarial_examples(net, np.zeros((2, 4)), [0, 1], attack=kpb.PGD(0.5))
    >>> float(abs(moved).max())
    0.5
    """
    if check_attack(attack) is None:
        raise ValueError("`attack` must be a `kpb.PGD`. Received: None")
    draws = validate.integer("draws", draws)
    batch_size = validate.integer("batch_size", batch_size)
    noise = np.random.default_rng(validate.integer("seed", seed, minimum=0))
    predictor = keras_predictor(model)
    source, scoring = open_labelled(predictor, Given(x, y), Reading(loss, from_logits=from_logits))
    reject_attack(source)
    threat = Threat(attack, scoring, "`adversarial_examples`")
    evaluator = predictor.evaluator(threat)

    def gradient(classes: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        total = np.zeros(inputs.shape)
        for _ in range(1 if isinstance(predictor, Fixed) else draws):
            values = predictor.draw(noise)
            total += evaluator.slope(classes, values, backend.new_key(noise), 1, inputs)
        return total

    parts: list[np.ndarray] = []
    for batch in source.batches_of(batch_size):
        check_values(network_of(model), batch, batch_size * len(parts))
        of_batch = functools.partial(gradient, threat.classes(batch.y))
        parts.append(perturbed(attack, batch.x, of_batch, noise))
    return np.concatenate(parts)
