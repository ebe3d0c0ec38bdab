"""The localized-priors paper's own figures, which are estimates and not bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.reference import flattened, run_draws, run_with
from keras_pacbayes.backend.tensors import as_array, to_numpy, to_tensors
from keras_pacbayes.bounds import localized
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.guarantees.reading import Reading, read_labelled, read_unlabelled
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.losses.regression import require_bounded
from keras_pacbayes.models.distribution import flat_values, unflattened
from keras_pacbayes.models.predictors import Fixed, Posterior, exact_draw
from keras_pacbayes.models.runner import Runner
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_FORMULAS: dict[str, Callable[..., localized.Breakdown]] = {
    "equation3": localized.equation3_by_sampling,
    "algorithm1": localized.algorithm1,
}

_TREE_DEPTH = 4  # At most 15 gradients for each step.
_MOST_NUMBERS = 2**28  # In the chains, or in a Jacobian.


@dataclass(frozen=True)
class Estimate:
    """A number with no guarantee. The true risk may be higher.

    Attributes:
        value: the estimate.
        method: the formula.
        terms: the numbers behind it.
    """

    value: float
    method: str
    terms: dict[str, float]

    def __str__(self) -> str:
        terms = "".join(f"\n  {name:24}{value:,.6g}" for name, value in self.terms.items())
        return (
            f"{self.method} estimate: {self.value:.4g}. This is not a certificate: the true risk "
            f"may be higher.{terms}"
        )


def estimate(
    model: StochasticModel,
    x: Any,
    y: Any = None,
    *,
    method: str = "equation3",
    delta: float = 0.05,
    loss: Any = "zero_one",
    shards: int | None = None,
    batch_size: int = 128,
    from_logits: bool | None = None,
    seed: int = 0,
) -> Estimate:
    """The paper's Eq. 3 or Algorithm 1 at the model's lambda and xi, averaged over batches.

    Both rest on importance sampling that is biased to the unsafe side, so neither is a bound.
    `terms["effective_sample_size"]` is near 1 where a single draw carries all the weight.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`.
        y: as for `certify`.
        method: "equation3" or "algorithm1".
        delta: the failure probability inside the formula.
        loss: as for `certify`.
        shards: draws per batch. The default is that of the model's `PacBayesLoss`.
        batch_size: rows per batch.
        from_logits: as for `certify`.
        seed: seeds the draws.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> estimate(model, x, x[:, 0] > 0, method="algorithm1").terms["kl"]
    0.0
    """
    model = require_stochastic(model, "estimate")
    require_bounded(loss)
    formula = _FORMULAS[checks.choice("method", method, _FORMULAS)]
    delta = checks.fraction("delta", delta, 0.05)
    count = checks.optional_integer("shards", shards) or model.shards
    batch_size = checks.integer("batch_size", batch_size)
    noise = np.random.default_rng(checks.integer("seed", seed, minimum=0))
    reading = Reading(loss, "natural", from_logits)
    rows, scoring = read_labelled(Posterior(model), Given(x, y), reading)
    if rows.n < MINIMUM_ROWS:
        raise ValueError(f"`x` must have at least {MINIMUM_ROWS} rows. It has {rows.n}.")
    grid = localized.Grid(rows.n)
    if isinstance(compiled := getattr(model, "loss", None), PacBayesLoss):
        grid = localized.Grid(rows.n, compiled.grid.alpha, compiled.grid.zeta)
    lam, xi = model.bound_state.exact_lambda_and_xi(grid)
    kl, runner = model.kl(), Runner(model.network, model.distributions)

    def traced(inputs: Nest, key: Tensor) -> tuple[Nest, Nest, Tensor]:
        keys = backend.split_key(key, len(model.distributions) + 1)
        drawn, _ = runner.draw_posteriors(keys, count)
        result = runner.run_batch(drawn, inputs, keys[-1])
        return result.outputs, result.masks, drawn.log_ratios

    run, totals = backend.compiled(traced, model.variables), np.zeros(3)
    for chunk, _ in rows.chunks():
        for batch in chunk.slices(batch_size):
            outputs, masks, log_ratios = to_numpy(run(to_tensors(batch.x), backend.new_key(noise)))
            losses, shard = scoring.measure(batch.y, outputs, masks), np.arange(batch.size) % count
            risk, sizes = float(losses.mean()), np.bincount(shard, minlength=count)
            risks = np.bincount(shard, losses, count) / np.maximum(sizes, 1)
            drawn = localized.Shards(risks, log_ratios.astype(np.float64), sizes > 0)
            terms = Terms(risk, kl, rows.n, delta, model.log_priors())
            value = formula(terms, drawn, lam, xi, grid).value
            means = [value, risk, localized.effective_sample_size(drawn, xi * lam)]
            totals += batch.size / rows.n * np.array(to_numpy(means))
    value, risk, effective = totals.tolist()
    value, risk = (each * scoring.unit for each in (value, risk))
    numbers = {"empirical_risk": risk, "kl": kl, "n": rows.n, "lambda": lam, "xi": xi}
    return Estimate(value, method, {**numbers, "shards": count, "effective_sample_size": effective})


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
    lam, xi = checks.positive("lam", lam), checks.fraction("xi", xi, 0.01)
    nodes, weights = np.polynomial.legendre.leggauss(checks.integer("temperatures", temperatures))
    chains, steps = checks.integer("chains", chains, 2), checks.integer("steps", steps, 10)
    draws, seed = checks.integer("draws", draws), checks.integer("seed", seed, minimum=0)
    reading = Reading(loss, "natural", from_logits)
    rows, scoring = read_labelled(Posterior(model), Given(x, y), reading)
    risks_of = _risk_function(model, rows, scoring, temperatures * chains)
    tilts = lam * xi ** ((1 - nodes) / 2)

    risks, r_hat = _sampled_risks(model, risks_of, tilts, chains, steps, seed)
    integrals = (weights * tilts * -math.log(xi) / 2) @ risks.mean(axis=0)
    drawn = [exact_draw(model, seed, number) for number in range(draws)]
    flat = np.stack([np.concatenate([value.ravel() for value in each.values]) for each in drawn])
    shards = localized.Shards(
        as_array(risks_of(ops.convert_to_tensor(flat)), np.float64),
        -np.array([each.log_ratio for each in drawn]),
        np.ones(draws, bool),
    )
    cool, hot = (localized.log_partition_estimate(shards, tilt) for tilt in (xi * lam, lam))
    terms = {
        "standard_error": float(integrals.std(ddof=1) / math.sqrt(chains)),
        "largest_r_hat": r_hat,
        "log_sum_exp_estimate": float(cool - hot),
    }
    return Estimate(float(integrals.mean()), "integral", terms)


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
) -> tuple[np.ndarray, float]:
    """Shaped (steps, temperatures, chains), and their largest R-hat."""
    from tensorflow_probability import experimental, mcmc

    layers, centre = model.distributions, flat_values(model.centres())
    sizes = [each.size for each in layers]
    scales = np.repeat([each.prior_scale for each in layers], sizes).astype(np.float32)
    power = np.repeat([each.family.power for each in layers], sizes).astype("f4")
    tensorflow_risks = backend.for_tensorflow(risks_of, model.variables)
    shape, tilt = (len(tilts), chains, len(centre)), tilts[:, None].astype(np.float32)

    def energy(state: Tensor) -> Tensor:  # A state is in units of the prior's scale.
        return tf.reduce_sum(tf.abs(state) ** power / power, axis=-1)

    def log_density(state: Tensor) -> Tensor:
        risks = tensorflow_risks(tf.reshape(centre + scales * state, (-1, len(centre))))
        return -energy(state) - tilt * tf.reshape(risks, shape[:2])

    def risk(state: Tensor, results: Any) -> Tensor:
        return -(results.inner_results.target_log_prob + energy(state)) / tilt

    @tf.function(autograph=False)
    def run(start: Tensor, key: Tensor) -> Tensor:
        sampler = mcmc.NoUTurnSampler(log_density, tf.fill((shape[0], 1, 1), 0.05), _TREE_DEPTH)
        tuned = mcmc.DualAveragingStepSizeAdaptation(sampler, steps)
        # Unlike `mcmc.sample_chain`, this keeps the risks alone, and not every state.
        chain = experimental.mcmc.sample_chain(tuned, 2 * steps, start, trace_fn=risk, seed=key)
        return chain.trace[steps:]

    noise = np.random.default_rng(seed)
    start, key = noise.normal(size=shape), noise.integers(2**31, size=2)
    risks = np.asarray(run(tf.constant(start, "float32"), tf.constant(key, "int32")), np.float64)
    ratios = mcmc.potential_scale_reduction(risks.swapaxes(1, 2))  # NaN where the risk is constant.
    return risks, float(np.sqrt(np.nan_to_num(ratios, nan=1.0)).max())


@dataclass(frozen=True)
class NtkDiagnostics:
    """Of the empirical neural tangent kernel J J^T, with no division by the width.

    Attributes:
        smallest_eigenvalue: at the initial weights. The theorem needs it above 0.
        largest_eigenvalue: at the initial weights.
        drift: the kernel's change in training, relative to its size (Frobenius norms).
        linearisation_gap: the largest difference between the trained network's outputs and those
            of its linearisation at the initial weights.
    """

    smallest_eigenvalue: float
    largest_eigenvalue: float
    drift: float
    linearisation_gap: float


def wide_network_estimate(
    *,
    linearised_risk: float,
    n: int,
    width: int,
    kl_constant: float,
    lam: float,
    xi: float,
    delta: float = 0.05,
) -> Estimate:
    """The formula of Theorem 3.2. Its first argument and `kl_constant` cannot be known from data.

    Args:
        linearised_risk: the linearised network's risk on new data.
        n: the number of training examples.
        width: that of the hidden layers.
        kl_constant: the paper's C_KL.
        lam: lambda.
        xi: the localization, from 0 to below 1.
        delta: the failure probability inside the formula.

    Example:

    >>> settings = {"n": 60_000, "width": 1024, "kl_constant": 1e4, "lam": 6000, "xi": 0.01}
    >>> round(wide_network_estimate(linearised_risk=0.02, **settings).value, 4)
    0.0246
    """
    kl = checks.positive("kl_constant", kl_constant) / checks.integer("width", width)
    if checks.probability("xi", xi) == 1:
        raise ValueError("`xi` must be below 1. Received: xi=1")
    risk = checks.probability("linearised_risk", linearised_risk)
    n, lam = checks.integer("n", n), checks.positive("lam", lam)
    delta = checks.fraction("delta", delta, 0.05)
    value = localized.wide_network_bound(risk, n, lam, xi, kl, delta) if lam < 2 * n else math.inf
    if math.isinf(value):
        raise ValueError("The theorem needs g(lam / n) lam / n < 1 - xi. Lower `lam` or `xi`.")
    terms = {"linearised_risk": risk, "kl": kl, "lambda": lam, "xi": xi}
    return Estimate(value, "theorem 3.2", terms)


def ntk_diagnostics(
    model: keras.Model, initial_weights: Sequence[np.ndarray], x: Any
) -> NtkDiagnostics:
    """How far a trained network is from the linear regime that Theorem 3.2 assumes.

    Args:
        model: a plain Keras model, after training.
        initial_weights: what `model.get_weights()` gave before training.
        x: a few dozen inputs. The Jacobian has a row for each of their outputs.
    """
    if not isinstance(model, keras.Model) or isinstance(model, StochasticModel):
        raise ValueError("`model` must be a plain Keras model.")
    if [np.shape(w) for w in initial_weights] != [tuple(w.shape) for w in model.weights]:
        raise ValueError(
            "`initial_weights` must be what `model.get_weights()` gave before training."
        )
    rows = read_unlabelled(Fixed(model), Given(x), Reading(duplicates="natural"))
    variables = model.trainable_weights
    inputs = to_tensors(rows.source.prepared().first_rows(rows.census.rows).x)
    by_id = dict(zip(map(id, model.weights), initial_weights, strict=True))
    start = np.concatenate([np.ravel(by_id[id(v)]) for v in variables]).astype(np.float32)
    end = flat_values(variables)

    def outputs(flat: Tensor) -> Tensor:
        leaves = keras.tree.flatten(run_with(model, unflattened(variables, flat), inputs).outputs)
        return ops.concatenate([ops.reshape(ops.cast(leaf, "float32"), (-1,)) for leaf in leaves])

    before, after = (as_array(outputs(ops.array(flat)), np.float64) for flat in (start, end))
    if len(before) * max(len(start), len(before)) > _MOST_NUMBERS:
        raise ValueError(
            f"A Jacobian of {len(before):,} by {len(start):,} is too large. Pass fewer rows."
        )
    row = backend.compiled(
        lambda flat, index: backend.gradient(lambda at: ops.take(outputs(at), index), flat),
        model.variables,
    )
    first, last = (
        np.array(to_numpy([row(ops.array(flat), ops.array(i)) for i in range(len(before))]), "f8")
        for flat in (start, end)
    )
    kernel = first @ first.T
    eigenvalues = np.linalg.eigvalsh(kernel)
    return NtkDiagnostics(
        float(eigenvalues[0]),
        float(eigenvalues[-1]),
        float(np.linalg.norm(last @ last.T - kernel) / np.linalg.norm(kernel)),
        float(np.abs(after - before - first @ (end - start)).max()),
    )
