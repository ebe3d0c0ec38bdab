"""From audited rows to a certificate."""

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
from keras_pacbayes.models.hub.preprocessor_digest import certified_digest
from keras_pacbayes.network.adapting.adapted import base_of
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.base import Bound, Measurement, Proof
from keras_pacbayes.proofs.options import Options


def prove(proof: Proof, audit: Audit, meter: Meter, options: Options) -> Certificate:
    """The certificate on the meter's rows, which are all or some of the audited ones."""
    proof.check_rows(audit, meter.loss, options)
    delta = options.delta / options.attempts
    shares = proof.split_delta(delta, meter, options)
    if not adds_up(shares, delta):
        raise RuntimeError(f"{type(proof).__name__} spends {shares} of a delta of {delta}.")
    found = proof.measure(meter, shares, options)
    bound = proof.bound(found)
    if audit.role is Role.PAC_BAYES:
        record = meter.stochastic.record
        record.used_rows = record.used_rows.merged(Footprint.of(audit.rows.census))
    return _certificate(proof, found, bound, audit, meter, options)


def _certificate(
    proof: Proof, found: Measurement, bound: Bound, audit: Audit, meter: Meter, options: Options
) -> Certificate:
    model, rows, loss, scope = meter.model, meter.rows, meter.loss, audit.scope
    terms, spent = {**found.terms, **bound.steps}, dict(found.shares)
    if options.attempts > 1:
        spent["other_attempts"] = options.delta * (1 - 1 / options.attempts)
    if loss.unit != 1 or not loss.is_bounded:
        terms["loss_scale" if loss.is_bounded else "unbounded"] = loss.unit
    if rows is audit.rows:  # Within one class, a constant prediction says nothing.
        terms |= baseline_terms(rows, loss)
    if rows.unseen_shares is not None:
        terms["once_weight"] = rows.once_weight
    digests = {**found.digests, "data": rows.census.digest}
    if preprocessor := certified_digest(network_of(model)):
        digests["preprocessor"] = preprocessor
    if audit.role is Role.PAC_BAYES:
        digests = {"model": audit.digest, **digests}
    return Certificate(
        bound=float(bound.value) * loss.unit,
        empirical_risk=float(found.risk) * loss.unit,
        kl=found.kl,
        n=found.n,
        delta=options.delta,
        method=proof.name,
        loss=loss.name,
        predictor=proof.predictor.name,
        assumptions=[
            *assumptions.about_rows(rows),
            *assumptions.about_model(model, audit.role, options.attempts),
            *found.assumptions,
            *([assumptions.ONE_ATTACK] if options.attack else []),
            *assumptions.about_attempts(options.attempts),
        ],
        terms=terms,
        delta_spent=spent,
        quantity=_quantity(loss, rows, options.attack),
        loss_definition=loss.definition(),
        loss_config=loss_config(loss),
        attack=str(options.attack or ""),
        population=scope.population(),
        leaves_out=list(scope.leaves_out),
        provisos=list(dict.fromkeys([*scope.provisos, *found.provisos])),
        cautions=list(scope.cautions),
        unit=rows.unit,
        duplicates=rows.duplicates,
        rows=rows.census.rows,
        prior=assumptions.declared_prior(model),
        checks=audit.checks,
        seed=options.seed,
        digests=digests,
        input_dtypes=_input_dtypes(model, rows),
        signature=predictor_of(model, proof.predictor, digests).signature(),
        versions=software_versions(),
    )


def _input_dtypes(model: keras.Model, rows: Rows) -> list[str]:
    if keras_private.graph_inputs(base_of(network_of(model))) is not None:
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
