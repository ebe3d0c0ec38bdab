"""The stochastic models that `fit_and_certify` can start from, and the user's callbacks in it."""

import copy
import inspect
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_pacbayes._text import some
from keras_pacbayes.backend import bases, graph, keras_private, tasks
from keras_pacbayes.backend.copying import assign_to_copy, faithful_copy
from keras_pacbayes.backend.reference import run_with
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import is_dataset
from keras_pacbayes.data.splitting import SplitRule, part_of, split_rows
from keras_pacbayes.losses import BoundedCrossEntropy, ZeroOne
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.models import selection
from keras_pacbayes.models.certifying import Options
from keras_pacbayes.models.converting import make_stochastic
from keras_pacbayes.models.history import resolved_loss
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.pacing import RATE_CALLBACKS, steer_the_rate
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.training import prior

_MONITORING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)

_FEWEST_STEPS = 1500
_FEWEST_FOR_LARGE_BATCHES = 5000
_EPOCHS, _MOST_EPOCHS = 30, 200
_NEW_RATE, _TUNING_RATE = 3e-3, 1e-4
_WEIGHT_DECAY = 0.05
_LINEAR_DECAY, _DEEP_DECAY = 8000, 2000  # Divided by the number of rows.
_BESIDE_VALIDATION = 0.85
_SCALE_GRID = tuple(np.geomspace(1e-4, 30, 128))


@dataclass(frozen=True)
class Recipe:
    """The arguments of `fit_and_certify`.

    Attributes:
        net: the user's network, or a copy of it that is adapted.
        original: the user's own, which may be compiled.
        adapted_elsewhere: the original's layers that `held_out` vouches for.
    """

    net: keras.Model
    original: keras.Model
    prior_source: str | None
    prior_data: Any
    adapted_elsewhere: list[str]
    options: Options
    layers: Any
    epochs: int | None
    batch_size: int | None
    watchers: "Watchers"
    seed: int

    @cached_property
    def converted(self) -> StochasticModel:
        """`net` made stochastic as it is, to audit all rows with. It is never certified."""
        # The rows that a copy was adapted on are declared with those that train it.
        source = self.prior_source if self.net is self.original else "pretrained"
        return make_stochastic(
            self.net,
            prior_source=source,
            prior_data=self.prior_data,
            held_out=True,  # The original's layers have been judged.
            layers=self.layers,
            seed=self.seed,
        )

    @cached_property
    def newness(self) -> list[bool]:
        """For each layer that trains, whether it has yet to learn anything."""
        is_new = selection.newness(self.prior_source)
        layers = None if self.net.trainable_weights else self.layers
        return [is_new(choice.layer) for choice in selection.choose_weights(self.net, layers)]

    def training(
        self, rows: Rows, callbacks: prior.Callbacks, epochs: int | None = None
    ) -> prior.Training:
        count = rows.census.rows
        size = self.batch_size or (32 if count < _FEWEST_FOR_LARGE_BATCHES else 128)
        enough = max(_EPOCHS, math.ceil(_FEWEST_STEPS / math.ceil(count / size)))
        epochs = epochs or self.epochs or min(enough, _MOST_EPOCHS)
        if rows.source.form.classes and is_dataset(rows.given.x):  # Keras needs their numbers.
            rows = part_of(rows, np.ones(count, bool))
        return prior.Training(rows.given, rows.source.form, count, epochs, size, callbacks)

    def unsplit(self, candidates: int = 1, layers: Any = None) -> StochasticModel:
        """The model whose prior is `net` as it is. `layers` are for a user who named none."""
        return make_stochastic(
            self.net,
            prior_source=self.prior_source,
            prior_data=self.prior_data,
            held_out=bool(self.adapted_elsewhere),
            prior_scale_grid=_SCALE_GRID if any(self.newness) else None,
            prior_candidates=candidates,
            layers=layers if self.layers is None else self.layers,
            seed=self.seed,
        )

    def as_it_is(self, rows: Rows, candidates: int = 1) -> StochasticModel:
        """The same for a trained network, whose posterior has nothing to learn."""
        return self.unsplit(candidates, self._noisy_layers(self.net, rows))

    def learnt(self, rows: Rows, candidates: int) -> StochasticModel:
        """The model whose prior is a copy of `net` trained on `rows`."""
        kept, validation = rows, None
        if self.watchers.needs_validation:  # Out of `rows`, which are never the certified ones.
            kept, aside = split_rows(rows, SplitRule(_BESIDE_VALIDATION, self.seed + 1))
            validation = aside.given
        training = self.training(kept, self.watchers.for_the_network())
        network = self.trained(training._replace(validation=validation), rows)
        chosen = self._noisy_layers(network, rows)
        noise: dict[str, Any] = {}
        if any(choice.positions for choice in selection.choose_weights(network, chosen)):
            share = prior.noise_share(network, chosen, rows.probes[0])
            noise = {"prior_scale": share, "scale_mode": "weight_size"}
        model = make_stochastic(
            network,
            prior_source="pretrained" if self.prior_source == "pretrained" else None,
            prior_data=rows,
            prior_candidates=candidates * self.converted.record.facts.candidates,
            layers=chosen,
            seed=self.seed,
            **noise,
        )
        model.record.facts.adapted_elsewhere = self.adapted_elsewhere
        earlier = self.converted.record.prior_rows
        model.record.prior_rows = model.record.prior_rows.merged(earlier, other_rows=True)
        return model

    def trained(
        self, training: prior.Training, rows: Rows, start: keras.Model | None = None
    ) -> keras.Model:
        """A copy of `net`, which begins with the weights of any `start`."""
        network = faithful_copy(self.net, rows.probe.x)
        if start is not None:
            assign_to_copy(start, network, [])
        if self.layers is not None:
            for layer in self._noisy_layers(network, rows):
                layer.trainable = True
        wrappers = graph.layers_in(network, Stochastic)
        with keras_private.shadow(
            (each.training_state, "needs_its_kl", False) for each in wrappers
        ):
            self._train(network, training.in_longer_epochs(), rows)
        for each in (wrapper.weight_distribution for wrapper in wrappers):
            each.recentre()
            each.start_at_prior(each.initial_scale, each.gain)
        return network

    def _train(self, network: keras.Model, training: prior.Training, rows: Rows) -> None:
        if not self._compile_like_the_original(network, rows.probe):
            with prior.trainable(network, *self._loss_and_optimizer(network, training, rows)):
                training.with_decay().run(network, self.options.verbose)
            return
        rate = network.optimizer.get_config().get("learning_rate", 0.0)
        if not isinstance(rate, float) and steer_the_rate(training.callbacks):
            raise ValueError(
                "`net` is compiled with a schedule for its learning rate, so no callback can set "
                "the rate. Leave out one of the two."
            )
        training.run(network, self.options.verbose)

    def _noisy_layers(self, network: keras.Model, rows: Rows) -> Any:
        """In `net` or a copy: the user's, or else the last trainable one, best with a matrix."""
        if self.layers is not None:
            parts = graph.layers_of(network)
            return [parts[c.number].layer for c in selection.choose_weights(self.net, self.layers)]
        if len(self.converted.describe_outputs(rows.probe.x) or ()) != 1:
            return None  # No one layer is the last, so all are.
        layers = [choice.layer for choice in selection.choose_weights(network, None)]
        with_matrix = [each for each in layers if any(len(w.shape) > 1 for w in each.weights)]
        return (with_matrix or layers)[-1]

    def _compile_like_the_original(self, network: keras.Model, probe: Batch) -> bool:
        own, is_custom = getattr(self.original, "optimizer", None), graph.has_own_training(self.net)
        if own is None or (self.original.loss is None and not is_custom):
            return False
        if not is_custom and tasks.is_compiled_by_default(self.original, network):
            return False
        weights = keras_private.compile_argument(self.original, "loss_weights")
        settings = {"loss": self.original.loss, "loss_weights": weights}
        for name in ("metrics", "weighted_metrics") if self.watchers.given else ():
            metrics = keras_private.compile_argument(self.original, name)
            settings[name] = keras.tree.map_structure(_new_metric, metrics)
        given = {name: value for name, value in settings.items() if value is not None}
        try:
            inspect.signature(network.compile).bind(optimizer=own, **given)
        except TypeError:  # Its `compile` takes arguments of its own, which are not known here.
            return False
        network.compile(optimizer=type(own).from_config(own.get_config()), **given)
        if not is_custom:
            _check_own_loss(network, probe)
        return True

    def _loss_and_optimizer(
        self, network: keras.Model, training: prior.Training, rows: Rows
    ) -> tuple[ModelLoss, keras.Optimizer]:
        if graph.has_own_training(self.net):
            raise ValueError(
                f"{self.net.name!r} has its own `train_step` or `compute_loss`, which can train "
                "only once it is compiled. Call `compile(optimizer=...)` first. If its `compile` "
                "needs other arguments, train it yourself on one side of `split`, and give the "
                "other to `holdout_bound`."
            )
        loss, from_logits, x = self.options.loss, self.options.from_logits, rows.probe.x
        certified = resolved_loss(self.converted, loss, from_logits, x)
        loss = ZeroOne() if isinstance(loss, str) and loss == ZeroOne.name else loss
        if type(loss) is ZeroOne:
            loss = BoundedCrossEntropy(prior.FLOOR, loss.ignore_label)
        rate, decay = _NEW_RATE, _WEIGHT_DECAY
        if self.prior_source == "pretrained" and not all(self.newness):
            rate = _TUNING_RATE
        if all(self.newness) and certified.name == ZeroOne.name:
            decay = _new_classifiers_decay(network, rows.census.rows)
        optimizer = training.adam(rate, weight_decay=decay)
        return resolved_loss(self.converted, loss, from_logits, x), optimizer


def _new_metric(metric: Any) -> Any:
    """The original's keep their state."""
    is_object = isinstance(metric, keras.Metric)
    return type(metric).from_config(metric.get_config()) if is_object else metric


def _new_classifiers_decay(network: keras.Model, rows: int) -> float:
    """Few rows are fitted before the random start is forgotten, unless the decay is strong.

    It also holds weights below its inverse, which only a layer with many inputs can afford.
    """
    fan_ins = [math.prod(w.shape[:-1]) for w in network.trainable_weights if len(w.shape) > 1]
    budget = _LINEAR_DECAY if len(fan_ins) == 1 else _DEEP_DECAY
    return max(min(budget / rows, math.sqrt(min(fan_ins, default=0)) / 6), _WEIGHT_DECAY)


def _check_own_loss(network: keras.Model, rows: Batch) -> None:
    if tasks.is_language_model(network):
        rows = rows._replace(y=np.maximum(rows.y, 0))  # Keras's losses know no padding label.
    x, y = to_tensors((*rows,))
    try:
        network.compute_loss(x, y, run_with(network, [], x).outputs)
    except (ValueError, TypeError) as error:
        raise ValueError(
            "`net` is compiled, and its loss cannot score these labels. Compile it with one that "
            "can, or pass it without compiling."
        ) from error


class Watchers(bases.Callback):
    """Hands out the user's callbacks, and goes along with them to see that each can act.

    They follow one `fit`, so that their epochs and files are those of one run. After a split that
    is the network's, on its training part. Without one it is the posterior's. Ours are known by
    their members: `check_early`, `for_the_prior`, `write_certificate` and `needs_a_posterior`.
    """

    def __init__(self, callbacks: Any) -> None:
        super().__init__()
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        self.given = [] if callbacks is None else keras.tree.flatten(callbacks)
        if not all(isinstance(each, keras.callbacks.Callback) for each in self.given):
            raise ValueError(
                f"`callbacks` must be a list of Keras callbacks. Received: {callbacks!r}"
            )
        for each in self.having("check_early"):
            each.check_early()
        self._watched = [_monitored(c) for c in self.given if isinstance(c, _MONITORING)]
        self.epochs_run: int | None = None  # One of them may stop the fit.
        # Copied now, before they have any state. A later fit logs only its loss.
        self.schedulers = [
            copy.copy(each)
            for each in self.given
            if type(each) in RATE_CALLBACKS and _monitored(each) in ("", "loss")
        ]

    @property
    def needs_validation(self) -> bool:
        paths = [str(getattr(each, "filepath", "")) for each in self.given]
        is_monitored = any(_monitored(each).startswith("val_") for each in self.given)
        return is_monitored or any("{val_" in path for path in paths)

    def check(self, has_split: bool, learns_all: bool) -> None:
        if not learns_all and (found := self.having("needs_a_posterior")):
            raise ValueError(
                f"`{type(found[0]).__name__}` needs a posterior that trains on the bound, as with "
                "`prior_fraction=0`. Leave it out: `fit_and_certify` returns the certificate, "
                "which has a `save` method."
            )
        if learns_all and self.needs_validation:
            raise ValueError(
                "A callback monitors a `val_` value, but without a split every row trains. Monitor "
                '"loss", or the "certificate_estimate" of a `BoundMonitor`.'
            )
        if has_split and any(isinstance(c, keras.callbacks.BackupAndRestore) for c in self.given):
            raise ValueError(
                "`BackupAndRestore` could bring back weights that trained on the rows which this "
                "split certifies. Leave it out, or train on one side of `split` yourself."
            )

    def for_the_network(self) -> list[keras.callbacks.Callback]:
        found = [c.for_the_prior() if hasattr(c, "for_the_prior") else c for c in self.given]
        return [*found, self] if found else []

    def for_the_posterior(self, learns_all: bool) -> list[keras.callbacks.Callback]:
        if learns_all:
            return [*self.given, self] if self.given else []
        return [*self.schedulers, *self.having("for_the_prior")]

    def having(self, member: str) -> list[Any]:
        return [each for each in self.given if hasattr(each, member)]

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Refuses where Keras would let a callback do nothing in every epoch."""
        self.epochs_run, logged = epoch + 1, list(logs or ())
        if missing := [name for name in self._watched if name and name not in logged]:
            raise ValueError(
                f"A callback monitors {some(missing)}, but this training logs {some(logged)}. "
                "Monitor one of those, or compile `net` with a loss and that metric."
            )


def _monitored(callback: keras.callbacks.Callback) -> str:
    """The name in the logs that it acts on, or ""."""
    if isinstance(callback, keras.callbacks.ModelCheckpoint) and not callback.save_best_only:
        return ""
    name = getattr(callback, "monitor", "")
    return name if isinstance(name, str) else ""
