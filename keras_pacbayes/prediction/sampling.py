"""`sample_predictions`."""

from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.blanks import without_blanks
from keras_pacbayes.data.reading.sources import open_source
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.network.inputs import check_values


def sample_predictions(
    model: StochasticModel,
    x: Any,
    draws: int = 8,
    *,
    seed: int | None = None,
    batch_size: int = 256,
) -> Nest:
    """The outputs of networks drawn from the posterior, in inference mode.

    Args:
        model: the result of `make_stochastic`.
        x: inputs, or a dataset.
        draws: how many networks to draw. Each runs on all of `x`.
        seed: fixes the draws. By default every call has new ones.
        batch_size: rows per forward pass. It does not affect the draws.

    Returns:
        An array shaped `(draws, len(x), ...)`, or one for each of several outputs.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> sample_predictions(model, np.ones((5, 4)), draws=2).shape
    (2, 5, 3)
    """
    model = require_stochastic(model, "sample_predictions")
    draws = validate.integer("draws", draws)
    batch_size = validate.integer("batch_size", batch_size)
    seeds = np.random.SeedSequence(validate.optional_integer("seed", seed, minimum=0))
    gibbs = Posterior(model)
    source = open_source(x, None, gibbs.form, needs_labels=False)
    gibbs.trial(without_blanks(source.trial_rows(2)).x)
    evaluator = gibbs.evaluator()
    weight_seeds, noise = seeds.spawn(draws), np.random.default_rng(seeds)
    parts: list[list[Nest]] = [[] for _ in range(draws)]
    rows = 0
    for chunk in source.prepared().chunks():
        check_values(model.network, chunk._replace(y=None), rows)
        rows += chunk.size
        for outputs, weight_seed in zip(parts, weight_seeds, strict=True):
            weights = gibbs.draw(np.random.default_rng(weight_seed))
            outputs.append(evaluator.in_batches(chunk, batch_size, noise, weights).values)
    joined = [keras.tree.map_structure(lambda *a: np.concatenate(a), *outputs) for outputs in parts]
    return keras.tree.map_structure(lambda *a: np.stack(a), *joined)
