"""The predictor that draws new weights for each prediction."""

from collections.abc import Mapping
from typing import Self

import keras
import numpy as np

from keras_pacbayes._backend import backend
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.exact_draws import ExactDraw, exact_draw
from keras_pacbayes.predictors.external import EXTERNAL
from keras_pacbayes.predictors.fixed import PlainNetwork, Prior


class Gibbs(Predictor):
    name = "gibbs"
    description = (
        "A new draw of the weights for each prediction, as `sample_predictions` makes. "
        "`model.predict` uses the posterior mean, which this certificate does not cover."
    )

    def __init__(self, model: StochasticModel) -> None:
        self._model, self.network, self.variables = model, model.network, model.centres()

    @classmethod
    def of(cls, model: StochasticModel, digests: Mapping[str, str] | None = None) -> Self:
        return cls(model)

    @classmethod
    def condition(cls, terms: Mapping[str, float]) -> str:
        return ", when its weights are drawn anew for each prediction"

    @property
    def digest(self) -> str:
        return self._model.digest()

    def signature(self) -> list[float]:
        return Prior.of(self._model).signature()

    def draw(self, noise: np.random.Generator) -> list[Tensor]:
        samples = [each.sample(backend.new_key(noise), 1)[0] for each in self._model.distributions]
        return [stacked[0] for weights in samples for stacked in weights]

    def exact_draw(self, seed: int, number: int) -> ExactDraw:
        return exact_draw(self._model, seed, number)


def predictor_of(
    model: keras.Model, kind: type[Predictor] = Gibbs, digests: Mapping[str, str] | None = None
) -> Predictor:
    """A stochastic model's predictor of that kind. A plain model has only one."""
    if isinstance(model, Artefact):
        return EXTERNAL[model.kind](model)
    return kind.of(model, digests) if isinstance(model, StochasticModel) else PlainNetwork(model)
