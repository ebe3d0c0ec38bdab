"""The wrapper that makes any layer stochastic."""

import functools
from typing import Any

import keras

from keras_pacbayes._backend import bases
from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import run_draws, run_sharded, run_with, substituting
from keras_pacbayes.weights import scales
from keras_pacbayes.weights.distribution import ExposesDistributions, WeightDistribution
from keras_pacbayes.weights.families import FAMILIES
from keras_pacbayes.weights.noise import NoiseStream


@keras.saving.register_keras_serializable("keras_pacbayes")
class Stochastic(ExposesDistributions, bases.Layer):
    """Puts a fixed prior and a trainable posterior on the trainable weights of a layer.

    The prior is centred on the weights that the layer is built with. In training, the batch is cut
    into shards that each get their own draw; otherwise the posterior mean is used. To train on a
    bound and certify, pass the finished network to `make_stochastic`, which keeps these layers'
    settings, freezes all other weights, and records where the prior came from.

    Args:
        layer: any Keras layer that takes its tensors in its first argument.
        prior_scale: the prior's scale.
        distribution: "normal" or "laplace".
        shards: draws per batch. Inside a stochastic model, `PacBayesLoss` decides that instead.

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
        prior_scale: float = 0.05,
        distribution: str = "normal",
        shards: int = 4,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"`layer` must be a Keras layer. Received: layer={layer!r}")
        # The inner layer casts for itself, and the draws must stay in full precision.
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.layer = layer
        self.prior_scale = validate.positive("prior_scale", prior_scale)
        self.distribution = validate.choice("distribution", distribution, FAMILIES)
        self.shards = validate.integer("shards", shards)
        self.supports_masking = layer.supports_masking
        self._noise = NoiseStream()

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
        gain = scales.optimizer_gain(self.prior_scale, learnt_prior=False)
        self.weight_distribution = WeightDistribution(
            centres, self.name, self.distribution, prior_scale=self.prior_scale, gain=gain
        )

    @property
    def posterior(self) -> Any:
        return self._built_distribution().posterior

    @property
    def prior(self) -> Any:
        return self._built_distribution().prior

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        if substituting():
            return self.layer(inputs, training=training)
        weights = self.weight_distribution
        if not training:
            means = list(zip(weights.centres(), weights.means(), strict=True))
            return run_with(self.layer, means, inputs).outputs
        keys = self._noise.next_keys(2)
        draws = list(zip(weights.centres(), weights.sample(keys[0], self.shards)[0], strict=True))
        run = functools.partial(run_draws, self.layer, draws, key=keys[1], training=training)
        return run_sharded(run, inputs, self.shards).with_masks()

    def compute_output_spec(self, inputs: Nest, training: bool = False) -> Nest:
        return self.layer.compute_output_spec(inputs)

    def compute_mask(self, inputs: Nest, previous_mask: Tensor | None) -> Tensor | None:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "prior_scale": self.prior_scale,
            "distribution": self.distribution,
            "shards": self.shards,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Stochastic":
        layer = keras.saving.deserialize_keras_object(config["layer"])
        return cls(**{**config, "layer": layer})

    def _built_distribution(self) -> WeightDistribution:
        if not self.built:
            raise ValueError(f"Layer {self.name!r} has no weights yet. Call or build it first.")
        return self.weight_distribution
