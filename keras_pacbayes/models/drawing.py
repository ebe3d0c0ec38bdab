"""The forward pass of `fit` and `evaluate`, with weights drawn from the posterior."""

import functools
from collections.abc import Sequence

import keras

from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.models.bound_state import BoundState
from keras_pacbayes.models.objective import Draws
from keras_pacbayes.network.reference import Result
from keras_pacbayes.weights.laws import PriorLaw
from keras_pacbayes.weights.noise import NoiseStream


def run_with_draws(
    runner: Runner,
    inputs: Nest,
    noise: NoiseStream,
    shards: int,
    bound_state: BoundState,
    training: bool,
    live_statistics: Sequence[keras.Variable],
) -> tuple[Nest, Draws]:
    """Returns the outputs and what the loss needs besides. Updates `live_statistics`."""
    count = len(runner.distributions)
    keys = noise.next_keys(2 * count + 1)
    prior_keys, network_key = keys[count:], keys[-1]
    posteriors = runner.posteriors()
    drawn = runner.draw(posteriors, keys, shards)
    run = functools.partial(
        runner.run_batch, drawn, key=network_key, training=training, updatable=live_statistics
    )
    result = run(inputs)
    for statistic, value in zip(live_statistics, result.updates, strict=True):
        statistic.assign(value)

    draws = Draws(
        log_ratios=drawn.log_ratios,
        kl=sum(posterior.kl() for posterior in posteriors),
        positions=bound_state.positions(),
        masks=result.masks,
        training=training,
        run_prior=functools.partial(_run_prior, runner, inputs, shards, prior_keys, network_key),
        inputs=inputs,
        run_again=run,
    )
    return result.with_masks(), draws


def _run_prior(
    runner: Runner, inputs: Nest, shards: int, keys: Tensor, network_key: Tensor
) -> Result:
    whole = Runner(runner.network, runner.distributions)
    priors = [PriorLaw(each) for each in runner.distributions]
    return whole.run_batch(whole.draw(priors, keys, shards), inputs, network_key)
