"""The localized-priors paper's own figures, which are estimates and not bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.bounds import paper
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.guarantees.reading import Reading, read_labelled
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_FORMULAS: dict[str, Callable[[Terms, paper.Shards, float, float, paper.Grid], paper.Breakdown]] = {
    "equation3": paper.equation3_by_sampling,
    "algorithm1": paper.algorithm1,
}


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
    formula = _FORMULAS[validate.choice("method", method, _FORMULAS)]
    delta = validate.fraction("delta", delta, 0.05)
    count = validate.optional_integer("shards", shards) or model.shards
    batch_size = validate.integer("batch_size", batch_size)
    noise = np.random.default_rng(validate.integer("seed", seed, minimum=0))
    rows, scoring = read_labelled(
        Posterior(model), Given(x, y), Reading(loss, "natural", from_logits)
    )
    if rows.n < MINIMUM_ROWS:
        raise ValueError(f"`x` must have at least {MINIMUM_ROWS} rows. It has {rows.n}.")
    grid = paper.Grid(rows.n)
    if isinstance(compiled := getattr(model, "loss", None), PacBayesLoss):
        grid = paper.Grid(rows.n, compiled.grid.alpha, compiled.grid.zeta)
    lam, xi = model.bound_state.exact_lambda_and_xi(grid)
    kl, run = model.kl(), _scored_shards(model, scoring, count, noise)

    totals = np.zeros(3)
    for chunk, _ in rows.chunks():
        for batch in chunk.slices(batch_size):
            risk, drawn = run(batch)
            terms = Terms(risk, kl, rows.n, delta, model.log_priors())
            value = formula(terms, drawn, lam, xi, grid).value
            means = [value, risk, paper.effective_sample_size(drawn, xi * lam)]
            totals += batch.size / rows.n * np.array(means)
    value, risk, effective = totals.tolist()
    value, risk = (each * scoring.unit for each in (value, risk))
    numbers = {"empirical_risk": risk, "kl": kl, "n": rows.n, "lambda": lam, "xi": xi}
    return Estimate(value, method, {**numbers, "shards": count, "effective_sample_size": effective})


def _scored_shards(
    model: StochasticModel, loss: ModelLoss, count: int, noise: np.random.Generator
) -> Callable[[Batch], tuple[float, paper.Shards]]:
    runner = Runner(model.network, model.distributions)

    def traced(inputs: Nest, key: Tensor) -> tuple[Nest, Nest, Tensor]:
        keys = backend.split_key(key, len(model.distributions) + 1)
        drawn = runner.draw(runner.posteriors(), keys, count)
        result = runner.run_batch(drawn, inputs, keys[-1])
        return result.outputs, result.masks, drawn.log_ratios

    compiled = backend.compiled(traced, model.variables)

    def run(batch: Batch) -> tuple[float, paper.Shards]:
        key = backend.new_key(noise)
        outputs, masks, log_ratios = to_numpy(compiled(to_tensors(batch.x), key))
        losses = loss.measure(batch.y, outputs, masks)
        shard = np.arange(batch.size) % count
        sizes = np.bincount(shard, minlength=count)
        risks = np.bincount(shard, losses, count) / np.maximum(sizes, 1)
        return float(losses.mean()), paper.Shards(risks, log_ratios.astype(np.float64), sizes > 0)

    return run
