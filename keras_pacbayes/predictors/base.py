"""`Predictor`."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import keras
import numpy as np

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.forward.attack import Threat
from keras_pacbayes.forward.evaluator import Evaluator
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.reference import Assignments
from keras_pacbayes.network.signature import same_signature
from keras_pacbayes.predictors.exact_draws import ExactDraw


class Predictor(abc.ABC):
    """A way of predicting: a network, and the values that some of its variables take.

    Attributes:
        name: as a certificate records it.
        subject: whose loss a statement speaks of.
        description: what is covered and what is not, for a certificate's reader.
        can_be_attacked: whether an attack on it sees one draw alone, as a PAC-Bayes bound needs.
    """

    name: ClassVar[str]
    subject: ClassVar[str] = "the model's"
    description: ClassVar[str]
    can_be_attacked: ClassVar[bool] = True

    network: keras.Model
    variables: Sequence[keras.Variable]

    @classmethod
    @abc.abstractmethod
    def of(cls, model: StochasticModel, digests: Mapping[str, str] | None = None) -> Self:
        """That of a model, and of a certificate with these digests."""

    @classmethod
    def condition(cls, terms: Mapping[str, float]) -> str:
        """What a statement would be false without, to follow its figure."""
        return ""

    @property
    @abc.abstractmethod
    def digest(self) -> str: ...

    @abc.abstractmethod
    def signature(self) -> list[float]:
        """A few outputs, which identify the layers."""

    @abc.abstractmethod
    def draw(self, noise: np.random.Generator) -> list[Tensor]:
        """Values for `variables`."""

    @abc.abstractmethod
    def exact_draw(self, seed: int, number: int) -> ExactDraw:
        """The same on every back end."""

    def has_signature(self, recorded: list[float]) -> bool:
        return same_signature(self.network, self.signature(), recorded)

    def probing_weights(self) -> Assignments:
        """Weights to try the network with: a branch that starts at zero hides what it does."""
        return list(zip(self.variables, self.draw(np.random.default_rng(0)), strict=True))

    def evaluator(self, threat: Threat | None = None) -> Evaluator:
        """Each of its calls takes the values of a draw."""
        return Evaluator(Runner(self.network), given=self.variables, threat=threat)
