"""What networks drawn from the posterior predict: their outputs, or their joint distribution."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Nest
from keras_pacbayes.backend.inputs import check_values
from keras_pacbayes.data.arrays import Batch, check_labels, to_array, without_blanks
from keras_pacbayes.data.classes import PADDING_LABEL
from keras_pacbayes.data.sources import open_source
from keras_pacbayes.losses.base import Output, padded
from keras_pacbayes.losses.model_loss import as_output, with_class_axis
from keras_pacbayes.models import history, likelihoods, views
from keras_pacbayes.models.families import tfp_distributions
from keras_pacbayes.models.likelihoods import Likelihood
from keras_pacbayes.models.objective import ModelObjective
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.record import POINTS
from keras_pacbayes.models.stochastic_model import StochasticModel

# No more outputs than these are held at once.
_MOST_OUTPUTS = 2**20
_BISECTIONS = 40

_ASK = (
    f"Pass `likelihood=`: one of {', '.join(likelihoods.BY_NAME)}, or a function from the outputs "
    "to a TFP distribution."
)


class _Ensemble:
    """Networks drawn from a posterior, which are the same each time that they run."""

    def __init__(
        self, model: StochasticModel, x: Any, draws: int, seed: int | None, batch_size: int
    ) -> None:
        self.count = checks.integer("draws", draws)
        self._batch_size = checks.integer("batch_size", batch_size)
        self._seeds = np.random.SeedSequence(checks.optional_integer("seed", seed, minimum=0))
        self._weight_seeds = self._seeds.spawn(self.count)
        self.model, self._gibbs = model, Posterior(model)
        self._source = open_source(x, None, self._gibbs.form, needs_labels=False)
        self.trial_rows = without_blanks(self._source.trial_rows(2)).x
        self.trial = self._gibbs.trial(self.trial_rows).values
        self._evaluator = self._gibbs.evaluator()

    def chunks(self) -> Iterator[Batch]:
        rows = 0
        for chunk in self._source.prepared().chunks():
            check_values(self.model.network, chunk._replace(y=None), rows)
            rows += chunk.size
            yield chunk._replace(y=None)

    def noise(self) -> np.random.Generator:
        """For the network's own random layers."""
        return np.random.default_rng(self._seeds)

    def run(self, rows: Batch, noise: np.random.Generator) -> Iterator[Any]:
        """The outputs and masks of each network in turn."""
        for seed in self._weight_seeds:
            weights = self._gibbs.draw(np.random.default_rng(seed))
            yield self._evaluator.in_batches(rows, self._batch_size, noise, weights)


def sample_predictions(
    model: keras.Model, x: Any, draws: int = 8, *, seed: int | None = None, batch_size: int = 256
) -> Nest:
    """The outputs of networks drawn from the posterior, in inference mode.

    Args:
        model: the result of `make_stochastic`, or a model of `kpb.layers`.
        x: inputs, or a dataset.
        draws: how many networks to draw. Each runs on all of `x`.
        seed: fixes the draws. By default every call has new ones.
        batch_size: rows per forward pass. It does not affect the draws.

    Returns:
        An array shaped `(draws, len(x), ...)`, or one for each of several outputs.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3)])
    >>> sample_predictions(net, np.ones((5, 4)), draws=2).shape
    (2, 5, 3)
    """
    ensemble = _Ensemble(views.drawable(model, "sample_predictions"), x, draws, seed, batch_size)
    noise, parts = ensemble.noise(), []
    for chunk in ensemble.chunks():
        outputs = [each.values for each in ensemble.run(chunk, noise)]
        parts.append(keras.tree.map_structure(lambda *a: np.stack(a), *outputs))
    return keras.tree.map_structure(lambda *a: np.concatenate(a, axis=1), *parts)


def predict_distribution(
    model: keras.Model,
    x: Any,
    draws: int = 64,
    *,
    likelihood: Any = None,
    seed: int | None = None,
    batch_size: int = 1024,
) -> "PredictiveDistribution":
    """What the model believes of each row's target, averaged over draws of its weights.

    These are beliefs, and no guarantee stands behind them.

    Args:
        model: the result of `make_stochastic`, or a model of `kpb.layers`, with one output.
        x: inputs, or a dataset.
        draws: how many networks to draw.
        likelihood: as for `PacBayesLoss`. By default it is the one that the model was trained
            with, or for a classifier that was trained on a bound, its class probabilities.
        seed: fixes the draws. By default every call has new ones.
        batch_size: rows per forward pass.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(2)])
    >>> low, high = predict_distribution(net, np.ones((5, 4)), likelihood="normal").interval(0.9)
    >>> low.shape
    (5,)
    """
    model = views.drawable(model, "predict_distribution")
    ensemble = _Ensemble(model, x, draws, seed, batch_size)
    if len(keras.tree.flatten(ensemble.trial)) > 1:
        raise ValueError("`model` has several outputs. Use `sample_predictions` for their draws.")
    if (from_logits := history.declared_from_logits(model, None)) is None:
        described = model.describe_outputs(ensemble.trial_rows) or []
        from_logits = all(each.from_logits is not False for each in described)
    if likelihood is None:
        likelihood = _known_likelihood(model, from_logits, ensemble.trial)
    resolved = None if likelihood is None else likelihoods.resolve(likelihood)
    return PredictiveDistribution(ensemble, resolved, from_logits)


class PredictiveDistribution:
    """The result of `predict_distribution`. Each array has a row for each input.

    A lone target has no axis of its own, so its arrays are vectors. Where the draws' outputs are
    too many to keep, each method runs the same networks again.

    Attributes:
        mean: the expected target, or the probabilities of the classes.
        epistemic: the uncertainty that more training rows would remove. For numbers it is the
            variance of the networks' means. For classes it is the mutual information, in nats.
    """

    def __init__(
        self, ensemble: _Ensemble, likelihood: Likelihood | None, from_logits: bool
    ) -> None:
        self._ensemble, self._likelihood, self._from_logits = ensemble, likelihood, from_logits
        self._chunks = [chunk.mapped(lambda leaf: leaf.copy()) for chunk in ensemble.chunks()]
        self._size, self._digest = sum(each.size for each in self._chunks), ensemble.model.digest()
        (trial,) = keras.tree.flatten(ensemble.trial)
        self._shape, self._row_size = with_class_axis(trial.shape), trial[0].size
        if likelihood and len(self._shape) > 2:
            likelihood.ignore_label = PADDING_LABEL
        self._kept: list[tuple[slice, Iterable[Output]]] = []
        if self._size * self._row_size * ensemble.count <= _MOST_OUTPUTS:
            self._kept = [(rows, list(outputs)) for rows, outputs in self._pieces()]
        moments = (self._moments(outputs) for _, outputs in self._pieces())
        self.mean, self._aleatoric, self.epistemic = map(np.concatenate, zip(*moments, strict=True))

    @property
    def aleatoric(self) -> np.ndarray:
        """The noise in the target itself: the networks' mean variance, or their mean entropy."""
        self._require_likelihood()
        return self._aleatoric

    def interval(self, probability: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of a central interval for each target. It is no guarantee.

        Args:
            probability: how much of the model's belief lies inside.
        """
        tail = (1 - checks.fraction("probability", probability, 0.9)) / 2
        spread = np.sqrt((self.aleatoric + self.epistemic) / tail)  # By Chebyshev's inequality.
        ends: list[list[np.ndarray]] = [[], []]
        for rows, outputs in self._pieces(together=True):
            each = _marginals(self._joint(_interleaved(outputs)))
            if _entropy_of(each):
                raise ValueError("Classes have no interval. `mean` holds their probabilities.")
            for found, level in zip(ends, (tail, 1 - tail), strict=True):
                found.append(self._quantile(each, level, self.mean[rows], spread[rows]))
        return np.concatenate(ends[0]), np.concatenate(ends[1])

    def log_prob(self, y: Any) -> np.ndarray:
        """The log probability, or log density, of each row's target.

        Args:
            y: the targets, in any form that `fit` takes.
        """
        likelihood, labels = self._require_likelihood(), to_array(y, "y")
        if len(labels) != self._size:
            raise ValueError(f"`y` has {len(labels):,} rows, and `x` had {self._size:,}.")
        check_labels(Batch(labels, labels))
        shape = (None, *[None] * (len(self._shape) - 2), self._shape[-1])
        labels, found = likelihood.read_labels(labels, shape, False), []
        for rows, outputs in self._pieces():
            total = np.array(-np.inf)
            for output in outputs:
                total = np.logaddexp(total, _log_prob(likelihood, output, labels[rows]))
            found.append(total - math.log(self._ensemble.count))
        return np.concatenate(found)

    @cached_property
    def distribution(self) -> Any:
        """The mixture over the draws, from TFP. Unlike the rest, it holds all of their outputs."""
        tfd, components = tfp_distributions(), []
        for pieces in zip(*(list(outputs) for _, outputs in self._pieces()), strict=True):
            each = self._joint(np.concatenate([piece.scores for piece in pieces]))
            rank = each.batch_shape.rank
            components.append(tfd.Independent(each, rank - 1) if rank > 1 else each)
        dtype = each.log_prob(each.sample(seed=(0, 0))).dtype.as_numpy_dtype
        weights = tfd.Categorical(np.zeros((self._size, len(components)), dtype))
        return tfd.Mixture(weights, components)

    def _pieces(self, together: bool = False) -> Iterator[tuple[slice, Iterable[Output]]]:
        """Some rows, and each network's output for them. `together`: all will be held at once."""
        if self._kept:
            yield from self._kept
            return
        ensemble, start = self._ensemble, 0
        if ensemble.model.digest() != self._digest:
            raise ValueError("The model has changed. Call `predict_distribution` again.")
        size = max(_MOST_OUTPUTS // (self._row_size * (ensemble.count if together else 1)), 1)
        noise = ensemble.noise()
        for piece in (piece for chunk in self._chunks for piece in chunk.slices(size)):
            outputs = (
                as_output(keras.tree.flatten(values)[0], self._from_logits, masks.get(0))
                for values, masks in ensemble.run(piece, noise)
            )
            yield slice(start, start + piece.size), outputs
            start += piece.size

    def _joint(self, scores: np.ndarray) -> Any:
        return self._require_likelihood().distribution(Output(scores, self._from_logits))

    def _moments(self, outputs: Iterable[Output]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean and both uncertainties, by Welford's running sums."""
        mean, squares, noise, entropy = np.zeros(()), np.zeros(()), np.zeros(()), None
        for count, output in enumerate(outputs, 1):
            if self._likelihood is None:
                own = output.scores[..., 0] if output.classes == 1 else output.scores
                own_noise = np.zeros(own.shape)
            elif entropy := _entropy_of(each := _marginals(self._likelihood.distribution(output))):
                own = np.asarray(each.probs_parameter(), np.float64)
                own_noise = entropy(own)
            else:
                own, own_noise = np.asarray(each.mean(), np.float64), np.asarray(each.variance())
            step = own - mean
            mean, noise = mean + step / count, noise + (own_noise - noise) / count
            squares = squares + step * (own - mean)
        return mean, noise, np.maximum(entropy(mean) - noise, 0) if entropy else squares / count

    def _quantile(
        self, each: Any, level: float, centre: np.ndarray, spread: np.ndarray
    ) -> np.ndarray:
        count, low, high = self._ensemble.count, centre - spread, centre + spread
        is_count = isinstance(each, tfp_distributions().Poisson)  # Its `cdf` may interpolate.
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            at = np.floor(middle) if is_count else middle
            below = np.asarray(each.cdf(np.repeat(at, count, 0).astype(each.dtype.name)))
            is_low = below.reshape(-1, count, *middle.shape[1:]).mean(axis=1) < level
            low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
        return np.floor(high) if is_count else high

    def _require_likelihood(self) -> Likelihood:
        if self._likelihood is None:
            raise ValueError(
                "The model was trained to predict a number, and says nothing of the noise around "
                f'it. Train it with `objective="elbo"`, or declare that noise. {_ASK}'
            )
        return self._likelihood


def _known_likelihood(model: StochasticModel, from_logits: bool, trial: Nest) -> Any:
    """None for a model that only predicts a number."""
    loss = getattr(model, "loss", None)
    known = (
        loss.meaning_of_outputs if isinstance(loss, ModelObjective) else model.record.facts.outputs
    )
    if known == POINTS:
        return None
    (scores,) = keras.tree.flatten(trial)
    if not (known or from_logits):
        return "categorical" if np.allclose(scores.sum(axis=-1), 1, atol=0.01) else "bernoulli"
    if not known and len(model.record.prior_rows.classes) == scores.shape[-1] > 1:
        return "categorical"
    if not (callable(known) or known in likelihoods.BY_NAME):
        raise ValueError(f"Nothing records what the model's outputs mean. {_ASK}")
    return known


def _log_prob(likelihood: Likelihood, output: Output, y: np.ndarray) -> np.ndarray:
    """Of each row, without its masked positions."""
    is_padding = y == likelihood.ignore_label if likelihood.has_classes else False
    each = likelihood.distribution(output)
    logs = np.asarray(each.log_prob(likelihoods.labels_for(each, np.where(is_padding, 0, y))))
    if likelihood.has_classes:
        logs = np.where(np.reshape(is_padding, logs.shape), 0.0, logs)
    if output.weights is not None:
        logs = np.where(padded(output.weights, logs) > 0, logs, 0.0)
    return logs.reshape(len(logs), -1).sum(axis=1)


def _interleaved(outputs: Iterable[Output]) -> np.ndarray:
    """All draws' scores for the first row, then all for the second, and so on."""
    scores = np.stack([output.scores for output in outputs], axis=1)
    return scores.reshape(-1, *scores.shape[2:])


def _marginals(distribution: Any) -> Any:
    while isinstance(distribution, tfp_distributions().Independent):
        distribution = distribution.distribution
    return distribution


def _entropy_of(distribution: Any) -> Any:
    """For a distribution over classes, the entropy as a function of its probabilities."""
    tfd = tfp_distributions()
    if isinstance(distribution, tfd.Bernoulli):
        return lambda p: special.entr(p) + special.entr(1 - p)
    if isinstance(distribution, tfd.Categorical | tfd.OneHotCategorical):
        return lambda p: special.entr(p).sum(axis=-1)
    return None
