"""The predictors that are one network with fixed weights."""

import re
from collections.abc import Mapping, Sequence
from typing import Self

import keras
import numpy as np

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.models.digests import saved_digest, weights_digest
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import keras_lora
from keras_pacbayes.network.adapting.adapted import merged_into_base
from keras_pacbayes.network.reference import Assignments
from keras_pacbayes.network.signature import signature
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.exact_draws import ExactDraw, exact_draw


class Fixed(Predictor):
    """A network with other values for some of its variables, or for none."""

    def __init__(self, network: keras.Model, weights: Assignments = ()) -> None:
        self.network, self.weights = network, weights
        self.variables = [variable for variable, _ in weights]
        self.values = [value for _, value in weights]

    @classmethod
    def of(cls, model: StochasticModel, digests: Mapping[str, str] | None = None) -> Self:
        return cls.at(model, [centre.value for centre in model.centres()])

    @classmethod
    def at(cls, model: StochasticModel, values: Sequence[Tensor]) -> Self:
        """With `values` for `model.centres()`. Adapters are merged, as they are when exported."""
        weights = list(zip(model.centres(), values, strict=True))
        return cls(*merged_into_base(model.network, weights))

    @property
    def digest(self) -> str:
        return weights_digest(self.network, self.weights)

    def digests(self) -> dict[str, str]:
        """As a certificate records them."""
        found = {"network": self.digest}
        if keras_lora.unsaved_weights(self.network):
            found["saved_network"] = saved_digest(self.network, self.weights)
        return found

    def signature(self) -> list[float]:
        return signature(self.network, self.weights)

    def draw(self, noise: np.random.Generator) -> list[Tensor]:
        return self.values

    def exact_draw(self, seed: int, number: int) -> ExactDraw:
        return ExactDraw(self.values, 0.0)


class PlainNetwork(Fixed):
    name = "network"
    description = "The network as it is, in inference mode."


class Prior(Fixed):
    name = "prior"
    subject = "the prior network's"
    description = "The prior network, without noise. The trained posterior is not covered."


class Mean(Fixed):
    name = "mean"
    description = "The posterior mean, as `model.predict` uses and `export` gives."
    can_be_attacked = False

    @classmethod
    def of(cls, model: StochasticModel, digests: Mapping[str, str] | None = None) -> Self:
        return cls.at(model, model.means())


class OneDraw(Fixed):
    name = "draw"
    subject = "the exported model's"
    description = (
        "One fixed draw of the weights, which `export` gives. `model.predict` is not covered."
    )

    seed: str
    drawn: ExactDraw

    @classmethod
    def of(cls, model: StochasticModel, digests: Mapping[str, str] | None = None) -> Self:
        seed = (digests or {}).get("draw_seed", "")
        if not re.fullmatch("[0-9a-fA-F]+", seed):
            raise ValueError("The certificate has no valid `draw_seed`. Issue it again.")
        drawn = exact_draw(model, int(seed, 16))
        predictor = cls.at(model, drawn.values)
        predictor.seed, predictor.drawn = seed, drawn
        return predictor

    def digests(self) -> dict[str, str]:
        return {**super().digests(), "draw_seed": self.seed}
