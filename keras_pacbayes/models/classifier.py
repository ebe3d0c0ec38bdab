"""`SelectiveClassifier`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Self

import keras
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes import _files as files
from keras_pacbayes.backend.inputs import check_values
from keras_pacbayes.backend.outputs import signature
from keras_pacbayes.bounds import derived
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.bounds.held_out import GAFFKE_CITED
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.data.forms import column_problem
from keras_pacbayes.data.sources import Given, open_source
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import issuing
from keras_pacbayes.guarantees.auditing import check
from keras_pacbayes.guarantees.classes import declared_names
from keras_pacbayes.guarantees.reading import Declared, Reading, Sample, read_sample
from keras_pacbayes.losses.resolving import recorded_loss
from keras_pacbayes.models import guarantee
from keras_pacbayes.models.guarantee import Choice, Guarantee, Scored, Tally, counting
from keras_pacbayes.models.history import network_of, record_of
from keras_pacbayes.models.scorer import Predictions, Scorer
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import as_stochastic

FORMAT_VERSION = 2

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
        self._model = as_stochastic(model)
        self._threshold = checks.probability("threshold", threshold)
        self._scorer = Scorer(self._model, score, draws, seed, loss, from_logits)
        self._columns: tuple[str, ...] = ()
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
        duplicates: str | None = None,
        trained_on: Any = None,
        held_out: bool = False,
        prevalence: str | None = None,
        class_names: Any = None,
        attempts: int = 1,
        **options: Any,
    ) -> Self:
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
            held_out: as for `certify_metrics`.
            prevalence: as for `certify`.
            class_names: as for `holdout_bound`. Predictions are still numbers.
            attempts: how many targets or models you may try on these rows.
            **options: those of the constructor, except `threshold`.

        Raises:
            CertificationError: if no threshold certifies `error`, or the rows are not fresh.
        """
        error = checks.fraction("error", error, 0.01)
        budget, new = Budget.of(delta), cls._with_fixed_draws(model, options)
        scorer, declared = new._scorer, Declared(trained_on, held_out, prevalence, attempts)
        names = declared_names(scorer.predictor.form, class_names)
        reading = Reading(scorer.loss, duplicates, scorer.from_logits, names)
        sample = read_sample(scorer.predictor, Given.of(x, y, groups), reading, declared)
        return new._calibrated(sample, declared, guarantee.for_error, error, budget)

    @classmethod
    def for_rejection_rate(
        cls,
        model: keras.Model,
        x: Any,
        *,
        rejection_rate: float,
        delta: float = 0.05,
        groups: Any = None,
        duplicates: str | None = None,
        trained_on: Any = None,
        held_out: bool = False,
        **options: Any,
    ) -> Self:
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
            held_out: as for `certify_metrics`.
            **options: those of the constructor, except `threshold`.
        """
        rate = checks.fraction("rejection_rate", rejection_rate, 0.1)
        budget, new = Budget.of(delta), cls._with_fixed_draws(model, options)
        given, declared = Given.of(x, None, groups), Declared(trained_on, held_out)
        reading = Reading(duplicates=duplicates)
        sample = read_sample(new._scorer.predictor, given, reading, declared, unlabelled="x")
        return new._calibrated(sample, declared, guarantee.for_rejection_rate, rate, budget)

    @classmethod
    def from_certificate(
        cls,
        model: StochasticModel,
        certificate: Certificate,
        rejection_rate: float,
        draws: int = 32,
    ) -> Self:
        """The paper's Eq. 4: a threshold of bound / `rejection_rate`, which needs no more data.

        A certificate on "zero_one" gives the "vote" score, and one on "expected_error" the
        "confidence" score. Every call makes new draws, and the guarantee averages over them.

        Args:
            model: the stochastic model that was certified.
            certificate: its Gibbs certificate.
            rejection_rate: the largest share of predictions to withhold.
            draws: how many networks to draw in each call.
        """
        rate = checks.fraction("rejection_rate", rejection_rate, 0.1)
        bound, options = guarantee.read_certificate(model, certificate, rate)
        threshold = derived.markov_threshold(bound, rate)
        new = cls(model, draws=draws, threshold=threshold, seed=None, **options)
        new._guarantee = guarantee.by_markov(new._model, certificate, bound, threshold, rate)
        return new

    def predict(self, x: Any, batch_size: int | None = None) -> Predictions:
        """The classes, their estimated risks, and where to abstain.

        Args:
            x: inputs or a dataset, without labels.
            batch_size: rows per forward pass. The default follows the network's size.
        """
        return self._predict(x, checks.optional_integer("batch_size", batch_size), False)

    def save(self, path: files.FilePath) -> None:
        """Writes the rule and its guarantee as JSON, atomically. The model is saved separately.

        Args:
            path: the file.
        """
        files.write_json(path, "classifier", FORMAT_VERSION, self._content())

    @classmethod
    def load(cls, path: files.FilePath, model: keras.Model) -> Self:
        """Reads a file written by `save`.

        Args:
            path: the file.
            model: the model that it was made with.
        """
        return cls._from_content(*files.read_json(path, "classifier", FORMAT_VERSION), path, model)

    def _predict(self, x: Any, batch_size: int | None, independent: bool) -> Predictions:
        """With `independent`, no two rows share any randomness."""
        self._scorer.check_unchanged()
        source = open_source(x, None, self._scorer.predictor.form, needs_labels=False)
        parts: list[Scored] = []
        rows, noise = 0, np.random.default_rng()
        for chunk in source.prepared().chunks():
            self._check_columns(source.columns)
            self._scorer.prepare(chunk)
            check_values(network_of(self._model), chunk._replace(y=None), rows)
            rows += chunk.size
            for piece in chunk.slices(1) if independent and self._scorer.seed is None else [chunk]:
                parts += self._scorer.scored(piece, batch_size, noise)
        if len({part.risk.shape[1:] for part in parts}) != 1:
            raise ValueError("`x` must have at least one row, and all rows must have one shape.")
        classes, risk, probabilities, unmasked = map(np.concatenate, zip(*parts, strict=True))
        return Predictions(classes, risk, risk > self._threshold, probabilities, unmasked)

    def _check_columns(self, columns: tuple[str, ...]) -> None:
        tables = [self._columns]
        if record := record_of(self._model):
            tables += [*record.prior_rows.columns, *record.used_rows.columns]
        for known in tables:
            if problem := column_problem(columns, known, "the table that the model was set up on"):
                raise CertificationError(problem)

    @classmethod
    def _with_fixed_draws(cls, model: keras.Model, options: dict[str, Any]) -> Self:
        if "threshold" in options or options.get("seed", 0) is None:
            raise ValueError(
                "The threshold is chosen from the rows, for one fixed set of draws. Leave out "
                "`threshold`, and do not pass `seed=None`."
            )
        return cls(model, **options)

    def _calibrated(
        self,
        sample: Sample,
        declared: Declared,
        choose: Callable[[Tally, float, Budget], Choice],
        target: float,
        budget: Budget,
    ) -> Self:
        audit = check(self._scorer.predictor, sample, declared)
        rows, each = audit.rows, budget.among(attempts=audit.attempts, candidates=audit.candidates)
        counts = self._scorer.tally(rows)
        choice = choose(counts, target, each)
        self._threshold, self._columns = choice.threshold, rows.census.columns
        self._guarantee = Guarantee(
            rejection_rate=choice.rejection_rate,
            error=choice.error,
            delta=budget.total,
            method="holdout",
            n=rows.n,
            population=audit.scope.population(),
            counting=counting(self._model, self._scorer.loss_config, only_labelled=False),
            provisos=list(audit.scope.provisos),
            cautions=list(audit.scope.cautions),
            unit=rows.unit,
            assumptions=[
                *issuing.about_rows(rows),
                *issuing.about_candidates(audit.attempts * audit.candidates),
                *audit.assumptions,
                _ONE_RULE,
                *(
                    []
                    if counts.whole_rows and rows.are_whole
                    else [f"The bound is {GAFFKE_CITED}."]
                ),
            ],
        )
        return self

    def _content(self) -> dict[str, Any]:
        scorer = self._scorer
        rule = guarantee.StoredRule(
            score=scorer.score,
            draws=scorer.draws,
            threshold=self._threshold,
            seed=scorer.seed,
            loss_config=scorer.known_loss_config(),
            model_digest=scorer.digest,
            signature=signature(network_of(self._model)),
            columns=list(self._columns),
        )
        return {"rule": asdict(rule), "guarantee": self._guarantee and asdict(self._guarantee)}

    @classmethod
    def _from_content(
        cls, content: dict[str, Any], version: int, path: files.FilePath, model: keras.Model
    ) -> Self:
        model = as_stochastic(model)
        rule, proved = guarantee.read_content(content, version, path, model)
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
        guarantee.check_made_for(rule, model, new._scorer.digest)
        new._scorer.seed, new._scorer.loss_config = rule.seed, rule.loss_config
        new._columns, new._guarantee = tuple(rule.columns), proved
        return new
