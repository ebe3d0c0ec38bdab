"""Turning the outputs of several draws into a prediction and its estimated risk."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.losses.binding.decisions import DecisionRule, Decisions
from keras_pacbayes.models.predictors import KerasPredictor

SCORES = ("confidence", "vote", "importance")

_MOST_KEPT_WEIGHTS = 2**27

Member = tuple[list[Tensor], float]


@dataclass(frozen=True)
class Predictions:
    """Arrays with one entry per example, or per pixel or token.

    Attributes:
        classes: the predicted class, also where the classifier abstains.
        risk: an estimate of the chance that it is wrong. It carries no guarantee for one input.
        abstain: whether `risk` is above the threshold.
        probabilities: the mean probabilities over the draws, with one more axis for the classes.
        unmasked: False at padding that the network masks.
    """

    classes: np.ndarray
    risk: np.ndarray
    abstain: np.ndarray
    probabilities: np.ndarray
    unmasked: np.ndarray


class Scored(NamedTuple):
    """The fields are those of `Predictions`."""

    classes: np.ndarray
    risk: np.ndarray
    probabilities: np.ndarray
    unmasked: np.ndarray


class Ensemble:
    """Draws of a predictor, fixed by `seed` or else new at each use."""

    def __init__(self, predictor: KerasPredictor, score: str, draws: int, seed: int | None) -> None:
        self._predictor, self._score, self._draws, self._seed = predictor, score, draws, seed
        self._evaluator = predictor.evaluator()
        self._kept: list[Member] = []

    def __call__(
        self, rows: Batch, rule: DecisionRule, batch_size: int, noise: np.random.Generator
    ) -> Scored:
        probabilities, votes, total = np.zeros(()), np.zeros(()), -np.inf
        for values, log_ratio in self._members():
            member = rule.read(*self._evaluator.in_batches(rows, batch_size, noise, values))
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

    def highest_risk(self, rule: DecisionRule, classes: int) -> float:
        """Unless an output is NaN."""
        if self._score == "confidence":
            return 1 - rule.least_chosen_probability(classes)
        if self._score == "vote":
            return 1 - math.ceil(self._draws / classes) / self._draws
        return 1 - 1 / classes

    def _members(self) -> Iterator[Member]:
        if self._kept:
            return iter(self._kept)
        seed = secrets.randbits(128) if self._seed is None else self._seed
        draws = (self._predictor.exact_draw(seed, number) for number in range(self._draws))
        members = (([*map(ops.convert_to_tensor, d.values)], d.log_ratio) for d in draws)
        size = sum(math.prod(variable.shape) for variable in self._predictor.variables)
        if self._seed is None or size * self._draws > _MOST_KEPT_WEIGHTS:
            return members
        self._kept = list(members)
        return iter(self._kept)


def _one_hot(member: Decisions) -> np.ndarray:
    """A draw with a NaN output casts no vote."""
    return member.classes[..., None] == np.arange(member.probabilities.shape[-1])
