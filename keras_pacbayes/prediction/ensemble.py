"""Turning the outputs of several draws into a prediction and its estimated risk."""

import secrets
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._typing import Tensor
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.losses.decisions import DecisionRule, Decisions
from keras_pacbayes.models.exact_draws import exact_draw
from keras_pacbayes.models.inference import FixedWeights, slices
from keras_pacbayes.models.stochastic_model import StochasticModel, network_of

SCORES = ("confidence", "vote", "importance")

_MOST_KEPT_WEIGHTS = 2**27

Member = tuple[list[Tensor], float]


class Scored(NamedTuple):
    """The fields are those of `Predictions`."""

    classes: np.ndarray
    risk: np.ndarray
    probabilities: np.ndarray
    unmasked: np.ndarray


class Ensemble:
    """Draws of a stochastic model, fixed by `seed` or else new at each use; or one plain model."""

    def __init__(self, model: keras.Model, score: str, draws: int, seed: int | None) -> None:
        self._model, self._score, self._draws, self._seed = model, score, draws, seed
        centres = model.centres() if isinstance(model, StochasticModel) else []
        self._run = FixedWeights(network_of(model), centres)
        self._kept: list[Member] = []

    def __call__(
        self, rows: Batch, rule: DecisionRule, batch_size: int, noise: np.random.Generator
    ) -> Scored:
        probabilities, votes, total = np.zeros(()), np.zeros(()), -np.inf
        for values, log_ratio in self._members():
            parts = [self._run(values, part.x, noise) for part in slices(rows, batch_size)]
            outputs = keras.tree.map_structure(lambda *a: np.concatenate(a), *parts)
            member = rule.read(*outputs)
            probabilities = probabilities + member.probabilities / self._draws
            if self._score == "vote":
                votes = votes + _one_hot(member)
            elif self._score == "importance":
                total = np.logaddexp(total, -log_ratio)
                votes = votes + np.exp(-log_ratio - total) * (_one_hot(member) - votes)
        if self._score == "confidence":
            shares, classes = probabilities, rule.choose(probabilities)
        else:
            shares = votes / self._draws if self._score == "vote" else votes
            classes = shares.argmax(axis=-1)
        risk = 1 - np.take_along_axis(shares, classes[..., None], axis=-1)[..., 0]
        return Scored(classes, np.clip(risk, 0, 1), probabilities.astype("f4"), member.unmasked)

    def _members(self) -> Iterator[Member]:
        model = self._model
        if not isinstance(model, StochasticModel):
            return iter([([], 0.0)])
        if self._kept:
            return iter(self._kept)
        seed = secrets.randbits(128) if self._seed is None else self._seed
        draws = (exact_draw(model, seed, number) for number in range(self._draws))
        members = (([*map(ops.convert_to_tensor, d.values)], d.log_ratio) for d in draws)
        if self._seed is None or model.stochastic_size() * self._draws > _MOST_KEPT_WEIGHTS:
            return members
        self._kept = list(members)
        return iter(self._kept)


def _one_hot(member: Decisions) -> np.ndarray:
    """A draw with a NaN output casts no vote."""
    return member.classes[..., None] == np.arange(member.probabilities.shape[-1])
