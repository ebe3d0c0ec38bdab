"""`certify_metrics`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.bounds.held_out import CLOPPER_PEARSON, GAFFKE
from keras_pacbayes.bounds.pac_bayes import DrawWithinSubset, GibbsWithinSubset
from keras_pacbayes.bounds.theorem import Measurement
from keras_pacbayes.certificates.evidence import DRAW, GIBBS, MEAN, VOTE, Scope
from keras_pacbayes.certificates.metrics import requirements, table
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.data.classes import counted
from keras_pacbayes.data.columns import Slices, read_slices
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.auditing import Audit, check_route
from keras_pacbayes.guarantees.classes import class_numbers, declared_names, single_label_classes
from keras_pacbayes.guarantees.counting import (
    Baseline,
    Comparison,
    beside_a_baseline,
    observe,
    tally,
)
from keras_pacbayes.guarantees.holdout import held_out_part
from keras_pacbayes.guarantees.issuing import Finding, evidence, trivial_risks
from keras_pacbayes.guarantees.outside import open_predictor
from keras_pacbayes.guarantees.predictor import Route
from keras_pacbayes.guarantees.reading import Declared, Reading, read_sample
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.model_loss import with_class_axis
from keras_pacbayes.losses.resolving import NO_CLASS

_KINDS = {kind.name: kind for kind in (GIBBS, DRAW, MEAN)}
_MOST_PASSES = 100
# A file of so many still loads.
_MOST_BOUNDS = 4000

_INVALID = (
    "got NaN, or a class that is none of those listed under the assumptions. They count against "
    "the model. If it has further classes, list all as `class_names`."
)
_NAMED_BEFOREHAND = (
    "The metrics, classes, slices and threshold were named before any result on these rows was "
    "seen. A slice's value is a property of the example alone."
)


def certify_metrics(
    model: Any,
    x: Any,
    y: Any = None,
    metrics: str | Sequence[str] = "error",
    *,
    require: str | Sequence[str] = (),
    slices: Any = None,
    baseline: Any = None,
    baseline_threshold: float | None = None,
    trained_on: Any = None,
    held_out: bool = False,
    prevalence: str | None = None,
    delta: float = 0.05,
    classes: Any = None,
    class_names: Any = None,
    threshold: float = 0.5,
    predictor: str | None = None,
    groups: Any = None,
    attempts: int = 1,
    duplicates: str | None = None,
    from_logits: bool | None = None,
) -> CertifiedMetrics:
    """Bounds a classifier's metrics, overall and by slices, so that all hold together.

    Args:
        model: as for `holdout_bound`. It gives each example one class.
        x: rows that a plain model has never seen, rows as for `certify` with a stochastic one, or
            all that `fit_and_certify` had.
        y: class numbers, one-hot rows or the names of classes.
        metrics: any of "error", "accuracy", "sensitivity", "specificity", "precision", "npv",
            "f1", "auc", "balanced_accuracy", and top-k accuracy as in "top_5". With a baseline,
            also "sensitivity_change", "specificity_change" and "precision_change".
        require: such as "sensitivity>=0.9" or "error@site<=0.1". Their metrics and classes are
            certified too, and the result stores whether each is met, in `requirements`.
        slices: a table, or a dict from names to one value for each row. Each gets all metrics.
        baseline: another model that has never seen the rows. It adds the metric "error_increase".
        baseline_threshold: the baseline's own `threshold`. The default is 0.5, never the model's.
        trained_on: as for `holdout_bound`, for the model and the baseline.
        held_out: declares that the model and the baseline have not seen the rows. It is needed
            where neither a record nor `trained_on` lets that be checked.
        prevalence: as for `certify`. Metrics within one class, such as sensitivity, need none.
        delta: the whole probability that any of the bounds is false.
        classes: those that get a sensitivity, precision and so on. The default is class 1 of 0 and
            1, False and True, or -1 and 1, and all of any others. Several also get their mean.
        class_names: as for `holdout_bound`.
        threshold: of two classes, the probability above which the model predicts the second.
        predictor: for a stochastic model, "gibbs", "draw" or "mean". The default is the one that
            `fit_and_certify` certified, or else "gibbs". A trained posterior's "mean" needs rows
            that it has never seen.
        groups: as for `certify`.
        attempts: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `holdout_bound`. With a baseline, it is for whichever of the two does
            not show what it returns.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 2))
    >>> rule = lambda rows: rows[:, 0] > 0.1
    >>> found = certify_metrics(rule, x, x[:, 0] > 0, ["error", "f1"], held_out=True)
    >>> found["error"].bound < 0.1, found["f1"].bound > 0.9
    (True, True)
    """
    required = requirements.parse_all(require)
    names = _metric_names(metrics, [each.metric for each in required], baseline is not None)
    if baseline_threshold is not None:
        baseline_threshold = checks.fraction("baseline_threshold", baseline_threshold, 0.5)
        if baseline is None:
            raise ValueError("`baseline_threshold` needs a `baseline`.")
    budget, given = Budget.of(delta), Given.of(x, y, groups)
    declared = Declared(trained_on, held_out, prevalence, attempts)

    opened = open_predictor(model, given.x)
    kind = None if predictor is None else _KINDS[checks.choice("predictor", predictor, _KINDS)]
    if (route := opened.route(kind)).kind is VOTE:  # Its metrics have no bound.
        route = opened.route(GIBBS)

    named = declared_names(opened.form, class_names)
    reading = Reading(ZeroOne(threshold), duplicates, from_logits, named)
    own = reading if baseline is None else beside_a_baseline(opened, given, reading)
    whole = read_sample(opened, given, own, declared, route.role)
    kept, split = held_out_part(opened.history, whole)
    sample, columns = whole.part(kept), read_slices(slices, whole.rows)
    count = single_label_classes(sample.loss)
    method = _method_for(route, sample.rows, names, opened.has_scores)
    named = sample.rows.source.form.classes
    listed = [] if classes is None else class_numbers(classes, named, count)
    if listed and not any(table.metric_named(name).per_class for name in names):
        raise ValueError('`classes` needs a metric of one class, such as "sensitivity".')
    texts, wanted = requirements.planned(required, named or counted(count), listed)

    by_class = all(table.metric_named(name).is_within_classes(count) for name in names)
    audit, other = check_route(opened, sample, declared, route, by_class), None
    if baseline is not None:
        old = open_predictor(baseline, given.x, "baseline")
        comparison = Comparison(given, sample, kept, opened.output_names)
        other = comparison.with_baseline(old, reading, declared, baseline_threshold)
        audit = audit.joined(other.audit)

    # A PAC-Bayes bound pays for the other priors among its own terms.
    candidates = audit.candidates if route.is_held_out else 1
    budget = budget.among(attempts=audit.attempts, candidates=candidates)

    asked = questions(names, wanted, count, columns)
    certified = {name: values[kept] for name, values in columns.items()}
    result = _issue(method, route, asked, certified, audit, other, budget, split)
    return requirements.with_requirements(result, texts)


def questions(
    names: Sequence[str], classes: Sequence[int], class_count: int, slices: Slices
) -> list[table.Question]:
    overall = [
        table.Question(metric=name, classes=each)
        for name in names
        for each in _sets_of_classes(name, classes, class_count)
    ]
    subsets = [(name, value) for name in slices for value in sorted({*slices[name]})]
    return overall + [replace(q, column=name, value=v) for name, v in subsets for q in overall]


def shares_of_delta(
    asked: Sequence[table.Question], class_count: int, budget: Budget
) -> dict[table.Rate, float]:
    """The whole data and each slice get equal parts, which they divide among their rates.

    So a part depends only on the values that its own slice was seen to have. The bounds of that
    slice hold given those, and the others would not.
    """
    rates = dict.fromkeys(rate for each in asked for rate in table.rates_for(each, class_count))
    if (count := max(len(rates), len(asked))) > _MOST_BOUNDS:
        raise ValueError(
            f"That makes {count:,} bounds, and the most is {_MOST_BOUNDS:,}. Ask for fewer "
            "metrics, `classes` or slices."
        )
    sizes = Counter(rate.column for rate in rates)
    each = budget.among(slices=len(sizes))
    return {rate: each.among(rates=sizes[rate.column]).left for rate in rates}


def _metric_names(metrics: Any, required: Sequence[str], has_baseline: bool) -> list[str]:
    is_many = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    names = list(map(table.canonical_name, [*(metrics if is_many else [metrics]), *required]))
    if has_baseline:
        names.append(table.ERROR_INCREASE)
    elif changes := [name for name in names if table.metric_named(name).is_change]:
        raise ValueError(f"The metric {changes[0]!r} needs a `baseline`.")
    if not names:
        raise ValueError('`metrics` is empty. Name at least one, such as "error".')
    return list(dict.fromkeys(names))


def _sets_of_classes(name: str, classes: Sequence[int], class_count: int) -> list[list[int]]:
    metric = table.metric_named(name)
    if metric.k >= class_count:
        raise ValueError(
            f"With {class_count} classes, any model's {metric.noun} is 1. Choose a lower k."
        )
    if name == table.BALANCED_ACCURACY:
        return [list(range(class_count))]
    if not metric.per_class:
        return [[]]
    mean = [list(classes)] if len(classes) > 1 else []
    return [*mean, *([label] for label in classes)]


def _method_for(route: Route, rows: Rows, metrics: Sequence[str], has_scores: bool) -> str:
    """The one that covers all of `metrics`, or a refusal."""
    if route.is_held_out:
        method = GAFFKE.name if rows.unit == "group" else CLOPPER_PEARSON.name
    elif rows.unit == "group":
        raise CertificationError(
            "With `groups`, metrics have no bound for a posterior that trained on the rows. Pass "
            'groups that are new to the model, with `predictor="mean"`.'
        )
    else:
        method = GibbsWithinSubset.name if route.kind is GIBBS else DrawWithinSubset.name
    not_covered, remedy = table.NOT_COVERED[method]
    for name in metrics:
        counted = table.metric_named(name).events
        if not_covered.intersection(counted):
            raise CertificationError(f"The metric {name!r} cannot be certified. {remedy}")
        if not has_scores and table.NEED_SCORES.intersection(counted):
            raise ValueError(
                f"The metric {name!r} needs scores, and only predicted classes were given. Give "
                "probabilities, as `predict_proba` does."
            )
    return method


def _issue(
    method: str,
    route: Route,
    asked: Sequence[table.Question],
    columns: Slices,
    audit: Audit,
    baseline: Baseline | None,
    budget: Budget,
    split: Mapping[str, float],
) -> CertifiedMetrics:
    """Runs the model and its baseline, and bounds each rate that the questions need."""
    rows, loss, count = audit.rows, audit.loss, single_label_classes(audit.loss)
    shares, meter = shares_of_delta(asked, count, budget), audit.meter()
    draw_seed = audit.predictor.history.draw_seed if route.is_held_out else ""
    covered = meter.covered(route.kind, draw_seed)
    kl, terms = covered.complexity()
    if route.kind is GIBBS:  # An exact bound allows one pass.
        terms["passes"] = 1 if route.is_held_out else min(meter.affordable_passes(), _MOST_PASSES)
    seen = observe(meter, covered, int(terms.get("passes", 1)))
    terms["constant_risk"] = trivial_risks(rows, loss)["constant_risk"]
    if loss.parts()[0].from_logits and with_class_axis(loss.shapes[0])[-1] > 1:
        terms["softmax"] = 1
    digests, assumed = {}, [_NAMED_BEFOREHAND]
    if baseline:
        seen = seen._replace(baseline=baseline.predictions())
        baseline.check(seen)
        terms |= baseline.terms(seen)
        digests["baseline"] = baseline.audit.predictor.digest
        assumed.append(baseline.assumption())
    terms |= {"classes": count, **split}

    rate_bound, tallies = table.RateBound(method, terms, kl, rows.census.rows), {}
    every_row = np.ones(len(seen.labels), bool)
    for rate, share in shares.items():
        in_subset = columns[rate.column] == rate.value if rate.column else every_row
        tallies[rate] = tally(rate_bound, rate, share, seen, rows, in_subset)
    answers = [table.answer(q, [tallies[r] for r in table.rates_for(q, count)]) for q in asked]

    if invalid := np.sum((seen.predicted == NO_CLASS).any(axis=0)):
        caution = Scope(cautions=[f"{invalid:,} rows {_INVALID}"])
        audit = replace(audit, scope=audit.scope.joined(caution))
    found = Finding(covered, Measurement(0, kl, rows.n, terms, {}), digests, assumed)
    spent = budget.spent_on({"metrics": math.fsum(shares.values())})
    fields = evidence(audit, meter, found, budget, spent)
    return CertifiedMetrics(answers=answers, tallies=[*tallies.values()], method=method, **fields)
