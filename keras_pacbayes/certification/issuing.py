"""From audited rows to a certificate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.padding_label import PADDING_LABEL, label_in_words
from keras_pacbayes.auditing import assumptions
from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.auditing.preprocessor_checks import is_preprocessed
from keras_pacbayes.certificates.arithmetic import adds_up
from keras_pacbayes.certificates.certificate import Certificate, software_versions
from keras_pacbayes.certification.baseline import baseline_terms
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.forward.attack import PGD
from keras_pacbayes.losses.binding.loss_record import loss_config
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.losses.dice import Dice
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.hub.preprocessor_digest import certified_digest
from keras_pacbayes.network.adapting.adapted import base_of
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.base import Bound, Measurement, Proof
from keras_pacbayes.proofs.options import Options


def prove(proof: Proof, audit: Audit, meter: Meter, options: Options) -> Certificate:
    """The certificate on the meter's rows, which are all or some of the audited ones."""
    options = options.after(audit)
    proof.check_rows(audit, meter.loss, options)
    earlier = proof.spent_before(options)
    own = options.delta - sum(earlier.values())
    delta = own / options.attempts
    shares = proof.split_delta(delta, meter, options)
    if not adds_up(shares, delta):
        raise RuntimeError(f"{type(proof).__name__} spends {shares} of a delta of {delta}.")
    found = proof.measure(meter, shares, options)
    bound = proof.final_bound(found)
    others = {"other_attempts": own * (1 - 1 / options.attempts)} if options.attempts > 1 else {}
    found = replace(found, shares={**earlier, **found.shares, **others})
    note_use(audit)
    return _certificate(proof, found, bound, audit, meter, options)


def note_use(audit: Audit) -> None:
    """A posterior may be chosen by its certificates, so their rows are no longer fresh to it."""
    if audit.role is Role.PAC_BAYES:
        record = audit.model.record
        record.used_rows = record.used_rows.merged(Footprint.of(audit.rows.census))


def _certificate(
    proof: Proof, found: Measurement, bound: Bound, audit: Audit, meter: Meter, options: Options
) -> Certificate:
    rows, loss, terms = meter.rows, meter.loss, {**found.terms, **bound.steps}
    if loss.unit != 1 or not loss.is_bounded:
        terms["loss_scale" if loss.is_bounded else "unbounded"] = loss.unit
    if rows is audit.rows and rows.is_labelled:  # Within a class, a constant says nothing.
        terms |= baseline_terms(rows, loss)
    own = (found.digests, found.assumptions, found.provisos)
    fields = evidence(proof.predictor, audit, meter, options, *own)
    fields["unit"] = rows.unit_of(found.n)
    return Certificate(
        bound=float(bound.value) * loss.unit,
        empirical_risk=float(found.risk) * loss.unit,
        kl=found.kl,
        n=found.n,
        method=proof.name,
        loss=loss.name,
        terms=terms,
        delta_spent=found.shares,
        quantity=_quantity(loss, rows, options.attack),
        attack=str(options.attack or ""),
        **fields,
    )


def evidence(
    predictor: type[Predictor],
    audit: Audit,
    meter: Meter,
    options: Options,
    own_digests: Mapping[str, str],
    own_assumptions: Sequence[str] = (),
    own_provisos: Sequence[str] = (),
) -> dict[str, Any]:
    """The fields of `Evidence` that follow from the audit, with what a proof adds to them."""
    model, rows, scope = meter.model, meter.rows, audit.scope
    digests = {**own_digests, "data": rows.census.digest}
    if preprocessor := certified_digest(network_of(model)):
        digests["preprocessor"] = preprocessor
    if audit.role is Role.PAC_BAYES:
        digests = {"model": audit.digest, **digests}
    return {
        "delta": options.delta,
        "predictor": predictor.name,
        "assumptions": [
            *assumptions.about_rows(rows),
            *assumptions.about_model(model, audit.role, options.attempts),
            *audit.not_checked,
            *own_assumptions,
            *([assumptions.ONE_ATTACK] if options.attack else []),
            *assumptions.about_attempts(options.attempts),
        ],
        "loss_definition": meter.loss.definition(),
        "loss_config": loss_config(meter.loss),
        "class_names": list(rows.source.form.classes),
        "population": scope.population(),
        "leaves_out": list(scope.leaves_out),
        "provisos": list(dict.fromkeys([*scope.provisos, *own_provisos])),
        "cautions": list(scope.cautions),
        "unit": rows.unit,
        "duplicates": rows.duplicates,
        "seen_inputs": rows.seen_as_text(),
        "rows": rows.census.rows,
        "prior": assumptions.declared_prior(model),
        "checks": audit.checks,
        "seed": options.seed,
        "digests": digests,
        "input_dtypes": _input_dtypes(model, rows),
        "signature": predictor_of(model, predictor, digests).signature(),
        "versions": software_versions(),
        "date": datetime.now(UTC).date().isoformat(),
    }


def _input_dtypes(model: keras.Model, rows: Rows) -> list[str]:
    network = base_of(network_of(model))
    if isinstance(model, Artefact) or keras_private.graph_inputs(network) is not None:
        return []
    tensors = keras.tree.flatten(to_tensors(rows.probe.x))
    return [keras.backend.standardize_dtype(tensor.dtype) for tensor in tensors]


def _quantity(loss: ModelLoss, rows: Rows, attack: PGD | None) -> str:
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
