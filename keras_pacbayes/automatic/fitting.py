"""`fit_and_certify`."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _arguments, _graph
from keras_pacbayes.automatic import prior
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certification.auditing import audited
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.certifying import certify
from keras_pacbayes.certification.holdout import holdout_bound
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.data.splitting import split
from keras_pacbayes.losses.decisions import DecisionRule
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models import conversion, selection
from keras_pacbayes.models.copying import faithful_copy
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.training.loss_setup import resolved_loss
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_FEWEST_TO_SPLIT = 20
_FEWEST_STEPS = 1500
_FEWEST_FOR_LARGE_BATCHES = 5000
_EPOCHS, _MOST_EPOCHS = 30, 200
_POSTERIOR_EPOCHS = 2

_NEW_RATE, _TUNING_RATE, _POSTERIOR_RATE, _UNSPLIT_RATE = 3e-3, 1e-4, 1e-3, 5e-3
_WEIGHT_DECAY = 0.05

_SCALE_GRID = tuple(np.geomspace(1e-4, 30, 128))


def fit_and_certify(
    net: keras.Model,
    x: Any,
    y: Any = None,
    prior_source: str | None = None,
    delta: float = 0.05,
    *,
    loss: Any = "zero_one",
    predictor: str = "gibbs",
    prior_data: Any = None,
    prior_fraction: float | None = None,
    attempts: int = 1,
    layers: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    groups: Any = None,
    duplicates: str = "copies",
    from_logits: bool | None = None,
    callbacks: Any = None,
    seed: int = 0,
    verbose: bool = True,
) -> tuple[StochasticModel, Certificate]:
    """Trains a copy of `net` and certifies it, with settings that give a tight bound.

    It splits the rows, trains the prior on one part, puts noise on the last layer, trains the
    posterior on the other part, and certifies that by `method="mixture"`. If `net` is trained
    already, it is also tried as it is on all rows, and the choice is paid for. If `net` is
    compiled, the prior trains with its loss and a copy of its optimizer.

    Args:
        net: a built Keras model. It is left as it was.
        x: inputs, or a batched dataset of (inputs, labels). Put any augmentation into `net`, as
            Keras's `Random...` layers.
        y: labels; None with a dataset.
        prior_source: "untrained" or "pretrained", as for `make_stochastic`.
        delta: the whole probability that the certificate is false.
        loss: a bounded loss, as for `certify`.
        predictor: "gibbs", "draw" (which `export` gives as a plain model) or "vote".
        prior_data: any rows that `net` has seen. They may not be among `x`.
        prior_fraction: the share of the rows for the prior. By default it grows from 0.5 to 0.7
            with their number. With 0, every weight trains on the bound, from `net` as the prior.
        attempts: how many calls, with networks and settings fixed beforehand, you may choose
            among. Each is certified at delta / attempts.
        layers: which layers become stochastic, as for `make_stochastic`.
        epochs: of the prior's training, or without a split, of the posterior's. The default is 30,
            and up to 200 for few rows.
        batch_size: for training on arrays.
        groups: one id per row, where rows share a source.
        duplicates: as for `certify`.
        from_logits: whether the outputs are logits. By default this is read from the model.
        callbacks: for the posterior's `fit`, such as `BoundMonitor`.
        seed: seeds the split and the posterior's noise.
        verbose: print the progress.

    Returns:
        The stochastic model and its certificate.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(400, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model, certificate = fit_and_certify(net, x, x[:, 0] > 0, "untrained", verbose=False)
    >>> certificate.n, certificate.bound < 0.15
    (200, True)
    """
    conversion.check_model(net)
    conversion.check_declaration(net, prior_data, prior_source)
    require_bounded(loss)
    delta = _arguments.fraction("delta", delta, 0.05)
    _arguments.choice("predictor", predictor, ("gibbs", "draw", "vote"))
    attempts = _arguments.integer("attempts", attempts)
    epochs = _arguments.optional_integer("epochs", epochs)
    batch_size = _arguments.optional_integer("batch_size", batch_size)
    seed = _arguments.integer("seed", seed, minimum=0)
    reading = {"loss": loss, "duplicates": duplicates, "from_logits": from_logits}
    declared = {"prior_source": prior_source, "prior_data": prior_data, "seed": seed}

    # Whatever can be refused is refused before any training.
    given = conversion.make_stochastic(net, **declared, layers=layers)
    sample, _ = audited(
        given, lambda: read_sample(given, x, y, groups, duplicates, loss, from_logits)
    )
    if predictor == "vote":
        DecisionRule.of(sample.loss.loss, '`predictor="vote"`')
    fraction = _prior_fraction(prior_fraction, sample.n)
    recipe = _Recipe(net, given, sample, declared, reading, layers, batch_size, bool(verbose))

    whole: tuple[Any, ...] = (x, y, groups)
    if not fraction:
        model, rows = recipe.unsplit(), whole
    else:
        first, second = split(x, y, fraction, seed, groups, duplicates=duplicates)
        may_be_ready = prior_fraction is None and not recipe.has_new_layers
        model, rows = recipe.learnt(first, fraction, epochs, 1 + may_be_ready), (*second, None)[:3]
        # Both priors were fixed without their own rows, and each pays for the other.
        if may_be_ready and recipe.held_out(given, whole) <= recipe.held_out(model, rows):
            model, rows, fraction = recipe.unsplit(candidates=2), whole, 0.0

    learns_all = not fraction and (prior_fraction == 0 or recipe.has_new_layers)
    training = recipe.training(rows, 1 - fraction, epochs if learns_all else _POSTERIOR_EPOCHS)
    n, scoring = round((1 - fraction) * sample.n), {"loss": loss, "from_logits": from_logits}
    objective = PacBayesLoss(model, n, "kl", sampling="local", delta=delta, **scoring)
    model.compile(training.adam(_UNSPLIT_RATE if learns_all else _POSTERIOR_RATE), objective)
    training.run(model, verbose, callbacks)
    options = {"method": "mixture", "predictor": predictor, "attempts": attempts, **reading}
    return model, certify(model, *rows[:2], delta=delta, groups=rows[2], verbose=verbose, **options)


@dataclass(frozen=True)
class _Recipe:
    """`given` is `net` converted as it is. Of `sample`, only sizes and shapes are read."""

    net: keras.Model
    given: StochasticModel
    sample: Sample
    declared: dict[str, Any]
    reading: dict[str, Any]
    layers: Any
    batch_size: int | None
    verbose: bool

    @property
    def has_new_layers(self) -> bool:
        return any(self._newness())

    def training(self, rows: tuple[Any, ...], share: float, epochs: int | None) -> prior.Training:
        count = max(round(share * self.sample.census.rows), 1)
        size = self.batch_size or (32 if count < _FEWEST_FOR_LARGE_BATCHES else 128)
        enough = max(_EPOCHS, math.ceil(_FEWEST_STEPS / math.ceil(count / size)))
        return prior.Training(rows, count, epochs or min(enough, _MOST_EPOCHS), size)

    def unsplit(self, candidates: int = 1) -> StochasticModel:
        """The model whose prior is `net` as it is."""
        return conversion.make_stochastic(
            self.net,
            **self.declared,
            prior_scale_grid=_SCALE_GRID if self.has_new_layers else None,
            prior_candidates=candidates,
            layers=self.layers,
        )

    def learnt(
        self, rows: tuple[Any, ...], share: float, epochs: int | None, candidates: int
    ) -> StochasticModel:
        """The model whose prior is a copy of `net` trained on `rows`."""
        network = faithful_copy(self.net, self.sample.first_rows.x)
        training = self.training(rows, share, epochs)
        training.run(self._compiled(network, training), self.verbose)
        chosen = [prior.last_layer(network)]
        if self.layers is not None:
            parts, choices = (
                _graph.layers_of(network),
                selection.choose_weights(self.net, self.layers),
            )
            chosen = [parts[choice.number].layer for choice in choices]
        source = self.declared["prior_source"]
        model = conversion.make_stochastic(
            network,
            prior_source=source if source == "pretrained" else None,
            prior_data=rows,
            prior_scale=prior.noise_share(network, chosen, rows),
            scale_mode="weight_size",
            prior_candidates=candidates,
            layers=chosen,
            seed=self.declared["seed"],
        )
        earlier = self.given.record.prior_rows
        model.record.prior_rows = model.record.prior_rows.merged(earlier, other_rows=True)
        return model

    def held_out(self, model: StochasticModel, rows: tuple[Any, ...]) -> float:
        return holdout_bound(model, *rows[:2], groups=rows[2], **self.reading).bound

    def _newness(self) -> list[bool]:
        source, data = self.declared["prior_source"], self.declared["prior_data"]
        is_new, parts = selection.newness(source, data is not None), _graph.layers_of(self.net)
        return [is_new(parts[c.number].layer) for c in selection.choose_weights(self.net, None)]

    def _compiled(self, network: keras.Model, training: prior.Training) -> keras.Model:
        own = getattr(self.net, "optimizer", None)
        if own is not None and self.net.loss is not None:
            network.compile(type(own).from_config(own.get_config()), self.net.loss)
            return network
        is_pretrained = self.declared["prior_source"] == "pretrained"
        rate = _TUNING_RATE if is_pretrained and not all(self._newness()) else _NEW_RATE
        loss, from_logits = prior.prior_loss(self.reading["loss"]), self.reading["from_logits"]
        resolved = resolved_loss(self.given, loss, from_logits, self.sample.first_rows.x)
        return prior.trainable(network, resolved, training.adam(rate, weight_decay=_WEIGHT_DECAY))


def _prior_fraction(wanted: Any, n: int) -> float:
    if wanted is None:
        default = float(np.interp(math.log10(n), (3, 5), (0.5, 0.7)))
        return default if n >= _FEWEST_TO_SPLIT else 0.0
    fraction = _arguments.probability("prior_fraction", wanted)
    if n - round(fraction * n) < MINIMUM_ROWS:
        raise ValueError(
            f"`prior_fraction={fraction}` leaves fewer than {MINIMUM_ROWS} of the {n:,} "
            "independent examples for the bound. Lower it."
        )
    return fraction
