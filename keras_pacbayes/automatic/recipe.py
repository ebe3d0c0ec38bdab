"""The stochastic models that `fit_and_certify` can start from."""

import inspect
import math
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _backend, _graph, _internals
from keras_pacbayes.automatic import prior, rates
from keras_pacbayes.certification.holdout import holdout_bound
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import take_census
from keras_pacbayes.data.sources import open_source
from keras_pacbayes.data.splitting import Labelled
from keras_pacbayes.layers.sharding import run_with
from keras_pacbayes.losses import ZeroOne
from keras_pacbayes.models import conversion, selection
from keras_pacbayes.models.copying import faithful_copy
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.training.loss_setup import resolved_loss

_FEWEST_STEPS = 1500
_FEWEST_FOR_LARGE_BATCHES = 5000
_EPOCHS, _MOST_EPOCHS = 30, 200
_NEW_RATE, _TUNING_RATE = 3e-3, 1e-4
_WEIGHT_DECAY = 0.05
_SCALE_GRID = tuple(np.geomspace(1e-4, 30, 128))


@dataclass(frozen=True)
class Recipe:
    """`given` is `net` converted as it is. Of `sample`, only shapes are read."""

    net: keras.Model
    given: StochasticModel
    sample: Sample
    declared: dict[str, Any]
    reading: dict[str, Any]
    layers: Any
    batch_size: int | None
    callbacks: rates.Callbacks
    verbose: bool

    @property
    def has_new_layers(self) -> bool:
        return any(self._newness())

    def training(
        self, rows: Labelled, epochs: int | None, callbacks: rates.Callbacks
    ) -> prior.Training:
        form = self.given.input_form()
        count = sum(batch.size for batch in open_source(rows.x, rows.y, form).batches())
        size = self.batch_size or (32 if count < _FEWEST_FOR_LARGE_BATCHES else 128)
        enough = max(_EPOCHS, math.ceil(_FEWEST_STEPS / math.ceil(count / size)))
        epochs = epochs or min(enough, _MOST_EPOCHS)
        return prior.Training(rows, form, count, epochs, size, callbacks)

    def unsplit(self, candidates: int = 1) -> StochasticModel:
        """The model whose prior is `net` as it is."""
        return conversion.make_stochastic(
            self.net,
            **self.declared,
            prior_scale_grid=_SCALE_GRID if self.has_new_layers else None,
            prior_candidates=candidates,
            layers=self.layers,
        )

    def learnt(self, rows: Labelled, epochs: int | None, candidates: int) -> StochasticModel:
        """The model whose prior is a copy of `net` trained on `rows`."""
        network = faithful_copy(self.net, self.sample.probe.x)
        training = self.training(rows, epochs, self._callbacks_for_the_prior())
        chosen: Any = None  # With several outputs, no one layer is the last.
        if self.layers is not None:
            parts = _graph.layers_of(network)
            chosen = [
                parts[c.number].layer for c in selection.choose_weights(self.net, self.layers)
            ]
            for layer in chosen:
                layer.trainable = True
        elif len(self.sample.loss.shapes) == 1:
            chosen = prior.last_layer(network)
        longer = training.in_longer_epochs()
        longer.run(self._compiled(network, longer, training.size), self.verbose)
        own_rows = take_census(open_source(rows.x, rows.y, training.form)).probes[0]
        source = self.declared["prior_source"]
        model = conversion.make_stochastic(
            network,
            prior_source=source if source == "pretrained" else None,
            prior_data=rows.as_given(),
            prior_scale=prior.noise_share(network, chosen, own_rows),
            scale_mode="weight_size",
            prior_candidates=candidates * self.given.record.facts.candidates,
            layers=chosen,
            seed=self.declared["seed"],
        )
        earlier = self.given.record.prior_rows
        model.record.prior_rows = model.record.prior_rows.merged(earlier, other_rows=True)
        return model

    def held_out(self, model: StochasticModel, rows: Labelled, attempts: int = 1) -> float:
        options = {"groups": rows.groups, "attempts": attempts, **self.reading}
        return holdout_bound(model, rows.x, rows.y, **options).bound

    def _callbacks_for_the_prior(self) -> rates.Callbacks:
        own = getattr(self.net, "optimizer", None)
        if own is not None and rates.has_schedule(own):
            return []
        return rates.for_the_prior(self.callbacks)

    def _compile_like_the_original(self, network: keras.Model) -> bool:
        own, is_custom = getattr(self.net, "optimizer", None), has_own_training(self.net)
        if own is None or (self.net.loss is None and not is_custom):
            return False
        settings = {"loss": self.net.loss, "loss_weights": _internals.loss_weights(self.net)}
        given = {name: value for name, value in settings.items() if value is not None}
        try:
            inspect.signature(network.compile).bind(optimizer=own, **given)
        except TypeError:  # Its `compile` takes arguments of its own, which are not known here.
            return False
        network.compile(optimizer=type(own).from_config(own.get_config()), **given)
        if not is_custom:
            _check_own_loss(network, self.sample.probe)
        return True

    def _newness(self) -> list[bool]:
        source, data = self.declared["prior_source"], self.declared["prior_data"]
        is_new, parts = selection.newness(source, data is not None), _graph.layers_of(self.net)
        choices = selection.choose_weights(
            self.net, None if self.net.trainable_weights else self.layers
        )
        return [is_new(parts[choice.number].layer) for choice in choices]

    def _compiled(self, network: keras.Model, training: prior.Training, rows: int) -> keras.Model:
        if self._compile_like_the_original(network):
            return network
        if has_own_training(self.net):
            warnings.warn(
                f"The prior is trained without the `train_step` and `compute_loss` of "
                f"{self.net.name!r}. To use them, first compile it with `compile(optimizer=...)`; "
                "or train it yourself on one side of `split`, and pass that as `prior_data`.",
                stacklevel=4,
            )
        is_pretrained = self.declared["prior_source"] == "pretrained"
        rate = _TUNING_RATE if is_pretrained and not all(self._newness()) else _NEW_RATE
        loss, from_logits = prior.prior_loss(self.reading["loss"]), self.reading["from_logits"]
        resolved = resolved_loss(self.given, loss, from_logits, self.sample.probe.x)
        is_new_classifier = all(self._newness()) and self.sample.loss.loss.name == ZeroOne.name
        decay = _new_classifiers_decay(network, rows) if is_new_classifier else _WEIGHT_DECAY
        return prior.trainable(network, resolved, training.adam(rate, weight_decay=decay))


def has_own_training(network: keras.Model) -> bool:
    names = ("train_step", "compute_loss")
    return any(getattr(type(network), name) is not getattr(keras.Model, name) for name in names)


def _new_classifiers_decay(network: keras.Model, rows: int) -> float:
    """Few rows are fitted before the random start is forgotten, unless the decay is strong.

    It also holds weights below its inverse, which only a layer with many inputs can afford.
    """
    fan_ins = [math.prod(w.shape[:-1]) for w in network.trainable_weights if len(w.shape) > 1]
    return max(min(2000 / rows, math.sqrt(min(fan_ins, default=0)) / 6), _WEIGHT_DECAY)


def _check_own_loss(network: keras.Model, rows: Batch) -> None:
    x, y = _backend.to_tensors((*rows,))
    try:
        network.compute_loss(x, y, run_with(network, [], x).outputs)
    except (ValueError, TypeError) as error:
        raise ValueError(
            "`net` is compiled, and its loss cannot score these labels. Compile it with one that "
            "can, or pass it without compiling."
        ) from error
