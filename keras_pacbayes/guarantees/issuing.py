"""From audited rows to a certificate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import scipy

from keras_pacbayes._support.padding_label import PADDING_LABEL, label_in_words
from keras_pacbayes._version import __version__
from keras_pacbayes.bounds.budget import Budget, Shares
from keras_pacbayes.bounds.theorem import Measurement, Theorem, proved
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees import assumptions
from keras_pacbayes.guarantees.assumptions import is_preprocessed
from keras_pacbayes.guarantees.auditing import Audit
from keras_pacbayes.guarantees.measuring import Meter
from keras_pacbayes.guarantees.predictor import Predictor, Role
from keras_pacbayes.losses.binding.loss_record import loss_config
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.dice import Dice
from keras_pacbayes.losses.scoring import Cost


class Finding(NamedTuple):
    """What a method measured. The fields after `numbers` only go into the certificate."""

    covered: Predictor
    numbers: Measurement
    digests: Mapping[str, str] = {}
    assumptions: Sequence[str] = ()
    provisos: Sequence[str] = ()


class Method(NamedTuple):
    """A theorem, and how to measure for it. `measure` is given the theorem's shares of delta."""

    theorem: Theorem
    measure: Callable[[Meter, Shares], Finding]


def issue(
    method: Method,
    audit: Audit,
    meter: Meter,
    budget: Budget,
    terms: Mapping[str, float] | None = None,
) -> Certificate:
    """On the meter's rows, which are the audited ones, or those of the class `terms["class"]`."""
    shares = method.theorem.shares(budget.left)
    spent = budget.spent_on(shares)
    found = method.measure(meter, shares)
    bound = proved(method.theorem, found.numbers)

    rows, loss, attack = meter.rows, meter.loss, meter.effort.attack
    terms = {**found.numbers.terms, **bound.steps, **(terms or {})}
    if loss.unit != 1 or not loss.is_bounded:
        terms["loss_scale" if loss.is_bounded else "unbounded"] = loss.unit
    if rows.is_labelled and "class" not in terms:  # Within a class, a constant says nothing.
        terms |= trivial_risks(rows, loss)
    return Certificate(
        bound=float(bound.value) * loss.unit,
        empirical_risk=float(found.numbers.risk) * loss.unit,
        method=method.theorem.name,
        loss=loss.name,
        quantity=_quantity(loss, rows, attack),
        attack=str(attack or ""),
        **evidence(
            audit, meter, found._replace(numbers=replace(found.numbers, terms=terms)), budget, spent
        ),
    )


def evidence(
    audit: Audit, meter: Meter, found: Finding, budget: Budget, spent: Shares
) -> dict[str, Any]:
    """The fields of `Evidence`. The rows count as used from here on."""
    predictor, rows, scope, numbers = audit.predictor, meter.rows, audit.scope, found.numbers
    identity, names = found.covered.identity(rows), rows.source.form.classes
    digests = {**identity.digests, **found.digests, "data": rows.census.digest}
    if audit.role is Role.PAC_BAYES:
        digests = {"model": predictor.digest, **digests}
        predictor.note_use(audit.rows.census)
    label = int(numbers.terms["class"]) if "class" in numbers.terms else None
    return {
        "delta": budget.total,
        "delta_spent": spent,
        "kl": numbers.kl,
        "n": numbers.n,
        "unit": rows.unit_of(numbers.n),
        "terms": numbers.terms,
        "predictor": found.covered.kind.name,
        "assumptions": [
            *assumptions.about_rows(rows),
            *assumptions.about_model(predictor.history, audit.role, audit.attempts),
            *audit.assumptions,
            *found.assumptions,
            *([assumptions.ONE_ATTACK] if meter.effort.attack else []),
            *assumptions.about_attempts(audit.attempts),
        ],
        "loss_definition": meter.loss.definition(),
        "loss_config": loss_config(meter.loss),
        "class_names": list(names),
        "population": scope.population(names[label] if names and label is not None else label),
        "leaves_out": list(scope.leaves_out),
        "provisos": list(dict.fromkeys([*scope.provisos, *found.provisos])),
        "cautions": list(scope.cautions),
        "duplicates": rows.duplicates,
        "seen_inputs": rows.seen_as_text(),
        "rows": rows.census.rows,
        "prior": assumptions.declared_prior(predictor.history),
        "checks": audit.checks,
        "seed": meter.effort.seed,
        "digests": digests,
        "input_dtypes": list(identity.input_dtypes),
        "signature": list(identity.signature),
        "versions": {
            "keras-pacbayes": __version__,
            **identity.versions,
            "numpy": np.__version__,
            "scipy": scipy.__version__,
        },
        "date": datetime.now(UTC).date().isoformat(),
    }


def _quantity(loss: ModelLoss, rows: Rows, attack: Any) -> str:
    """The loss in words, with every setting that the statement would be false without."""
    settings, is_text = [], rows.source.form.is_language_model and is_preprocessed(rows)
    for part in loss.parts():
        if getattr(part.loss, "threshold", 0.5) != 0.5:
            settings.append(f"at a threshold of {vars(part.loss)['threshold']:g}")
        if part.loss.ignore_label == PADDING_LABEL and not is_text:
            settings.append("not counting masked positions")
        elif part.loss.ignore_label is not None:
            settings.append(f"not counting {label_in_words(part.loss.ignore_label)}")
        if len(loss.shapes[part.position]) > 2 and not isinstance(part.loss, Dice):
            settings.append("averaged within each example")
    quantity = loss.noun
    if is_text:  # The preprocessor makes the labels, and cuts longer texts short.
        quantity = f"next-token {quantity}"
        settings.append(f"over at most its first {rows.probe.y.shape[1]:,} tokens")
    if attack:
        quantity += f" under attack ({attack})"
    if not settings:
        return quantity
    return f"{quantity.rstrip(',')}, {', '.join(dict.fromkeys(settings))},"


def trivial_risks(rows: Rows, loss: ModelLoss) -> dict[str, float]:
    """What a prediction that ignores its input would lose. It explains, and proves nothing."""
    if len(loss.parts()) != 1:
        return {}
    (part,), terms = loss.parts(), {}
    classes = max(with_class_axis(loss.shapes[part.position])[-1] or 2, 2)
    if isinstance(part.loss, ZeroOne) and loss.is_zero_or_one():
        terms["guessing_risk"] = 1 - 1 / classes
    elif guessing := part.loss.guessing_risk():
        terms["guessing_risk"] = guessing
    if isinstance(part.loss, ZeroOne):
        terms["constant_risk"] = max(1 - _class_shares(rows, loss, classes).max(), 0.0)
    elif isinstance(part.loss, Cost):
        terms["constant_risk"] = (_class_shares(rows, loss, classes) @ part.loss.costs).min()
    # The rounding keeps the figure the same in whatever order the rows were added up.
    return {name: round(float(value), 12) for name, value in terms.items()}


def _class_shares(rows: Rows, loss: ModelLoss, classes: int) -> np.ndarray:
    labels, shares, (part,) = rows.census.classes, rows.shares[0], loss.parts()
    is_per_row = len(loss.shapes[part.position]) <= 2
    if is_per_row and labels.min() >= 0 and part.loss.ignore_label is None:
        return np.bincount(labels, shares, classes)
    totals = np.zeros(classes)
    for chunk, positions in rows.chunks():
        labels = rows.read_labels(chunk.y)[0].reshape(chunk.size, -1)
        counted = labels != part.loss.ignore_label
        each = shares[positions] / np.maximum(counted.sum(axis=1), 1)
        weights = np.broadcast_to(each[:, None], labels.shape)
        totals += np.bincount(labels[counted].astype(np.int64), weights[counted], classes)
    return totals
