"""The wrapper that makes any layer stochastic, and the counterparts of Keras's own layers."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import some
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import bases, graph, keras_private
from keras_pacbayes.backend.keras_private import built_layer
from keras_pacbayes.backend.reference import masked, run_with, substituting, unmasked
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.models import families
from keras_pacbayes.models.distribution import ExposesDistributions, NoiseStream, WeightDistribution
from keras_pacbayes.models.families import FAMILIES
from keras_pacbayes.models.runner import Runner
from keras_pacbayes.models.tfp import TfpDistribution, tfp_settings

_FIRST_SCALE = 0.05

DROPS_THE_KL = (
    "`kpb.layers` cannot train on an ordinary loss, which would leave out their KL: it is not in "
    '`model.losses`. For the ELBO, compile with `kpb.PacBayesLoss(model, n, objective="elbo", '
    "likelihood=...)`, and for a PAC-Bayes bound with `kpb.PacBayesLoss(model, n)`."
)


class TrainingState(keras.regularizers.Regularizer):
    """Plain data, kept apart because Keras would track and save a layer's dicts.

    It poses as a regulariser, since Keras asks those for a penalty in every training step. That is
    how a layer learns that it is being trained without `PacBayesLoss`.

    Attributes:
        came_built: whether the wrapped layer had its weights before it was wrapped.
        inherits: whether its prior is an earlier posterior.
        drew_alone: whether its last call drew weights, and no loss knew of that.
        needs_its_kl: False while its mean is trained to become a prior.
        team: the token of the model's `Companion`, once `PacBayesLoss` has been made for it.
        companion: that layer, for the one that holds it, from loading until it is built.
    """

    def __init__(self, tfp: dict[str, Any] | None, came_built: bool) -> None:
        self.tfp, self.came_built = tfp, came_built
        self.inherits = self.drew_alone = False
        self.needs_its_kl = True
        self.team: str | None = None
        self.companion: keras.Layer | None = None

    def __call__(self, _: Tensor) -> Tensor:
        if self.drew_alone and self.needs_its_kl:
            raise ValueError(DROPS_THE_KL)
        return keras.ops.zeros(())


@keras.saving.register_keras_serializable("keras_pacbayes")
class Stochastic(ExposesDistributions, bases.Layer):
    """Puts a fixed prior and a trainable posterior on the trainable weights of a layer.

    The prior is centred on the weights that the layer is built with. In training, the batch is cut
    into shards that each get their own draw; otherwise the posterior mean is used. A new model
    whose weights are all in such layers compiles with `PacBayesLoss` as it is. Pass any other to
    `make_stochastic`, which keeps these layers' settings.

    Args:
        layer: any Keras layer. Attention takes its `value` and `key` as usual.
        prior_scale: the prior's scale. By default it is learnt, at a price of 5.5 nats.
        distribution: "normal" or "laplace".
        prior: as for `make_stochastic`.
        posterior: as for `make_stochastic`.
        scale_per_unit: as for `make_stochastic`.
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
        scale_per_unit: bool | None = None,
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
        is_gaussian = distribution == "normal" and not tfp
        families.check_scale_per_unit(scale_per_unit, is_gaussian)
        self.scale_per_unit = scale_per_unit if is_gaussian else False
        self.training_state = TrainingState(tfp, came_built=bool(layer.weights))

    def build(self, inputs_shape: Any, value_shape: Any = None, key_shape: Any = None) -> None:
        if not self.layer.built:
            self.layer.build(*_given(inputs_shape, value_shape, key_shape))
        graph.reject_torch_modules(self.layer)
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
        state = self.training_state
        self.weight_distribution = self._new_distribution(centres)
        if state.companion is not None:  # Last, as it was when it was added.
            self.companion, state.companion = state.companion, None

    @property
    def posterior(self) -> Any:
        return self._built_distribution().posterior

    @property
    def prior(self) -> Any:
        return self._built_distribution().prior

    @property
    def noise(self) -> NoiseStream:
        return self._noise

    def keep_as_prior(self) -> None:
        """Makes the posterior the prior too. Only a conversion may do this."""
        earlier, state = self.weight_distribution, self.training_state
        if state.tfp:
            raise ValueError(
                f"Layer {self.name!r} has trained with `prior=` or `posterior=`, and such a "
                "posterior cannot become a prior. Go on with the model as it is."
            )
        state.inherits = True
        later = self._new_distribution(earlier.centres())
        later.inherit(earlier)
        keras_private.replace_sublayer(self, "weight_distribution", later)

    def call(
        self,
        inputs: Nest,
        value: Tensor = None,
        key: Tensor = None,
        training: bool = False,
        **options: Any,
    ) -> Nest:
        tensors = _given(inputs, value, key)
        self.training_state.drew_alone = bool(training) and not substituting()
        if substituting():
            return self.layer(*tensors, training=training, **options)
        layer, inputs, weights = self.layer, masked(inputs), self.weight_distribution
        if len(tensors) > 1 or options:
            layer, inputs = _WithArguments(self.layer, options), [*map(masked, tensors)]
        if not training:
            means = list(zip(weights.centres(), weights.means(), strict=True))
            return run_with(layer, means, inputs).outputs
        runner, keys = Runner(layer, [weights]), self._noise.next_keys(2)
        drawn, _ = runner.draw_posteriors(keys, self.shards)
        return runner.run_batch(drawn, inputs, keys[1], training=True).with_masks()

    def compute_output_spec(
        self,
        inputs: Nest,
        value: Tensor = None,
        key: Tensor = None,
        training: bool = False,
        **options: Any,
    ) -> Nest:
        return self.layer.compute_output_spec(*_given(inputs, value, key), **options)

    def compute_mask(self, inputs: Nest, previous_mask: Tensor | None) -> Tensor | None:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        scale, per_unit = self.prior_scale, self.scale_per_unit
        if self.built:
            per_unit = self.weight_distribution.scale_per_unit
        if scale is None and self.built and not self.weight_distribution.learns_scale:
            scale = self.weight_distribution.initial_scale  # Fixed by a weights file.
        return {
            "name": self.name,
            "trainable": self.trainable,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "prior_scale": scale,
            "distribution": self.distribution,
            "scale_per_unit": per_unit,
            "shards": self.shards,
            **(self.training_state.tfp or {}),
            "inherits": self.training_state.inherits,
            "team": self.training_state.team,
            "companion": keras.saving.serialize_keras_object(getattr(self, "companion", None)),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Stochastic":
        config = {"scale_per_unit": False, **config}  # Formats 1 and 2 had none.
        team, companion = config.pop("team", None), config.pop("companion", None)
        inherits = config.pop("inherits", False)
        new = cls(layer=built_layer(config.pop("layer")), **config)
        state = new.training_state
        state.came_built = False  # Keras has just built it, with new weights.
        state.team, state.inherits = team, inherits
        state.companion = keras.saving.deserialize_keras_object(companion)
        return new

    def _new_distribution(self, centres: Sequence[keras.Variable]) -> WeightDistribution:
        state = self.training_state
        learns_scale = self.prior_scale is None and not state.inherits
        # While Keras builds, weights may have no values yet. Conversion sets this start again.
        scale = self.prior_scale or _FIRST_SCALE
        gain = families.optimizer_gain(scale, is_trained=False, learns_scale=learns_scale)
        start: dict[str, Any] = {"prior_scale": scale, "gain": gain, "learns_scale": learns_scale}
        new: WeightDistribution
        if state.tfp:
            new = TfpDistribution(centres, self.name, state.tfp, **start)
        else:
            asked = False if state.inherits else self.scale_per_unit
            start["scale_per_unit"] = families.has_scale_per_unit(self.layer, centres, asked)
            new = WeightDistribution(
                centres, self.name, self.distribution, inherits=state.inherits, **start
            )
        new.trainable_variables[0].regularizer = state
        return new

    def _built_distribution(self) -> WeightDistribution:
        if not self.built:
            raise ValueError(f"Layer {self.name!r} has no weights yet. Call or build it first.")
        return self.weight_distribution


class StockStochastic(Stochastic):
    """A `Stochastic` that takes the arguments of the Keras class `stock` and builds it."""

    stock: type[keras.Layer]

    def __init__(self, *args: Any, layer: keras.Layer | None = None, **kwargs: Any) -> None:
        family = ("prior_scale", "distribution", "prior", "posterior", "scale_per_unit")
        ours = (*family, "shards", "name", "trainable")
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


@keras.saving.register_keras_serializable("keras_pacbayes")
class Embedding(StockStochastic):
    """Takes the arguments of `keras.layers.Embedding` and of `Stochastic`."""

    stock = keras.layers.Embedding


class _WithArguments(bases.Layer):
    """Takes a list of tensors, and calls a layer with each as an argument."""

    def __init__(self, layer: keras.Layer, options: dict[str, Any]) -> None:
        super().__init__(name="with_arguments", dtype="float32", autocast=False)
        self.layer, self._options = layer, options
        self.built = True

    def call(self, inputs: list[Nest], training: bool = False) -> Nest:
        return self.layer(*map(unmasked, inputs), training=training, **self._options)


def _given(*arguments: Any) -> list[Any]:
    return [each for each in arguments if each is not None]


def wrapper_problems(network: keras.Model, inputs: Nest) -> list[str]:
    """What keeps Keras's own `predict` from running the posterior mean.

    A bound gives the weights their values across the whole network. Keras's own `predict` gives
    them only inside each wrapper, and lets a wrapper draw. The two agree if no weight is used
    elsewhere, and no wrapper is told to train.
    """
    running: list[str] = []
    shared: set[str] = set()
    drawing: set[str] = set()
    owners: dict[int, list[str]] = defaultdict(list)

    def route(path: str, call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
        if kwargs.get("training"):
            drawing.add(path)
        running.append(path)
        outputs = call(*args, **kwargs)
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
    return problems
