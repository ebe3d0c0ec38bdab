"""`certify_metrics`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes.auditing import classes as class_checks
from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.freshness import Declared, Role
from keras_pacbayes.auditing.reading import Reading
from keras_pacbayes.certificates.metrics import requirements
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.certification import issuing
from keras_pacbayes.certification.baseline import baseline_terms
from keras_pacbayes.certification.certified_rows import held_out_part
from keras_pacbayes.certification.meters import local_meter
from keras_pacbayes.certification.metrics import asking
from keras_pacbayes.certification.metrics.comparing import audit_baseline, logits_of_the_model
from keras_pacbayes.certification.metrics.routes import Route
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.slices import read_slices
from keras_pacbayes.losses import ZeroOne
from keras_pacbayes.losses.binding.decisions import NO_CLASS, DecisionRule
from keras_pacbayes.losses.binding.model_loss import with_class_axis
from keras_pacbayes.models.any_model import candidates_of
from keras_pacbayes.models.artefacts.opening import open_model
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.proofs.metrics import table
from keras_pacbayes.proofs.metrics.events import Observations
from keras_pacbayes.proofs.metrics.observing import observe
from keras_pacbayes.proofs.options import Options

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
            "f1", "auc", "balanced_accuracy", and top-k accuracy as in "top_5".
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
    names = asking.metric_names(metrics, [each.metric for each in required], baseline is not None)
    if baseline_threshold is not None:
        baseline_threshold = validate.fraction("baseline_threshold", baseline_threshold, 0.5)
        if baseline is None:
            raise ValueError("`baseline_threshold` needs a `baseline`.")
    options = Options(delta=delta, attempts=attempts).checked()
    given = Given.of(x, y, groups)
    model = open_model(model, given.x)
    route = Route.of(model, predictor)
    declared = Declared(trained_on, held_out, prevalence)
    named = class_checks.declared_names(model, class_names)
    reading = Reading(ZeroOne(threshold), duplicates, from_logits, named)

    auditor = Auditor(model, route.role, declared)
    own = from_logits if baseline is None else logits_of_the_model(model, given.x, from_logits)
    all_rows, loss = auditor.read_labelled(given, reading._replace(from_logits=own))
    class_count = class_checks.single_label_classes(loss)
    rows, kept, split = held_out_part(model, all_rows)
    all_columns = read_slices(slices, all_rows)
    columns = {name: values[kept] for name, values in all_columns.items()}
    kind = route.theorem(model, rows, names)
    texts, wanted = _wanted_classes(classes, required, rows, class_count)
    asked = asking.questions(names, wanted, class_count, all_columns)
    by_class = all(table.metric_named(name).is_within_classes(class_count) for name in names)
    audit, other = auditor.check(rows, loss, by_class=by_class), None
    if route.is_held_out and route.role is Role.PAC_BAYES and trained_on is not None:
        # That role allows training on the rows, and this bound does not.
        strict = Auditor(model, Role.HELD_FROM_PRIOR, declared)
        audit = audit.joined(strict.check(rows, loss, by_class=by_class))
    if baseline is not None:
        baseline = open_model(baseline, given.x, "baseline")
        other = audit_baseline(baseline, audit.rows, loss, reading, declared, baseline_threshold)
        audit = audit.joined(other.audit)

    # A PAC-Bayes bound pays for the other priors among its own terms.
    tried = _candidates(model, baseline) if route.is_held_out else 1
    options = options.after(audit)
    spent = _spent(options, tried)
    shares = asking.shares_of_delta(asked, class_count, spent["metrics"])

    meter = local_meter(audit, loss, options, audit.digest)
    covered, terms, kl = route.prepare(meter)
    rule = DecisionRule.of(loss, "`certify_metrics`")
    seen = observe(meter, covered, rule, int(terms.get("passes", 1)))
    if other:
        seen = seen._replace(baseline=other.predictions())
        other.check(seen, has_threshold=baseline_threshold is not None)
        terms |= other.terms(seen)
    theorem, tallies = kind(terms, kl, rows.census.rows), {}
    for rate, share in shares.items():
        column, value = rate.subset
        in_subset = columns[column] == value if column else np.ones(rows.census.rows, bool)
        tallies[rate] = theorem.tally(rate, share, seen, audit.rows, in_subset)
    issuing.note_use(audit)
    cautions = [*audit.scope.cautions, *_invalid_outputs(seen)]
    audit = replace(audit, scope=replace(audit.scope, cautions=tuple(cautions)))

    digests = covered.digests() if isinstance(covered, Fixed) else {}
    assumptions = [_NAMED_BEFOREHAND]
    if other:
        digests["baseline"] = other.audit.digest
        assumptions.append(other.assumption())
    terms |= {"classes": class_count, **split}
    terms["constant_risk"] = baseline_terms(audit.rows, loss)["constant_risk"]
    if rule.from_logits and with_class_axis(loss.shapes[0])[-1] > 1:
        terms["softmax"] = 1
    found = CertifiedMetrics(
        answers=[
            table.answer(each, [tallies[rate] for rate in table.rates_for(each, class_count)])
            for each in asked
        ],
        tallies=list(tallies.values()),
        kl=kl,
        n=audit.rows.n,
        method=theorem.name,
        terms=terms,
        delta_spent=spent,
        **issuing.evidence(type(covered), audit, meter, options, digests, assumptions),
    )
    return requirements.with_requirements(found, texts)


def _wanted_classes(
    classes: Any, required: Sequence[requirements.Requirement], rows: Rows, count: int
) -> tuple[list[str], list[int]]:
    """The requirements to store, and the classes that get metrics of their own."""
    named = rows.source.form.classes
    listed = [] if classes is None else class_checks.class_numbers(classes, named, count)
    names = requirements.all_names(named, count)
    texts, wanted = requirements.planned(required, names, listed)
    return texts, sorted(wanted) or requirements.usual_classes(names)


def _invalid_outputs(seen: Observations) -> list[str]:
    if not (count := np.sum((seen.predicted == NO_CLASS).any(axis=0))):
        return []
    return [
        f"{count:,} rows got NaN, or a class that is none of those listed under the assumptions. "
        "They count against the model. If it has further classes, list all as `class_names`."
    ]


def _candidates(model: keras.Model, baseline: keras.Model | None) -> int:
    return candidates_of(model) * (1 if baseline is None else candidates_of(baseline))


def _spent(options: Options, candidates: int) -> dict[str, float]:
    each_attempt = options.delta / options.attempts
    parts = {
        "metrics": each_attempt / candidates,
        "other_candidates": each_attempt - each_attempt / candidates,
        "other_attempts": options.delta - each_attempt,
    }
    return {name: part for name, part in parts.items() if part > 0}
