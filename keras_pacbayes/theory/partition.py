"""log Z(xi lambda) - log Z(lambda) as an integral of mean risks over temperatures (A.1)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.bounds import paper
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.reading import Reading, read_labelled
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.models.exact_draws import exact_draw
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.network.reference import flattened, run_draws
from keras_pacbayes.theory.estimates import Estimate
from keras_pacbayes.weights.flat import flat_values, unflattened

_TREE_DEPTH = 4  # At most 15 gradients for each step.
_MOST_NUMBERS = 2**28


def log_partition_estimate(
    model: StochasticModel,
    x: Any,
    y: Any = None,
    *,
    lam: float,
    xi: float,
    loss: Any = "bounded_cross_entropy",
    temperatures: int = 8,
    chains: int = 8,
    steps: int = 300,
    draws: int = 4,
    from_logits: bool | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimates log Z(xi lam) - log Z(lam), where Z(b) is the prior's mean of exp(-b risk).

    The No-U-Turn sampler draws from the Gibbs distribution at each temperature, with all rows in
    every step, so this suits small models. `terms` has the standard error between chains, their
    largest R-hat (above 1.1, raise `steps`), and the paper's biased log-sum-exp estimate.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`.
        y: as for `certify`.
        lam: lambda, for the loss in its own units.
        xi: the lower end of the integral, as a share of `lam`.
        loss: as for `certify`. It must have a gradient, and may be `Unbounded`.
        temperatures: Gauss-Legendre points, on a log scale.
        chains: per temperature.
        steps: kept per chain, after as many to tune the step size.
        draws: posterior draws for the log-sum-exp estimate.
        from_logits: as for `certify`.
        seed: seeds the chains and the draws.
    """
    model = require_stochastic(model, "log_partition_estimate")
    if not all(each.has_plain_prior for each in model.distributions):
        raise ValueError("`model` must have a plain prior, without `subspace` or `next_stage`.")
    lam, xi = validate.positive("lam", lam), validate.fraction("xi", xi, 0.01)
    nodes, weights = np.polynomial.legendre.leggauss(validate.integer("temperatures", temperatures))
    chains, steps = validate.integer("chains", chains, 2), validate.integer("steps", steps, 10)
    draws, seed = validate.integer("draws", draws), validate.integer("seed", seed, minimum=0)
    rows, scoring = read_labelled(
        Posterior(model), Given(x, y), Reading(loss, "natural", from_logits)
    )
    risks_of = _risk_function(model, rows, scoring, temperatures * chains)
    tilts = lam * xi ** ((1 - nodes) / 2)

    risks = _sampled_risks(model, risks_of, tilts, chains, steps, seed)
    integrals = (weights * tilts * -math.log(xi) / 2) @ risks.mean(axis=0)
    drawn = [exact_draw(model, seed, number) for number in range(draws)]
    flat = np.stack([np.concatenate([value.ravel() for value in each.values]) for each in drawn])
    shards = paper.Shards(
        np.asarray(risks_of(ops.convert_to_tensor(flat)), np.float64),
        -np.array([each.log_ratio for each in drawn]),
        np.ones(draws, bool),
    )
    cool, hot = (paper.log_partition_estimate(shards, tilt) for tilt in (xi * lam, lam))
    terms = {
        "standard_error": float(integrals.std(ddof=1) / math.sqrt(chains)),
        "largest_r_hat": _largest_r_hat(risks),
        "log_sum_exp_estimate": float(cool - hot),
    }
    return Estimate(float(integrals.mean()), "integral", terms)


def _largest_r_hat(risks: np.ndarray) -> float:
    from tensorflow_probability import mcmc

    ratios = mcmc.potential_scale_reduction(risks.swapaxes(1, 2))
    return float(np.sqrt(np.nan_to_num(ratios, nan=1.0)).max())  # NaN: the risk is a constant.


def _risk_function(
    model: StochasticModel, rows: Rows, loss: ModelLoss, states: int
) -> Callable[..., Tensor]:
    """From weights shaped (draws, size) to each draw's risk on all rows."""
    if not loss.is_smooth():
        raise ValueError(f"The sampler needs a loss with a gradient, and {loss.name!r} has none.")
    per_row = sum(leaf[0].size for leaf in keras.tree.flatten(rows.probe.x))
    if states * (model.stochastic_size() + rows.census.rows * per_row) > _MOST_NUMBERS:
        raise ValueError(
            "Every chain holds all weights and rows, and that is too large here. Use fewer rows, "
            "`chains` or `temperatures`, or make fewer layers stochastic."
        )
    tensors = to_tensors((*rows.source.prepared().first_rows(rows.census.rows),))
    key = backend.new_key(np.random.default_rng(0))

    def risks(flat: Tensor) -> Tensor:
        x, y = keras.tree.map_structure(lambda a: ops.repeat(a[None], flat.shape[0], 0), tensors)
        result = run_draws(model.network, unflattened(model.centres(), flat), x, key)
        values = loss.rows(*keras.tree.map_structure(flattened, (y, *result[:2]))).values
        return loss.unit * ops.mean(ops.reshape(values, (flat.shape[0], -1)), axis=1)

    return risks


def _sampled_risks(
    model: StochasticModel,
    risks_of: Callable[[Tensor], Tensor],
    tilts: np.ndarray,
    chains: int,
    steps: int,
    seed: int,
) -> np.ndarray:
    """Shaped (steps, temperatures, chains). The chains move in units of the prior's scale."""
    from tensorflow_probability import experimental, mcmc

    layers, centre = model.distributions, flat_values(model.centres())
    sizes = [each.size for each in layers]
    scales = np.repeat([each.prior_scale for each in layers], sizes).astype(np.float32)
    power = np.repeat([each.family.power for each in layers], sizes).astype("f4")
    tensorflow_risks = backend.for_tensorflow(risks_of, model.variables)
    shape, tilt = (len(tilts), chains, len(centre)), tilts[:, None].astype(np.float32)

    def energy(state: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.abs(state) ** power / power, axis=-1)

    def log_density(state: tf.Tensor) -> tf.Tensor:
        risks = tensorflow_risks(tf.reshape(centre + scales * state, (-1, len(centre))))
        return -energy(state) - tilt * tf.reshape(risks, shape[:2])

    def risk(state: tf.Tensor, results: Any) -> tf.Tensor:
        return -(results.inner_results.target_log_prob + energy(state)) / tilt

    @tf.function(autograph=False)
    def run(start: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        sampler = mcmc.NoUTurnSampler(log_density, tf.fill((shape[0], 1, 1), 0.05), _TREE_DEPTH)
        tuned = mcmc.DualAveragingStepSizeAdaptation(sampler, steps)
        # Unlike `mcmc.sample_chain`, this keeps the risks alone, and not every state.
        chain = experimental.mcmc.sample_chain(tuned, 2 * steps, start, trace_fn=risk, seed=key)
        return chain.trace[steps:]

    noise = np.random.default_rng(seed)
    start, key = noise.normal(size=shape), noise.integers(2**31, size=2)
    return np.asarray(run(tf.constant(start, "float32"), tf.constant(key, "int32")), np.float64)
