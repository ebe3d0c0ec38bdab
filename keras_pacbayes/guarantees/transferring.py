"""`transfer`: carrying a certificate over to another model, through unlabelled rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes.bounds import derived
from keras_pacbayes.bounds.budget import Budget, Shares
from keras_pacbayes.bounds.held_out import BOUNDED_TRANSFER, EXACT_TRANSFER, SQUARED_TRANSFER
from keras_pacbayes.bounds.theorem import Measurement, worst
from keras_pacbayes.certificates import evidence
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.data import nests
from keras_pacbayes.data.arrays import without_blanks
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.guarantees import classes
from keras_pacbayes.guarantees.auditing import Audit, audit_unlabelled
from keras_pacbayes.guarantees.holdout import counted_by
from keras_pacbayes.guarantees.issuing import Finding, Method, issue
from keras_pacbayes.guarantees.outside import open_predictor
from keras_pacbayes.guarantees.predictor import Meter, Outputs, Predictor
from keras_pacbayes.guarantees.reading import Declared, Reading, bound_loss
from keras_pacbayes.guarantees.verifying import verify
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.regression import AbsoluteError, SquaredError
from keras_pacbayes.losses.resolving import NO_CLASS, DecisionRule, LossConfig, recorded_loss

_LOSSES = (ZeroOne, AbsoluteError, SquaredError)
"""Those that are a distance between a prediction and a label, or its square."""

_SAME_DATA = "The unlabelled rows come from the same distribution as the first certificate's rows."
_FIRST = "the first model"
_SAME_FUNCTION = "the first function was still the one that its certificate is for"


def transfer(
    certificate: Certificate,
    certified_net: Any,
    other_net: Any,
    unlabelled: Any,
    delta: float = 0.05,
    *,
    trained_on: Any = None,
    held_out: bool = False,
    groups: Any = None,
    attempts: int = 1,
    from_logits: bool | None = None,
) -> Certificate:
    """Carries a certificate over to another model, by how often the two differ.

    The other model may have been made in any way: retrained on all labelled rows, quantized,
    pruned or distilled. Its bound is the first one's plus a bound on their disagreement.

    Args:
        certificate: for the error rate, or the absolute or squared error, of one output.
        certified_net: the model that it was issued for, or what `export` made of that.
        other_net: a plain Keras model, the path of a `.tflite` file, or a function.
        unlabelled: inputs from the same distribution that neither model has seen.
        delta: the whole probability that the result is false. It includes the certificate's own,
            and so must be larger.
        trained_on: the rows that either model saw, as for `holdout_bound`.
        held_out: declares that neither model has seen `unlabelled`, where that cannot be checked.
        groups: those of `unlabelled`, if the certificate is over groups.
        attempts: how many other models you may choose among by their results.
        from_logits: whether the outputs of `other_net` are logits, as for `holdout_bound`.

    Example:

    >>> x, more_x = np.random.default_rng(0).normal(size=(2, 1000, 2))
    >>> first, second = lambda rows: rows[:, 0] > 0, lambda rows: rows[:, 0] > 0.05
    >>> certificate = kpb.holdout_bound(first, x, x[:, 0] > 0, delta=0.025)
    >>> transfer(certificate, first, second, more_x, delta=0.05, held_out=True).bound < 0.05
    True
    """
    c, budget = require_certificate(certificate), Budget.of(delta)
    owners = [getattr(each, "__self__", each) for each in (certified_net, other_net)]
    if (is_function := c.predictor == evidence.FUNCTION.name) and owners[0] is owners[1]:
        raise CertificationError(
            "`certified_net` and `other_net` are one object. If it was refitted, the certified "
            "model is gone: keep that, and refit a copy."
        )
    given = Given.of(Given.of(unlabelled).x, None, groups)
    first = open_predictor(certified_net, given.x, "certified_net")
    other = open_predictor(other_net, given.x, "other_net")
    _check_certificate(c, first, other, budget, groups)

    declared = Declared(trained_on, held_out, attempts=attempts)
    loss, (_, first_from_logits) = transferable_loss(c.loss_config), recorded_loss(c.loss_config)
    reading = Reading(loss, c.duplicates, first_from_logits, (*c.class_names,))
    with naming("certified_net"):
        first_audit = _audited(c, first, given, reading, declared._replace(subject=_FIRST))
        first_meter = first_audit.meter()
    with naming("other_net"):
        classes.declared_names(other.form, c.class_names or None)
        count = classes.class_count(first_meter.loss) or 0
        reading = reading._replace(from_logits=from_logits, class_count=count)
        other_audit = _audited(c, other, given, reading, declared)
        shape, needed = _row_shape(other_audit.loss), _row_shape(first_audit.loss)
        if shape != needed:
            raise ValueError(
                f"Its outputs have rows of shape {shape}, and the certified model's have {needed}. "
                "The two must predict the same thing in the same form."
            )
    audit = other_audit.joined(first_audit)
    provisos = evidence.carried_over(c.provisos, _FIRST, "the labelled rows")
    provisos += [_SAME_FUNCTION] if is_function else []
    audit = replace(
        audit, scope=evidence.Scope(c.leaves_out, provisos, c.cautions).joined(audit.scope)
    )

    # These may be the very inputs whose labels picked either network from several.
    candidates = max(first_audit.candidates, other_audit.candidates)
    budget = budget.after(c.delta).among(attempts=audit.attempts, candidates=candidates)
    return issue(_by_distance(c, first_meter, audit), audit, audit.meter(), budget)


def transferable_loss(config: LossConfig) -> BoundedLoss:
    losses = list(recorded_loss(config)[0].values())
    if len(losses) != 1 or type(losses[0]) not in _LOSSES or losses[0].ignore_label is not None:
        raise CertificationError(
            "Only the error rate, `AbsoluteError` or `SquaredError` of one output can be "
            "transferred, with no ignored label. For another loss, use `holdout_bound`."
        )
    return losses[0]


def check_groups(first_has_groups: bool, groups: Any, argument: str) -> None:
    if first_has_groups != (groups is not None):
        raise CertificationError(
            "The labelled and the unlabelled rows must both have groups, or neither. "
            f"{'Pass' if first_has_groups else 'Leave out'} `{argument}`."
        )


def _check_certificate(
    c: Certificate, first: Predictor, other: Predictor, budget: Budget, groups: Any
) -> None:
    if budget.total <= c.delta:
        raise ValueError(
            f"`delta` is the total, and the certificate has used {c.delta:g} of {budget.total:g}. "
            f"Issue that one with a smaller delta, such as {0.8 * budget.total:g}, or raise this."
        )
    if other.history.is_stochastic:
        raise ValueError("`other_net` must be one fixed model. Pass what `export` returns.")
    if c.attack or "class" in c.terms:
        raise CertificationError(
            "Unlabelled rows say nothing of one class, or of an attack on the true label. Use "
            "`holdout_bound` or `certify_metrics` on labelled rows."
        )
    if not (found := verify(c, first)):
        raise CertificationError(found.problems)
    if evidence.omits_common_input(first.history.prior_rows, c.leaves_out):
        raise CertificationError(
            "The certificate leaves out a frequent input, so the two bounds would speak of "
            "different data. Split and certify again."
        )
    check_groups(c.unit == "group", groups, "groups")


def _audited(
    c: Certificate, predictor: Predictor, given: Given, reading: Reading, declared: Declared
) -> Audit:
    """With the certificate's loss, whose name for the output matters only among several."""
    audit = audit_unlabelled(predictor, given, reading, declared)
    audit.rows.census.require_one_order("The two models are compared row by row")
    inputs = without_blanks(audit.rows.probe).x
    loss, _ = bound_loss(predictor, reading.loss, reading.from_logits, inputs)
    if len(loss.shapes) > 1:
        named, _ = recorded_loss(c.loss_config)
        loss, _ = bound_loss(predictor, named, reading.from_logits, inputs)
    return replace(audit, scoring=loss)


def _row_shape(loss: ModelLoss) -> tuple[int | None, ...]:
    (part,) = loss.parts()
    *positions, last = with_class_axis(loss.shapes[part.position])[1:]
    return (*positions, max(last, 2) if isinstance(part.loss, ZeroOne) else last)


def _by_distance(previous: Certificate, first: Meter, audit: Audit) -> Method:
    theorem = BOUNDED_TRANSFER
    if first.loss.name == SquaredError.name:
        theorem = SQUARED_TRANSFER
    elif first.loss.is_zero_or_one() and first.rows.are_whole and audit.rows.are_whole:
        theorem = EXACT_TRANSFER
    terms = {
        "previous_bound": previous.bound / evidence.loss_scale(previous),
        "previous_risk": previous.empirical_risk / evidence.loss_scale(previous),
        **{k: v for k, v in previous.terms.items() if k in ("guessing_risk", "constant_risk")},
    }

    def measure(meter: Meter, shares: Shares) -> Finding:
        distances, readings = _distances(meter, _predictions(previous, first)), []
        for each in (*first.rows.readings, *meter.rows.readings):
            empty = Measurement(0, None, 0, {}, shares)
            apart = counted_by(each, distances, empty, theorem is EXACT_TRANSFER)
            risk = derived.transferred(terms["previous_risk"], apart.risk, theorem.power)
            readings.append(replace(apart, risk=risk, terms={**terms, "distance": apart.risk}))
        earlier = (f"For the first certificate: {text}" for text in previous.assumptions)
        digests = {"previous": evidence.claim_digest(previous)}
        return Finding(meter.predictor, worst(theorem, readings), digests, [_SAME_DATA, *earlier])

    return Method(theorem, measure)


def _predictions(c: Certificate, meter: Meter) -> np.ndarray:
    """Each row's, as a label would be given, or NaN. A vote has new draws for each row."""
    votes = int(c.terms.get("votes", 1))
    covered = meter.predictor.of_kind(evidence.kind_named(c.predictor), c.digests)
    found: np.ndarray | None = None
    for number, positions, outputs in meter.outputs_by_row(covered, votes):
        values = _as_labels(meter.loss, outputs)
        if found is None:
            found = np.empty((votes, meter.rows.census.rows, *values.shape[1:]))
        found[number, positions] = values
    assert found is not None
    if votes == 1:
        return found[0]
    # The vote's certificate holds however ties are broken.
    support = np.stack([(found == each).sum(axis=0) for each in found])
    return np.take_along_axis(found, support.argmax(axis=0)[None], axis=0)[0]


def _as_labels(loss: ModelLoss, outputs: Outputs) -> np.ndarray:
    (part,) = loss.parts()
    _reject_masks(outputs, part.position)
    if isinstance(part.loss, ZeroOne):
        classes = DecisionRule.of(loss, "`transfer`").read(*outputs).classes
        return np.where(classes == NO_CLASS, np.nan, classes)
    scores = np.asarray(nests.flatten(outputs.values)[part.position], np.float64)
    limits = part.loss.get_config()
    return np.clip(scores.reshape(with_class_axis(scores.shape)), limits["low"], limits["high"])


def _distances(meter: Meter, labels: np.ndarray) -> np.ndarray:
    """Each row's loss against the first model's prediction, and 1 where that is NaN."""
    (part,), found = meter.loss.parts(), np.empty(len(labels))
    for _, positions, outputs in meter.outputs_by_row(meter.predictor):
        _reject_masks(outputs, part.position)
        y = [np.nan_to_num(labels[positions])] * len(meter.loss.shapes)
        found[positions] = meter.loss.measure(y, *outputs)
    return np.where(np.isnan(labels).reshape(len(labels), -1).any(axis=1), 1.0, found)


def _reject_masks(outputs: Outputs, position: int) -> None:
    if position in outputs.masks:
        raise CertificationError(
            "An output is masked, so the two models need not be scored at the same positions. "
            "Use `holdout_bound` on labelled rows."
        )
