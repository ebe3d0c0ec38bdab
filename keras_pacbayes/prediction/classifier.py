"""`SelectiveClassifier`."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import documents, storage, validate
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.streams import private_generator, private_seed
from keras_pacbayes.auditing import assumptions
from keras_pacbayes.auditing.auditor import Audit, Auditor
from keras_pacbayes.auditing.classes import names_for
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.auditing.reading import Reading, declared_from_logits
from keras_pacbayes.bounds import predictors
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.forms import column_problem
from keras_pacbayes.data.reading.sources import Given, open_source
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.losses.binding.loss_record import LossConfig, loss_config, recorded_loss
from keras_pacbayes.losses.binding.resolving import check_loss
from keras_pacbayes.models.any_model import (
    as_stochastic,
    candidates_of,
    digest_of,
    form_of,
    network_of,
    record_of,
)
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.inputs import check_inputs, check_values, without_blanks
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.signature import signature
from keras_pacbayes.network.usage import Usage, trace_usage
from keras_pacbayes.prediction import markov, rule_files, thresholds
from keras_pacbayes.prediction.ensemble import SCORES, Ensemble, Predictions, Scored
from keras_pacbayes.prediction.guarantee import Guarantee, counting
from keras_pacbayes.prediction.snapshot import Snapshot
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.training.loss_setup import resolved_loss

FORMAT_VERSION = 2

# A piece's probabilities are held several times over, in float64.
_OUTPUTS_PER_PIECE = 2**19
_TRIAL_ROWS = 4

_ONE_RULE = (
    "The score, the seed and the number of draws were not picked by their result on these rows."
)


class SelectiveClassifier:
    """Predicts a class with its estimated risk, and abstains where that exceeds a threshold.

    `for_error`, `for_rejection_rate` and `from_certificate` choose the threshold and attach a
    `guarantee`. The constructor attaches none.

    Args:
        model: a stochastic model, or a plain one such as `export` returns.
        score: the risk is one minus the predicted class's mean probability ("confidence"), its
            share of the draws' votes ("vote"), or that share weighted by prior / posterior as in
            the paper ("importance").
        draws: how many networks to draw. A plain model is run once.
        threshold: the highest risk at which to predict.
        seed: fixes the draws. With None, every call has new ones.
        loss: "zero_one" or a `ZeroOne`; for several outputs, a dict that names the one to read.
        from_logits: whether the outputs are logits. By default this is read from the model.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> SelectiveClassifier(model, threshold=0.1).predict(np.zeros((2, 4))).abstain
    array([ True,  True])
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        score: str = "confidence",
        draws: int = 32,
        threshold: float = 1.0,
        seed: int | None = 0,
        loss: Any = "zero_one",
        from_logits: bool | None = None,
    ) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
        model = as_stochastic(model)
        self._score = validate.choice("score", score, SCORES)
        self._draws = validate.integer("draws", draws)
        seed = validate.optional_integer("seed", seed, minimum=0)
        self._threshold = validate.probability("threshold", threshold)
        if not isinstance(model, StochasticModel):
            if score != "confidence":
                raise ValueError('A plain model has no draws to count. Use `score="confidence"`.')
            self._draws, seed = 1, 0
        check_loss(loss)
        self._model, self._digest = model, digest_of(model)
        self._snapshot: Snapshot | None = None
        self._form = form_of(model)  # It keeps a Task's traced preprocessor.
        self._loss, self._from_logits = loss, declared_from_logits(model, from_logits)
        # The stored seed has few enough bits to survive any reader of JSON.
        self._fix_draws(None if seed is None else private_seed("classifier", seed) % 2**53)
        self._columns: tuple[str, ...] = ()
        self._prepared: dict[str, tuple[DecisionRule, Usage]] = {}
        self._loss_config: LossConfig = []
        self._guarantee: Guarantee | None = None

    @property
    def threshold(self) -> float:
        """The highest risk at which a prediction is made."""
        return self._threshold

    @property
    def guarantee(self) -> Guarantee | None:
        """What is proved about this rule."""
        return self._guarantee

    @classmethod
    def for_error(
        cls,
        model: keras.Model,
        x: Any,
        y: Any = None,
        *,
        error: float,
        delta: float = 0.05,
        groups: Any = None,
        duplicates: str = "copies",
        trained_on: Any = None,
        class_names: Any = None,
        **options: Any,
    ) -> "SelectiveClassifier":
        """Abstains as rarely as it can while certifying `error` among accepted inputs.

        Args:
            model: a stochastic model, or a plain one.
            x: labelled rows that nothing was trained or certified on.
            y: their labels, as numbers or names; None with a dataset.
            error: the target error rate.
            delta: the whole probability that the guarantee is false.
            groups: as for `holdout_bound`.
            duplicates: as for `holdout_bound`.
            trained_on: as for `holdout_bound`.
            class_names: as for `holdout_bound`. Predictions are still numbers.
            **options: those of the constructor, except `threshold`.

        Raises:
            CertificationError: if no threshold certifies `error`, or the rows are not fresh.
        """
        error = validate.fraction("error", error, 0.01)
        delta = validate.fraction("delta", delta, 0.05)
        new = cls._with_fixed_draws(model, options)
        auditor = Auditor(new._model, Role.HELD_OUT, trained_on)
        given = Given.of(x, y, groups)
        names = names_for(new._model, given.y, class_names)
        reading = Reading(new._loss, duplicates, new._from_logits, names)
        audit = auditor.check(*auditor.read_labelled(given, reading))
        choice = thresholds.for_error(
            new._tally(audit.rows), error, delta / candidates_of(new._model)
        )
        return new._adopt(choice, audit, delta)

    @classmethod
    def for_rejection_rate(
        cls,
        model: keras.Model,
        x: Any,
        *,
        rejection_rate: float,
        delta: float = 0.05,
        groups: Any = None,
        duplicates: str = "copies",
        trained_on: Any = None,
        **options: Any,
    ) -> "SelectiveClassifier":
        """Abstains as often as `rejection_rate` provably allows, judged on unlabelled rows.

        The error among accepted inputs is not bounded.

        Args:
            model: a stochastic model, or a plain one.
            x: inputs that nothing was trained or certified on.
            rejection_rate: the largest share of predictions to withhold.
            delta: the whole probability that the guarantee is false.
            groups: as for `holdout_bound`.
            duplicates: as for `holdout_bound`.
            trained_on: as for `holdout_bound`.
            **options: those of the constructor, except `threshold`.
        """
        rate = validate.fraction("rejection_rate", rejection_rate, 0.1)
        delta = validate.fraction("delta", delta, 0.05)
        new = cls._with_fixed_draws(model, options)
        auditor = Auditor(new._model, Role.HELD_OUT, trained_on)
        audit = auditor.check(auditor.read_unlabelled(Given.of(x, None, groups), duplicates))
        counts = new._tally(audit.rows)
        choice = thresholds.for_rejection_rate(counts, rate, delta / candidates_of(new._model))
        return new._adopt(choice, audit, delta)

    @classmethod
    def from_certificate(
        cls,
        model: StochasticModel,
        certificate: Certificate,
        rejection_rate: float,
        draws: int = 32,
    ) -> "SelectiveClassifier":
        """The paper's Eq. 4: a threshold of bound / `rejection_rate`, which needs no more data.

        A certificate on "zero_one" gives the "vote" score, and one on "expected_error" the
        "confidence" score. Every call makes new draws, and the guarantee averages over them.

        Args:
            model: the stochastic model that was certified.
            certificate: its Gibbs certificate.
            rejection_rate: the largest share of predictions to withhold.
            draws: how many networks to draw in each call.
        """
        rate = validate.fraction("rejection_rate", rejection_rate, 0.1)
        bound, options = markov.read_certificate(model, certificate, rate)
        threshold = predictors.markov_threshold(bound, rate)
        new = cls(model, draws=draws, threshold=threshold, seed=None, **options)
        new._guarantee = markov.guarantee(model, certificate, bound, threshold, rate)
        return new

    def predict(self, x: Any, batch_size: int | None = None) -> Predictions:
        """The classes, their estimated risks, and where to abstain.

        Args:
            x: inputs or a dataset, without labels.
            batch_size: rows per forward pass. The default follows the network's size.
        """
        return self._predict(x, validate.optional_integer("batch_size", batch_size), False)

    def save(self, path: storage.FilePath) -> None:
        """Writes the rule and its guarantee as JSON, atomically. The model is saved separately.

        Args:
            path: the file.
        """
        documents.write_json(path, "classifier", FORMAT_VERSION, self._content())

    @classmethod
    def load(cls, path: storage.FilePath, model: keras.Model) -> "SelectiveClassifier":
        """Reads a file written by `save`.

        Args:
            path: the file.
            model: the model that it was made with.
        """
        return cls._from_content(
            *documents.read_json(path, "classifier", FORMAT_VERSION), path, model
        )

    def _predict(self, x: Any, batch_size: int | None, independent: bool) -> Predictions:
        """With `independent`, no two rows share any randomness."""
        self._check_unchanged()
        source = open_source(x, None, self._form, needs_labels=False)
        parts: list[Scored] = []
        rows, noise = 0, np.random.default_rng()
        for chunk in source.prepared().chunks():
            self._check_columns(source.columns)
            self._prepare(chunk)
            check_values(network_of(self._model), chunk._replace(y=None), rows)
            rows += chunk.size
            for piece in chunk.slices(1) if independent and self._seed is None else [chunk]:
                parts += self._scored(piece, batch_size, noise)
        if len({part.risk.shape[1:] for part in parts}) != 1:
            raise ValueError("`x` must have at least one row, and all rows must have one shape.")
        classes, risk, probabilities, unmasked = map(np.concatenate, zip(*parts, strict=True))
        return Predictions(classes, risk, risk > self._threshold, probabilities, unmasked)

    def _check_unchanged(self) -> None:
        if self._snapshot and self._snapshot.is_current():
            return
        if digest_of(self._model) != self._digest:
            raise CertificationError(
                "The model's weights have changed since this classifier was made. Make a new one."
            )
        self._snapshot = Snapshot(self._model)

    def _check_columns(self, columns: tuple[str, ...]) -> None:
        tables = [self._columns]
        if record := record_of(self._model):
            tables += [*record.prior_rows.columns, *record.used_rows.columns]
        for expected in tables:
            if problem := column_problem(
                columns, expected, "the table that the model was set up on"
            ):
                raise CertificationError(problem)

    def _scored(
        self, rows: Batch, batch_size: int | None, noise: np.random.Generator
    ) -> Iterator[Scored]:
        """One result for each of some consecutive pieces of `rows`."""
        rule, usage = self._prepare(rows)
        size = usage.independent_batch_size(batch_size)
        for piece in rows.slices(max(_OUTPUTS_PER_PIECE // usage.outputs, 1)):
            yield self._ensemble(piece, rule, size, noise)

    def _prepare(self, rows: Batch) -> tuple[DecisionRule, Usage]:
        shapes = repr(keras.tree.map_structure(lambda leaf: str(leaf.shape[1:]), rows.x))
        if shapes not in self._prepared:
            network, sample = network_of(self._model), _trial_inputs(rows)
            check_inputs(network, sample, "x")
            loss = resolved_loss(self._model, self._loss, self._from_logits, sample)
            rule = DecisionRule.of(loss, "`SelectiveClassifier`")
            self._loss_config = loss_config(loss)
            self._prepared[shapes] = (rule, trace_usage(network, sample))
        return self._prepared[shapes]

    @classmethod
    def _with_fixed_draws(
        cls, model: keras.Model, options: dict[str, Any]
    ) -> "SelectiveClassifier":
        if "threshold" in options or options.get("seed", 0) is None:
            raise ValueError(
                "The threshold is chosen from the rows, for one fixed set of draws. Leave out "
                "`threshold`, and do not pass `seed=None`."
            )
        return cls(model, **options)

    def _fix_draws(self, seed: int | None) -> None:
        self._seed = seed
        self._ensemble = Ensemble(predictor_of(self._model), self._score, self._draws, seed)

    def _tally(self, rows: Rows) -> thresholds.Tally:
        noise = private_generator("calibration", self._seed or 0)
        rule, _ = self._prepare(rows.probe)
        trial = next(self._scored(rows.probe.take([0]), None, np.random.default_rng(0)))
        highest_risk = 1 - rule.least_chosen_probability(trial.probabilities.shape[-1])
        candidates = thresholds.grid(self._score, self._draws, highest_risk)
        return thresholds.tally(rows, candidates, rule, lambda c: self._scored(c, None, noise))

    def _adopt(
        self, choice: thresholds.Choice, audit: Audit, delta: float
    ) -> "SelectiveClassifier":
        rows = audit.rows
        self._threshold, self._columns = choice.threshold, rows.census.columns
        self._guarantee = Guarantee(
            rejection_rate=choice.rejection_rate,
            error=choice.error,
            delta=delta,
            method="holdout",
            n=rows.n,
            population=audit.scope.population(),
            counting=counting(self._model, self._loss_config, only_labelled=False),
            provisos=list(audit.scope.provisos),
            cautions=list(audit.scope.cautions),
            omits_common_input=audit.scope.omits_common_input,
            unit=rows.unit,
            assumptions=[
                *assumptions.about_rows(rows),
                *assumptions.about_candidates(candidates_of(self._model)),
                *audit.not_checked,
                _ONE_RULE,
            ],
        )
        return self

    def _content(self) -> dict[str, Any]:
        if not self._loss_config:
            if (sample := made_up_inputs(network_of(self._model))) is None:
                raise ValueError("The model's outputs are not known yet. Call `predict` once.")
            self._prepare(Batch(sample, None))
        rule = rule_files.StoredRule(
            score=self._score,
            draws=self._draws,
            threshold=self._threshold,
            seed=self._seed,
            loss_config=self._loss_config,
            model_digest=self._digest,
            signature=signature(network_of(self._model)),
            columns=list(self._columns),
        )
        return rule_files.content_of(rule, self._guarantee)

    @classmethod
    def _from_content(
        cls, content: dict[str, Any], version: int, path: storage.FilePath, model: keras.Model
    ) -> "SelectiveClassifier":
        model = as_stochastic(model)
        rule, proved = rule_files.read_content(content, version, path, model)
        loss, from_logits = recorded_loss(rule.loss_config)
        new = cls(
            model,
            score=rule.score,
            draws=rule.draws,
            threshold=rule.threshold,
            seed=rule.seed,
            loss=loss,
            from_logits=from_logits,
        )
        rule_files.check_made_for(rule, model, new._digest)
        new._fix_draws(rule.seed)
        new._loss_config, new._columns, new._guarantee = rule.loss_config, (*rule.columns,), proved
        return new


def _trial_inputs(rows: Batch) -> Nest:
    return without_blanks(rows.take(np.linspace(0, rows.size - 1, _TRIAL_ROWS).astype(int))).x
