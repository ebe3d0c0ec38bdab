"""The wrapper that makes any layer stochastic, and the counterparts of Keras's own layers."""

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import some
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import bases, graph, keras_private
from keras_pacbayes.backend.keras_private import built_layer
from keras_pacbayes.backend.reference import Masked, masked, run_with, substituting
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.models import families
from keras_pacbayes.models.distribution import ExposesDistributions, NoiseStream, WeightDistribution
from keras_pacbayes.models.families import FAMILIES
from keras_pacbayes.models.rules import SHARDS
from keras_pacbayes.models.runner import Runner, TrainingRunners
from keras_pacbayes.models.tfp import TfpDistribution, tfp_settings

_FIRST_SCALE = 0.05


class LastDraw(threading.local):
    """Carries a training call's log ratios and KL to the loss, within one trace."""

    value: tuple[Tensor, Tensor] | None = None


class TrainingState:
    """Plain data, kept apart because Keras would track and save a layer's dicts.

    Attributes:
        came_built: whether the wrapped layer had its weights before it was wrapped.
        team: the token of the model's `Companion`, once `PacBayesLoss` has been made for it.
        companion: that layer, for the one that holds it, from loading until it is built.
    """

    def __init__(self, tfp: dict[str, Any] | None, came_built: bool) -> None:
        self.tfp, self.came_built = tfp, came_built
        self.sampling = SHARDS
        self.runners = TrainingRunners()
        self.last_draw = LastDraw()
        self.team: str | None = None
        self.companion: keras.Layer | None = None


# The newest layer with each token. A loss that is being loaded cannot see its model, only this.
COMPANIONS: weakref.WeakValueDictionary[str, keras.Layer] = weakref.WeakValueDictionary()


@keras.saving.register_keras_serializable("keras_pacbayes")
class Stochastic(ExposesDistributions, bases.Layer):
    """Puts a fixed prior and a trainable posterior on the trainable weights of a layer.

    The prior is centred on the weights that the layer is built with. In training, the batch is cut
    into shards that each get their own draw; otherwise the posterior mean is used. A new model
    whose weights are all in such layers compiles with `PacBayesLoss` as it is. Pass any other to
    `make_stochastic`, which keeps these layers' settings.

    Args:
        layer: any Keras layer that takes its tensors in its first argument.
        prior_scale: the prior's scale. By default it is learnt, at a price of 5.5 nats.
        distribution: "normal" or "laplace".
        prior: as for `make_stochastic`.
        posterior: as for `make_stochastic`.
        shards: draws per batch. `PacBayesLoss` overrules it.

    Attributes:
        posterior: a TFP distribution over the layer's weights, flattened and joined.
        prior: the same for the prior.

    Example:

    >>> layer = Stochastic(keras.layers.GRU(4), prior_scale=0.05)
    >>> _ = layer(keras.ops.ones((2, 5, 3)))
    >>> float(layer.posterior.kl_divergence(layer.prior))
    0.0
    """

    only_wraps = True

    def __init__(
        self,
        layer: keras.Layer,
        *,
        prior_scale: float | None = None,
        distribution: str = "normal",
        prior: Any = None,
        posterior: Any = None,
        shards: int = 4,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layer` must be a Keras layer. Received: layer={layer!r}")
        # The inner layer casts for itself, and the draws must stay in full precision.
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.layer = layer
        if prior_scale is not None:
            prior_scale = checks.positive("prior_scale", prior_scale)
        self.prior_scale = prior_scale
        self.distribution = checks.choice("distribution", distribution, FAMILIES)
        self.shards = checks.integer("shards", shards)
        self.supports_masking = layer.supports_masking
        self._noise = NoiseStream()
        tfp = tfp_settings(prior, posterior, distribution)
        self.training_state = TrainingState(tfp, came_built=bool(layer.weights))

    def build(self, input_shape: Any) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
        centres = []
        for located, weights in graph.weights_of(self.layer):
            if isinstance(located.layer, Stochastic):
                raise ValueError(
                    f"Layer {located.path!r} is already stochastic. Wrap it only once."
                )
            centres += graph.parameters_among(located.layer, weights)
        if not centres:
            raise ValueError(
                f"Layer {self.layer.name!r} has no weight to make stochastic. Use it without the "
                "wrapper, or build it first."
            )
        for centre in centres:
            centre.trainable = False
        state, learns_scale = self.training_state, self.prior_scale is None
        # While Keras builds, weights may have no values yet. Conversion sets this start again.
        scale = self.prior_scale or _FIRST_SCALE
        gain = families.optimizer_gain(scale, learnt_prior=False, learns_scale=learns_scale)
        start: dict[str, Any] = {"prior_scale": scale, "gain": gain, "learns_scale": learns_scale}
        self.weight_distribution = (
            TfpDistribution(centres, self.name, state.tfp, **start)
            if state.tfp
            else WeightDistribution(centres, self.name, self.distribution, **start)
        )
        if state.companion is not None:  # Last, as it was when it was added.
            self.companion, state.companion = state.companion, None

    @property
    def posterior(self) -> Any:
        return self._built_distribution().posterior

    @property
    def prior(self) -> Any:
        return self._built_distribution().prior

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        if substituting():
            return self.layer(inputs, training=training)
        weights, state = self.weight_distribution, self.training_state
        state.last_draw.value = None
        if not training:
            means = list(zip(weights.centres(), weights.means(), strict=True))
            return run_with(self.layer, means, inputs).outputs
        if state.team and not isinstance(masked(inputs), Masked):
            runner = state.runners.get(self.layer, [weights], inputs, state.sampling, self.shards)
        else:
            runner = Runner(self.layer, [weights])
        keys = self._noise.next_keys(2)
        (posterior,) = runner.posteriors()
        drawn = runner.draw([posterior], keys, self.shards)
        if state.team:
            state.last_draw.value = (drawn.log_ratios, posterior.kl())
        return runner.run_batch(drawn, masked(inputs), keys[1], training=True).with_masks()

    def compute_output_spec(self, inputs: Nest, training: bool = False) -> Nest:
        return self.layer.compute_output_spec(inputs)

    def compute_mask(self, inputs: Nest, previous_mask: Tensor | None) -> Tensor | None:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        scale = self.prior_scale
        if scale is None and self.built and not self.weight_distribution.learns_scale:
            scale = self.weight_distribution.initial_scale  # Fixed by a weights file.
        return {
            "name": self.name,
            "trainable": self.trainable,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "prior_scale": scale,
            "distribution": self.distribution,
            "shards": self.shards,
            **(self.training_state.tfp or {}),
            "team": self.training_state.team,
            "companion": keras.saving.serialize_keras_object(getattr(self, "companion", None)),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Stochastic":
        config = dict(config)
        team, companion = config.pop("team", None), config.pop("companion", None)
        new = cls(layer=built_layer(config.pop("layer")), **config)
        new.training_state.came_built = False  # Keras has just built it, with new weights.
        new.training_state.companion = keras.saving.deserialize_keras_object(companion)
        if team in COMPANIONS:
            COMPANIONS[team].join(new)
        return new

    def _built_distribution(self) -> WeightDistribution:
        if not self.built:
            raise ValueError(f"Layer {self.name!r} has no weights yet. Call or build it first.")
        return self.weight_distribution


class StockStochastic(Stochastic):
    """A `Stochastic` that takes the arguments of the Keras class `stock` and builds it."""

    stock: type[keras.Layer]

    def __init__(self, *args: Any, layer: keras.Layer | None = None, **kwargs: Any) -> None:
        ours = ("prior_scale", "distribution", "prior", "posterior", "shards", "name", "trainable")
        settings = {name: kwargs.pop(name) for name in ours if name in kwargs}
        super().__init__(self.stock(*args, **kwargs) if layer is None else layer, **settings)


@keras.saving.register_keras_serializable("keras_pacbayes")
class Dense(StockStochastic):
    """Takes the arguments of `keras.layers.Dense` and of `Stochastic`.

    Example:

    >>> Dense(10, activation="relu", distribution="laplace")(keras.ops.ones((2, 3))).shape[1]
    10
    """

    stock = keras.layers.Dense


@keras.saving.register_keras_serializable("keras_pacbayes")
class Conv1D(StockStochastic):
    """Takes the arguments of `keras.layers.Conv1D` and of `Stochastic`."""

    stock = keras.layers.Conv1D


@keras.saving.register_keras_serializable("keras_pacbayes")
class Conv2D(StockStochastic):
    """Takes the arguments of `keras.layers.Conv2D` and of `Stochastic`."""

    stock = keras.layers.Conv2D


@keras.saving.register_keras_serializable("keras_pacbayes")
class Conv3D(StockStochastic):
    """Takes the arguments of `keras.layers.Conv3D` and of `Stochastic`."""

    stock = keras.layers.Conv3D


def wrapper_use(network: keras.Model, inputs: Nest) -> tuple[list[str], list[str]]:
    """The path of a wrapper for each time that a prediction calls it, and what is wrong with that.

    A bound gives the weights their values across the whole network. Keras's own `predict` gives
    them only inside each wrapper, and lets a wrapper draw. The two agree if no weight is used
    elsewhere, and no wrapper is told to train.
    """
    calls: list[str] = []
    running: list[str] = []
    shared: set[str] = set()
    drawing: set[str] = set()
    owners: dict[int, list[str]] = defaultdict(list)

    def route(path: str, call: Callable[..., Any], inputs: Nest, training: bool = False) -> Nest:
        calls.append(path)
        if training:
            drawing.add(path)
        running.append(path)
        outputs = call(inputs, training=training)
        running.pop()
        return outputs

    def note_read(variable: keras.Variable) -> None:
        shared.update(path for path in owners[id(variable)] if path not in running)

    routes = []
    for layer, path, _ in graph.layers_of(network, Stochastic):
        routes.append((layer, functools.partial(route, path)))
        for centre in layer.weight_distribution.centres():
            owners[id(centre)].append(path)
    with keras_private.intercept(routes):
        run_with(network, [], to_tensors(inputs), on_read=note_read)

    problems = []
    if shared:
        problems.append(
            f"The weights of {some(sorted(shared))} are also used outside that layer, "
            "where `predict` would not give them what they learn. To share weights, build the "
            "model from plain Keras layers and pass it through `make_stochastic`."
        )
    if drawing:
        problems.append(
            f"{some(sorted(drawing))} is called with `training=True` in prediction, so "
            "`predict` would draw weights in place of their mean. Pass on the caller's "
            "`training`, and get draws from `sample_predictions`."
        )
    return calls, problems
