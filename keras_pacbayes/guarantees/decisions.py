"""`choose_threshold` and `prediction_sets`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import some
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.bounds.held_out import CLOPPER_PEARSON, GAFFKE
from keras_pacbayes.bounds.selection import fewest_rows
from keras_pacbayes.bounds.theorem import Measurement
from keras_pacbayes.certificates import rules
from keras_pacbayes.certificates.evidence import FUNCTION, MEAN
from keras_pacbayes.certificates.metrics.requirements import Requirement
from keras_pacbayes.certificates.rules import CertifiedRule, Cut
from keras_pacbayes.data import classes as spelling
from keras_pacbayes.data import nests
from keras_pacbayes.data.arrays import without_blanks
from keras_pacbayes.data.columns import read_slices
from keras_pacbayes.data.sources import Given, open_source
from keras_pacbayes.guarantees import cutting
from keras_pacbayes.guarantees.applying import (
    PredictionSets,
    ThresholdRule,
    made_up_outputs,
    numbers_in,
    ordered_columns,
)
from keras_pacbayes.guarantees.auditing import check_route
from keras_pacbayes.guarantees.classes import declared_names, single_label_classes
from keras_pacbayes.guarantees.cutting import Aim
from keras_pacbayes.guarantees.holdout import held_out_part
from keras_pacbayes.guarantees.issuing import Finding, evidence
from keras_pacbayes.guarantees.outside import open_predictor
from keras_pacbayes.guarantees.predictor import Predictor
from keras_pacbayes.guarantees.reading import Declared, Reading, Sample, read_sample

_ROWS_TO_LOOK_AT = 256
_NAMED_BEFOREHAND = "What the rule must reach was fixed before any result on these rows was seen."
_OF_THE_EXAMPLE = "A slice's value is a property of the example alone."


def choose_threshold(
    model: Any,
    x: Any,
    y: Any,
    require: str,
    *,
    slices: Any = None,
    trained_on: Any = None,
    held_out: bool = False,
    prevalence: str | None = None,
    delta: float = 0.05,
    class_names: Any = None,
    groups: Any = None,
    attempts: int = 1,
    duplicates: str | None = None,
    from_logits: bool | None = None,
) -> ThresholdRule:
    """Finds the threshold that meets a requirement and gives up the least, and certifies it.

    Args:
        model: as for `holdout_bound`. It gives scores. A stochastic model's are those of `predict`.
        x: rows that the model has never seen, or all that `fit_and_certify` had.
        y: their classes, or None with a dataset.
        require: "precision>=0.9", or the same for "sensitivity" or "specificity". Name the class,
            as in "precision[fraud]>=0.9", unless it is 1 of 0 and 1.
        slices: one name with a value for each row. Each value gets a threshold of its own.
        trained_on: as for `certify_metrics`.
        held_out: as for `certify_metrics`.
        prevalence: as for `certify_metrics`.
        delta: the whole probability that the guarantee is false.
        class_names: as for `holdout_bound`.
        groups: as for `certify`.
        attempts: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `holdout_bound`. The threshold is on the probability.

    Raises:
        CertificationError: if no threshold will do. It says what these rows could certify.

    Example:

    >>> x = np.random.default_rng(0).random((2000, 1))
    >>> y = np.random.default_rng(1).random(2000) < x[:, 0]
    >>> rule = choose_threshold(lambda rows: rows, x, y, "precision>=0.8", held_out=True)
    >>> rule.predict([[0.5], [0.9]])
    array([False,  True])
    """
    wanted = Requirement.parse(require)
    if wanted.metric not in rules.THRESHOLDS:
        raise ValueError(
            f"A threshold is chosen for one of {some(rules.THRESHOLDS)}. Received: {require!r}"
        )
    if wanted.value is not None or (
        wanted.column and wanted.column not in (() if slices is None else slices)
    ):
        raise ValueError(
            f"In {require!r}: pass the slice as `slices=`. Each value gets a threshold."
        )
    given, declared = Given.of(x, y, groups), Declared(trained_on, held_out, prevalence, attempts)
    reading = Reading("zero_one", duplicates, from_logits, class_names)
    aim = Aim(wanted.metric, wanted.limit)
    return ThresholdRule(*_certified(model, given, reading, declared, aim, slices, delta, wanted))


def prediction_sets(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    coverage: float = 0.9,
    per_class: bool = False,
    slices: Any = None,
    trained_on: Any = None,
    held_out: bool = False,
    prevalence: str | None = None,
    delta: float = 0.05,
    class_names: Any = None,
    groups: Any = None,
    attempts: int = 1,
    duplicates: str | None = None,
    from_logits: bool | None = None,
) -> PredictionSets:
    """Sets of classes, or intervals, that hold the truth for a stated share of new inputs.

    A model with one output for a number gets intervals of one width. If it was trained with a
    normal, Student's t or Poisson `likelihood`, they widen where it is less sure.

    Args:
        model: as for `choose_threshold`, or one that predicts a number.
        x: rows that the model has never seen, or all that `fit_and_certify` had.
        y: their classes or numbers, or None with a dataset.
        coverage: the share to hold the truth for.
        per_class: whether it must hold within each true class.
        slices: one name with a value for each row. It then holds within each value.
        trained_on: as for `certify_metrics`.
        held_out: as for `certify_metrics`.
        prevalence: as for `certify_metrics`.
        delta: the whole probability that the guarantee is false.
        class_names: as for `holdout_bound`.
        groups: as for `certify`.
        attempts: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `holdout_bound`.

    Example:

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000, 1))
    >>> sets = prediction_sets(lambda rows: rows, x, x + noise, coverage=0.9, held_out=True)
    >>> sets.predict([[0.0]]).round()
    array([[-2.,  2.]])
    """
    given, declared = Given.of(x, y, groups), Declared(trained_on, held_out, prevalence, attempts)
    aim = Aim(rules.SETS, checks.fraction("coverage", coverage, 0.9), is_by_class=bool(per_class))
    reading = Reading("zero_one", duplicates, from_logits, class_names)
    if class_names is None and _predicts_a_number(open_predictor(model, given.x), given):
        if per_class or from_logits:
            raise ValueError("The targets are numbers. Leave out `per_class` and `from_logits`.")
        aim, reading = (
            aim._replace(metric=rules.INTERVALS),
            reading._replace(loss=cutting.ANY_NUMBER),
        )
    return PredictionSets(*_certified(model, given, reading, declared, aim, slices, delta))


def _certified(
    model: Any,
    given: Given,
    reading: Reading,
    declared: Declared,
    aim: Aim,
    slices: Any,
    delta: float,
    wanted: Requirement | None = None,
) -> tuple[CertifiedRule, Any, Callable[[], np.ndarray] | None]:
    """The arguments of `ThresholdRule` or `PredictionSets`."""
    budget, opened = Budget.of(delta), open_predictor(model, given.x)
    route = opened.route(MEAN if opened.history.is_stochastic else None)
    reading = reading._replace(class_names=declared_names(opened.form, reading.class_names))
    whole = read_sample(opened, given, reading, declared, route.role)
    kept, terms = held_out_part(opened.history, whole)
    sample, columns = whole.part(kept), read_slices(slices, whole.rows)
    if len(columns) > 1:
        raise ValueError("A row can follow only one threshold. Join the `slices` into one.")
    column, values = next(iter(columns.items()), ("", np.full(len(kept), "", object)))
    terms |= _outputs_in_terms(opened, sample, aim)
    aim = aim._replace(column=column, label=wanted and _class_to_flag(wanted, sample))
    is_two_sided = aim.metric == rules.SPECIFICITY and terms["classes"] == 2
    by_class = aim.is_by_class or aim.metric == rules.SENSITIVITY or is_two_sided
    audit = check_route(opened, sample, declared, route, by_class)

    budget, meter = (
        budget.among(attempts=audit.attempts, candidates=audit.candidates),
        audit.meter(),
    )
    covered = meter.covered(route.kind)
    digests = {"model": opened.digest} if "draws" in terms else {}
    numbers = Measurement(0, None, audit.rows.n, terms, {})
    found = Finding(
        covered, numbers, digests, [_NAMED_BEFOREHAND, *[_OF_THE_EXAMPLE] * bool(column)]
    )
    fields = evidence(audit, meter, found, budget, budget.spent_on({"rule": budget.left}))
    is_function = covered.kind is FUNCTION
    shape, quartiles = numbers_in(audit.rows.census.probes[0].x) if is_function else ([], [])
    if aim.metric == rules.INTERVALS:
        fields |= {"loss_config": [], "loss_definition": ""}
    rule = CertifiedRule(
        metric=aim.metric,
        target=aim.target,
        label=aim.label,
        column=column,
        cuts=[],
        input_columns=[*ordered_columns(opened, given.x, audit.rows.source)],
        output_columns=[*opened.output_names],
        input_shape=shape,
        input_range=quartiles,
        method=CLOPPER_PEARSON.name if audit.rows.are_whole else GAFFKE.name,
        requirements={wanted.text: True} if wanted else {},
        **fields,
    )
    scoring = cutting.scoring_of(rule, opened, covered)
    rule = replace(rule, cuts=cutting.choose_cuts(meter, scoring, aim, values[kept], budget.left))
    rule = replace(rule, cautions=[*rule.cautions, *_cautions(rule)])
    if not is_function:
        return rule, model, None
    probe = audit.rows.probe
    return replace(rule, signature=made_up_outputs(model, rule)), model, lambda: scoring(probe)


def _predicts_a_number(predictor: Predictor, given: Given) -> bool:
    """Fractions are measured. Whole numbers are too, if one output stands for more than two."""
    if predictor.form.classes:
        return False
    if predictor.forecaster():
        return True
    trial = without_blanks(
        open_source(given.x, given.y, predictor.form).trial_rows(_ROWS_TO_LOOK_AT)
    )
    if not isinstance(trial.y, np.ndarray) or trial.y.dtype.kind not in "iuf":
        return False
    if (np.nan_to_num(trial.y) % 1).any():
        return True
    outputs = nests.flatten(predictor.trial(trial.x).values)[0]
    are_two_classes = np.unique(trial.y).size <= 2 and np.abs(trial.y).max() <= 2
    has_fractions = (np.nan_to_num(outputs) % 1).any()
    return bool(trial.y[0].size == outputs[0].size == 1 and has_fractions and not are_two_classes)


def _outputs_in_terms(predictor: Predictor, sample: Sample, aim: Aim) -> dict[str, float]:
    """Refuses outputs that no rule of this kind can cut."""
    if aim.metric != rules.INTERVALS:
        count = single_label_classes(sample.loss)
        if not predictor.has_scores:
            raise ValueError("The model returns classes. Return scores, as `predict_proba` does.")
        return {
            "classes": count,
            **({"one_score": 1} if math.prod(sample.loss.shapes[0][1:]) == 1 else {}),
        }
    is_bayesian, (shape, *others) = predictor.forecaster() is not None, sample.loss.shapes
    labels = nests.flatten(sample.rows.probe.y)[0]
    if others or labels[0].size != 1 or not (is_bayesian or math.prod(shape[1:]) == 1):
        raise ValueError(
            "Intervals are for one number in each row. Pass a function that returns one, or a "
            "model that was trained with a `likelihood`."
        )
    return {"draws": rules.FORECAST_DRAWS} if is_bayesian else {}


def _class_to_flag(wanted: Requirement, sample: Sample) -> int:
    names = sample.rows.source.form.classes or spelling.counted(single_label_classes(sample.loss))
    if len(labels := wanted.classes(names)) != 1:
        raise ValueError(
            f"The classes are {some(names)}. Name the one to flag, as in "
            f"'{wanted.metric}[{names[-1]}]>={wanted.limit:g}'."
        )
    return labels[0]


def _cautions(c: CertifiedRule) -> list[str]:
    def needed(cut: Cut) -> str:
        return f"{fewest_rows(1 - c.target, cut.delta):,}"

    if endless := [cut for cut in c.cuts if cut.threshold is None]:
        parts = some([rules.part_of(c, cut) for cut in endless])
        return [
            f"Nothing is ever left out for {parts}: that takes at least {needed(endless[0])} "
            f"{c.unit}s there with a valid output."
        ]
    shares = [cut.seen.get("flagged") for cut in c.cuts]
    return ["The rule flags all of these rows, or none."] if {0, 1}.intersection(shares) else []
