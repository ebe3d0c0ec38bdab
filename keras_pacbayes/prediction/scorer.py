"""`Scorer`, which gives a selective classifier the classes and risks of any rows."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.streams import private_generator, private_seed
from keras_pacbayes.data.blanks import without_blanks
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.losses.binding.loss_record import LossConfig, loss_config
from keras_pacbayes.losses.binding.resolving import check_loss
from keras_pacbayes.models.any_model import digest_of, network_of
from keras_pacbayes.models.output_losses import declared_from_logits, resolved_loss
from keras_pacbayes.models.predictors import keras_predictor
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.usage import Usage
from keras_pacbayes.prediction import thresholds
from keras_pacbayes.prediction.ensemble import SCORES, Ensemble, Scored
from keras_pacbayes.prediction.snapshot import Snapshot

# A piece's probabilities are held several times over, in float64.
_OUTPUTS_PER_PIECE = 2**19
_TRIAL_ROWS = 4


class Scorer:
    """The arguments are those of `SelectiveClassifier`.

    Attributes:
        seed: the one that `exact_draw` takes, not the user's. With None, the draws are not fixed.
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
        self.score = validate.choice("score", score, SCORES)
        self.draws = validate.integer("draws", draws)
        seed = validate.optional_integer("seed", seed, minimum=0)
        if not isinstance(model, StochasticModel):
            if score != "confidence":
                raise ValueError('A plain model has no draws to count. Use `score="confidence"`.')
            self.draws, seed = 1, 0
        check_loss(loss)
        self.model, self.predictor = model, keras_predictor(model)
        self.digest = self.predictor.digest
        self.loss, self.from_logits = loss, declared_from_logits(model, from_logits)
        self.loss_config: LossConfig = []
        self._snapshot: Snapshot | None = None
        self._prepared: dict[str, tuple[DecisionRule, Usage]] = {}
        # The stored seed has few enough bits to survive any reader of JSON.
        self.fix_draws(None if seed is None else private_seed("classifier", seed) % 2**53)

    def fix_draws(self, seed: int | None) -> None:
        self.seed = seed
        self._ensemble = Ensemble(self.predictor, self.score, self.draws, seed)

    def check_unchanged(self) -> None:
        if self._snapshot and self._snapshot.is_current():
            return
        if digest_of(self.model) != self.digest:
            raise CertificationError(
                "The model's weights have changed since this classifier was made. Make a new one."
            )
        self._snapshot = Snapshot(self.model)

    def prepare(self, rows: Batch) -> tuple[DecisionRule, Usage]:
        """Checks and traces the model, once for each shape of rows."""
        shapes = repr(keras.tree.map_structure(lambda leaf: str(leaf.shape[1:]), rows.x))
        if shapes not in self._prepared:
            sample = _trial_inputs(rows)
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
            yield self._ensemble(piece, rule, size, noise)

    def tally(self, rows: Rows) -> thresholds.Tally:
        noise = private_generator("calibration", self.seed or 0)
        rule, _ = self.prepare(rows.probe)
        trial = next(self.scored(rows.probe.take([0]), None, np.random.default_rng(0)))
        highest_risk = self._ensemble.highest_risk(rule, trial.probabilities.shape[-1])
        candidates = thresholds.grid(self.score, self.draws, highest_risk)
        return thresholds.tally(rows, candidates, rule, lambda c: self.scored(c, None, noise))


def _trial_inputs(rows: Batch) -> Nest:
    return without_blanks(rows.take(np.linspace(0, rows.size - 1, _TRIAL_ROWS).astype(int))).x
