"""Predictions from draws of a posterior, with their estimated risks."""

import math
import operator
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import backend, graph
from keras_pacbayes.backend.outputs import made_up_inputs
from keras_pacbayes.backend.reference import Usage
from keras_pacbayes.data.arrays import Batch, without_blanks
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.splitting import private_generator, private_seed
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.predictor import Outputs
from keras_pacbayes.losses.resolving import (
    DecisionRule,
    Decisions,
    LossConfig,
    check_loss,
    loss_config,
)
from keras_pacbayes.models import guarantee
from keras_pacbayes.models.guarantee import Scored
from keras_pacbayes.models.history import declared_from_logits, digest_of, network_of, resolved_loss
from keras_pacbayes.models.predictors import exact_draw, keras_predictor
from keras_pacbayes.models.stochastic_model import StochasticModel

SCORES = ("confidence", "vote", "importance")

_MOST_KEPT_WEIGHTS = 2**27
# A piece's probabilities are held several times over, in float64.
_OUTPUTS_PER_PIECE = 2**19
_TRIAL_ROWS = 4
# Rows times draws. Above this the time goes to the rows, and no longer to the calls.
_MOST_IN_ONE_CALL = 512

Member = tuple[list[Tensor], float]
"""A draw's values and its log ratio."""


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


class Scorer:
    """The arguments are those of `SelectiveClassifier`.

    Attributes:
        seed: the one that `exact_draw` takes, not the user's. With None, the draws are not fixed.
            It may be replaced until the first rows are scored.
        loss_config: empty until the model's outputs are known.
    """

    def __init__(
        self,
        model: keras.Model,
        score: str,
        draws: int,
        seed: int | None,
        loss: Any,
        from_logits: bool | None,
    ) -> None:
        self.score = checks.choice("score", score, SCORES)
        self.draws = checks.integer("draws", draws)
        seed = checks.optional_integer("seed", seed, minimum=0)
        if not isinstance(model, StochasticModel):
            if score != "confidence":
                raise ValueError('A plain model has no draws to count. Use `score="confidence"`.')
            self.draws, seed = 1, 0
        check_loss(loss)
        self.model, self.predictor = model, keras_predictor(model)
        self.digest = self.predictor.digest
        self.loss, self.from_logits = loss, declared_from_logits(model, from_logits)
        self.loss_config: LossConfig = []
        self._snapshot: _Snapshot | None = None
        self._prepared: dict[str, tuple[DecisionRule, Usage]] = {}
        self._evaluator = self.predictor.evaluator()
        self._kept: list[Member] = []
        self._stacked: list[Tensor] = []
        # The stored seed has few enough bits to survive any reader of JSON.
        self.seed = None if seed is None else private_seed("classifier", seed) % 2**53

    def check_unchanged(self) -> None:
        if self._snapshot and self._snapshot.is_current():
            return
        if digest_of(self.model) != self.digest:
            raise CertificationError(
                "The model's weights have changed since this classifier was made. Make a new one."
            )
        self._snapshot = _Snapshot(self.model)

    def prepare(self, rows: Batch) -> tuple[DecisionRule, Usage]:
        """Checks and traces the model, once for each shape of rows."""
        shapes = repr(keras.tree.map_structure(lambda leaf: str(leaf.shape[1:]), rows.x))
        if shapes not in self._prepared:
            spread = np.linspace(0, rows.size - 1, _TRIAL_ROWS).astype(int)
            sample = without_blanks(rows.take(spread)).x
            self.predictor.trial(sample)
            loss = resolved_loss(self.model, self.loss, self.from_logits, sample)
            rule = DecisionRule.of(loss, "`SelectiveClassifier`")
            self.loss_config = loss_config(loss)
            self._prepared[shapes] = (rule, self.predictor.usage(sample))
        return self._prepared[shapes]

    def known_loss_config(self) -> LossConfig:
        if not self.loss_config:
            if (sample := made_up_inputs(network_of(self.model))) is None:
                raise ValueError("The model's outputs are not known yet. Call `predict` once.")
            self.prepare(Batch(sample, None))
        return self.loss_config

    def scored(
        self, rows: Batch, batch_size: int | None, noise: np.random.Generator
    ) -> Iterator[Scored]:
        """One result for each of some consecutive pieces of `rows`."""
        rule, usage = self.prepare(rows)
        size = usage.independent_batch_size(batch_size)
        for piece in rows.slices(max(_OUTPUTS_PER_PIECE // usage.outputs, 1)):
            yield self._score_piece(piece, rule, size, noise)

    def tally(self, rows: Rows) -> guarantee.Tally:
        noise = private_generator("calibration", self.seed or 0)
        rule, _ = self.prepare(rows.probe)
        trial = next(self.scored(rows.probe.take([0]), None, np.random.default_rng(0)))
        highest_risk = self._highest_risk(rule, trial.probabilities.shape[-1])
        candidates = guarantee.grid(self.score, self.draws, highest_risk)
        return guarantee.tally(rows, candidates, rule, lambda c: self.scored(c, None, noise))

    def _score_piece(
        self, rows: Batch, rule: DecisionRule, batch_size: int, noise: np.random.Generator
    ) -> Scored:
        probabilities, votes, total = np.zeros(()), np.zeros(()), -np.inf
        for drawn, log_ratios in self._decisions(rows, rule, batch_size, noise):
            probabilities = probabilities + drawn.probabilities.sum(axis=0) / self.draws
            if self.score == "confidence":
                continue
            # A draw with a NaN output casts no vote.
            cast = drawn.classes[..., None] == np.arange(probabilities.shape[-1])
            if self.score == "vote":
                votes = votes + cast.sum(axis=0)
                continue
            for vote, log_ratio in zip(cast, log_ratios, strict=True):
                total = np.logaddexp(total, -log_ratio)
                votes = votes + np.exp(-log_ratio - total) * (vote - votes)
        if self.score == "confidence":
            shares, classes = probabilities, rule.choose(probabilities)
        else:
            shares = votes / self.draws if self.score == "vote" else votes
            classes = shares.argmax(axis=-1)
        risk = 1 - np.take_along_axis(shares, classes[..., None], axis=-1)[..., 0]
        return Scored(classes, np.clip(risk, 0, 1), probabilities.astype("f4"), drawn.unmasked[-1])

    def _decisions(
        self, rows: Batch, rule: DecisionRule, batch_size: int, noise: np.random.Generator
    ) -> Iterator[tuple[Decisions, list[float]]]:
        """Those of some draws at a time, along a first axis, and their log ratios."""

        def by_draw(outputs: Outputs) -> Decisions:
            return Decisions(*(a.reshape(-1, rows.size, *a.shape[1:]) for a in rule.read(*outputs)))

        members = self._members()
        is_few = rows.size * self.draws <= min(batch_size, _MOST_IN_ONE_CALL)
        if len(self._kept) > 1 and is_few:
            if not self._stacked:
                weights = zip(*(values for values, _ in self._kept), strict=True)
                self._stacked = [ops.stack(each) for each in weights]
            outputs = self._evaluator.each_on_all(rows, self._stacked, noise)
            yield by_draw(outputs), [log_ratio for _, log_ratio in self._kept]
            return
        for values, log_ratio in members:
            yield by_draw(self._evaluator.in_batches(rows, batch_size, noise, values)), [log_ratio]

    def _highest_risk(self, rule: DecisionRule, classes: int) -> float:
        """Unless an output is NaN."""
        if self.score == "confidence":
            return 1 - rule.least_chosen_probability(classes)
        if self.score == "vote":
            return 1 - math.ceil(self.draws / classes) / self.draws
        return 1 - 1 / classes

    def _members(self) -> Iterable[Member]:
        if not isinstance(self.model, StochasticModel):
            return [([], 0.0)]
        if self._kept:
            return self._kept
        seed = secrets.randbits(128) if self.seed is None else self.seed
        draws = (exact_draw(self.model, seed, number) for number in range(self.draws))
        members = (([*map(ops.convert_to_tensor, d.values)], d.log_ratio) for d in draws)
        size = sum(math.prod(variable.shape) for variable in self.predictor.variables)
        if self.seed is None or size * self.draws > _MOST_KEPT_WEIGHTS:
            return members
        self._kept = list(members)
        return self._kept


class _Snapshot:
    """A copy of the weights, and the objects that the layers hold, such as vocabularies."""

    def __init__(self, model: keras.Model) -> None:
        self._layers = [part.layer for part in graph.layers_of(model)]
        self._attributes = self._current_attributes()
        self._weights = graph.all_weights(model)
        self._copies = backend.resident([np.array(weight.numpy()) for weight in self._weights])
        self._are_equal = backend.compiled(self._compare, self._weights)

    def is_current(self) -> bool:
        """False need not mean a change that matters."""
        now = self._current_attributes()
        if len(now) != len(self._attributes) or not all(map(operator.is_, now, self._attributes)):
            return False
        return bool(self._are_equal(self._copies()))

    def _current_attributes(self) -> list[object]:
        return [value for layer in self._layers for value in vars(layer).values()]

    def _compare(self, copies: list[Tensor]) -> Tensor:
        pairs = zip(self._weights, copies, strict=True)
        are_equal = [ops.all(weight.value == copy) for weight, copy in pairs]
        return ops.all(ops.stack([True, *are_equal]))
