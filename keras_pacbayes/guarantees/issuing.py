"""From audited rows to a certificate, with its assumptions in words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from keras_pacbayes._text import some
from keras_pacbayes._version import __version__
from keras_pacbayes.bounds.budget import Budget, Shares
from keras_pacbayes.bounds.theorem import Measurement, Theorem, proved
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import OF_THE_MEAN, today
from keras_pacbayes.data.classes import PADDING_LABEL, label_in_words
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.auditing import Audit
from keras_pacbayes.guarantees.predictor import History, Meter, Predictor, Role
from keras_pacbayes.losses.classification import Cost, Dice, ZeroOne
from keras_pacbayes.losses.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.resolving import loss_config

_SOURCES = {"untrained": "untrained", "pretrained": "pretrained on data independent of these rows"}
_NO_SHARED_SOURCE = "No source, such as a patient or a document, is on both sides of the split."
_ONE_ATTACK = (
    "The attack was fixed without looking at these rows. The bound covers this attack alone, and "
    "another may cause more errors."
)
_FIXED_BEFOREHAND = (
    "These rows had no part in choosing the architecture, the split, the loss, any scaler or "
    "vocabulary, or when training stopped."
)
_MOST_COLUMNS = 100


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
    found = found._replace(numbers=replace(found.numbers, terms=terms))
    return Certificate(
        bound=float(bound.value) * loss.unit,
        empirical_risk=float(found.numbers.risk) * loss.unit,
        method=method.theorem.name,
        loss=loss.name,
        quantity=_quantity(loss, rows, attack),
        attack=str(attack or ""),
        loss_counts={value: int(count) for value, count in found.numbers.histogram.items()},
        **evidence(audit, meter, found, budget, spent),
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
    picked = f"picked from at most {audit.attempts:,}"
    if audit.attempts == 1:
        picked = "not picked as the best of several"
    history = predictor.history
    learnt = f"learnt on {history.prior_rows.rows:,} rows" if history.prior_rows.rows else ""
    origin = [history.source, learnt] if history.is_stochastic else []
    if origin and audit.role is Role.HELD_OUT and not history.is_at_its_prior:
        origin.append("trained on other rows")
    return {
        "delta": budget.total,
        "delta_spent": spent,
        "kl": numbers.kl,
        "n": numbers.n,
        "unit": rows.unit_of(numbers.n),
        "terms": numbers.terms,
        "predictor": found.covered.kind.name,
        "assumptions": [
            *about_rows(rows),
            *_about_model(history, audit.role, audit.attempts),
            *audit.assumptions,
            *found.assumptions,
            *([_ONE_ATTACK] if meter.effort.attack else []),
            f"This result was {picked} certificates.",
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
        "prior": ", then ".join(filter(None, origin)),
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
        "date": today(),
    }


def about_rows(rows: Rows) -> list[str]:
    units = "groups" if rows.unit == "group" else "examples"
    found = [
        f"The {units} were drawn independently from one distribution, and new data come from the "
        "same one. None were kept or dropped because of the model's errors.",
        *_about_repeats(rows),
    ]
    if is_preprocessed(rows):
        found.append(
            "New rows go through the Task's preprocessor as its `predict` runs it in tf.data. "
            "Called directly or under Grain, keras-hub's tokenizers split a few texts differently."
        )
    if names := rows.source.form.classes:
        found.append(
            f"The model's classes, numbered from 0, are {some(names, _MOST_COLUMNS)}, and new data "
            "have no other."
        )
    columns = rows.census.columns
    if columns != tuple(map(str, range(len(columns)))):
        found.append(f"New rows have these columns, in this order: {some(columns, _MOST_COLUMNS)}.")
    return found


def _about_repeats(rows: Rows) -> list[str]:
    if rows.duplicates == "natural":
        return [
            "Identical inputs are independent examples, not copies, as the user declares. Among "
            "such repeats, a row that the model saw cannot always be detected."
        ]
    across = " across groups" if rows.unit == "group" else ""
    found = [
        f"No rows are altered copies of each other or of training rows, or share a source{across}."
    ]
    if rows.has_repeats and rows.duplicates == "copies":
        found.append(
            "Identical inputs are copies, as the user declares, and count once in n. How often a "
            "row was copied has nothing to do with its loss."
        )
    elif rows.has_repeats:
        found.append(
            "Identical inputs are either all chance repeats, or all copies that were made "
            f"regardless of their loss. The bound is the larger of one on all {rows.census.rows:,} "
            f"rows, and one on the {rows.n:,} {rows.unit}s that are left if copies count once and "
            "those seen in training not at all."
        )
    return found


def is_preprocessed(rows: Rows) -> bool:
    preprocessing = rows.source.form.preprocessing
    return preprocessing is not None and preprocessing.runs_on(rows.census.probes[0].x)


def about_candidates(candidates: int) -> list[str]:
    """For a bound from held-out rows."""
    if candidates == 1:
        return [
            "These rows had no part in training, tuning or choosing the model, or in fitting any "
            "scaler or vocabulary."
        ]
    return [
        f"These rows at most picked the model from {candidates:,} that were fixed without them. "
        "They had no other part in training or tuning it, or in fitting any scaler or vocabulary."
    ]


def _about_model(history: History, role: Role, attempts: int) -> list[str]:
    found = []
    if history.is_stochastic:
        seen, others = history.prior_rows, "further rows" if history.source else "rows"
        network = "The network" if history.is_one_network else "The prior network"
        if role is Role.HELD_OUT and not history.is_one_network:
            network = "The starting network"
        if history.source:
            found.append(f"{network} was {_SOURCES[history.source]}, as the user declares.")
        if seen.rows:
            recorded = f"the {seen.rows:,} recorded for it"
            found.append(f"{network} was trained on no {others} but {recorded}.")
        if len(seen.ungrouped):
            found.append(_NO_SHARED_SOURCE)
    if role is not Role.PAC_BAYES:
        return [*found, *about_candidates(history.candidates)]
    count = history.candidates
    if history.is_one_network and count == 1:
        return [*found, _FIXED_BEFOREHAND]
    tried = f"At most {count:,} priors were" if count > 1 else "One prior was"
    each = " for each attempt" if attempts > 1 else ""
    scale = "the prior's scale"
    if history.has_scale_grid:
        scale = "the grid of the prior's scales (the choice on it is paid for)"
    adapted = "any scaler or vocabulary"
    if history.has_paid_scaler:
        adapted = "any vocabulary or scaler but the rounded `Normalization` (which is paid for)"
    return [
        *found,
        f"These rows had no part in choosing the architecture, {scale}, the split, the loss, "
        f"{adapted}, or when the prior's training stopped. {tried} tried{each}.",
    ]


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
        if getattr(part.loss, "is_of_the_mean", False):
            settings.append(OF_THE_MEAN)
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
