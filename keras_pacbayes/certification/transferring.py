"""`transfer`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_pacbayes.auditing import classes, predictions
from keras_pacbayes.auditing.auditor import Audit, Auditor
from keras_pacbayes.auditing.freshness import Declared, Role
from keras_pacbayes.auditing.reading import declared_from_logits
from keras_pacbayes.auditing.scope import Scope, carried_over, omits_common_input
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certification.exporting import certified_predictor
from keras_pacbayes.certification.issuing import prove
from keras_pacbayes.certification.meters import local_meter
from keras_pacbayes.certification.verifying import verify
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.losses import ZeroOne
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.loss_record import LossConfig, recorded_loss
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.artefacts.function import UsersFunction
from keras_pacbayes.models.artefacts.opening import open_model
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.inputs import without_blanks
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.held_out.transfer import (
    LOSSES,
    FirstModel,
    TransferProof,
    transfer_method,
)
from keras_pacbayes.proofs.options import Options
from keras_pacbayes.training.loss_setup import loss_and_outputs

_FIRST = "the first model"
_SAME_FUNCTION = "the first function was still the one that its certificate is for"
_COMMON_INPUT = (
    "The certificate leaves out a frequent input, so the two bounds would speak of different data. "
    "Split and certify again."
)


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
    c = require_certificate(certificate)
    options = Options(delta=delta, attempts=attempts).checked()
    if _owner(certified_net) is _owner(other_net) and c.predictor == UsersFunction.kind:
        raise CertificationError(
            "`certified_net` and `other_net` are one object. If it was refitted, the certified "
            "model is gone: keep that, and refit a copy."
        )
    given = Given.of(Given.of(unlabelled).x, None, groups)
    first, other = (
        open_model(certified_net, given.x, "certified_net"),
        open_model(other_net, given.x, "other_net"),
    )
    _check_certificate(c, first, other, options, groups)
    loss = transferable_loss(c.loss_config)
    named, first_from_logits = recorded_loss(c.loss_config)

    declared = Declared(trained_on, held_out)
    with naming("certified_net"):
        of_first = declared._replace(subject=_FIRST)
        first_audit = audit_unlabelled(first, given, c.duplicates, of_first, c.class_names, loss)
        first_loss = _bound_loss(first_audit, loss, named, first_from_logits)
    with naming("other_net"):
        classes.declared_names(other, c.class_names or None)
        count = classes.class_count(first_loss) or 0
        names = c.class_names or list(map(str, range(count)))
        audit = audit_unlabelled(other, given, c.duplicates, declared, names, loss)
        audit.rows.source.form = replace(audit.rows.source.form, classes=(*c.class_names,))
        other_loss = _bound_loss(audit, loss, named, declared_from_logits(other, from_logits))
        _check_same_outputs(first_loss, other_loss)

    unchanged = [_SAME_FUNCTION] if isinstance(first, UsersFunction) else []
    earlier = carried_over(c.provisos, _FIRST, "the labelled rows")
    before = Scope((*c.leaves_out,), (*earlier, *unchanged), (*c.cautions,))
    audit = audit.joined(first_audit)
    audit = replace(audit, scope=before.joined(audit.scope))
    first_meter = local_meter(first_audit, first_loss, options, first_audit.digest)
    proof = TransferProof(
        transfer_method(other_loss, first_audit.rows.are_whole and audit.rows.are_whole),
        type(predictor_of(other)),
        FirstModel(c, certified_predictor(first, c), first_meter),
    )
    return prove(proof, audit, local_meter(audit, other_loss, options, audit.digest), options)


def transferable_loss(config: LossConfig) -> BoundedLoss:
    losses = list(recorded_loss(config)[0].values())
    if len(losses) != 1 or type(losses[0]) not in LOSSES or losses[0].ignore_label is not None:
        raise CertificationError(
            "Only the error rate, `AbsoluteError` or `SquaredError` of one output can be "
            "transferred, with no ignored label. For another loss, use `holdout_bound`."
        )
    return losses[0]


def audit_unlabelled(
    model: keras.Model,
    given: Given,
    duplicates: str,
    declared: Declared | None = None,
    class_names: Sequence[str] = (),
    loss: BoundedLoss | None = None,
    labelled: Census | None = None,
) -> Audit:
    """`class_names` and `loss` tell how to read an artefact. `labelled` rows may not recur."""
    with naming("unlabelled"):
        auditor = Auditor(model, Role.HELD_OUT, declared)
        rows = auditor.read_unlabelled(given, duplicates, "unlabelled")
        if isinstance(model, Artefact):
            predictions.match(model, rows.source, loss, class_names)
        rows.census.require_one_order("The two models are compared row by row")
        return auditor.check(rows, certified=labelled)


def check_groups(first_has_groups: bool, groups: Any, argument: str) -> None:
    if first_has_groups != (groups is not None):
        raise CertificationError(
            "The labelled and the unlabelled rows must both have groups, or neither. "
            f"{'Pass' if first_has_groups else 'Leave out'} `{argument}`."
        )


def _owner(model: Any) -> Any:
    return getattr(model, "__self__", model)


def _check_certificate(
    c: Certificate, first: keras.Model, other: keras.Model, options: Options, groups: Any
) -> None:
    if options.delta <= c.delta:
        raise ValueError(
            f"`delta` is the total, and the certificate has used {c.delta:g} of {options.delta:g}. "
            f"Issue that one with a smaller delta, such as {0.8 * options.delta:g}, or raise this."
        )
    if isinstance(other, StochasticModel):
        raise ValueError("`other_net` must be one fixed model. Pass what `export` returns.")
    if c.attack or "class" in c.terms:
        raise CertificationError(
            "Unlabelled rows say nothing of one class, or of an attack on the true label. Use "
            "`holdout_bound` or `certify_metrics` on labelled rows."
        )
    if not (found := verify(c, first)):
        raise CertificationError(found.problems)
    if omits_common_input(first, c.leaves_out):
        raise CertificationError(_COMMON_INPUT)
    check_groups(c.unit == "group", groups, "groups")


def _bound_loss(
    audit: Audit, loss: BoundedLoss, named: dict[str, BoundedLoss], from_logits: bool | None
) -> ModelLoss:
    """The certificate's name for the output matters only among several."""
    inputs = without_blanks(audit.rows.probe).x
    found = loss_and_outputs(audit.model, loss, from_logits, inputs)[0]
    if len(found.shapes) == 1:
        return found
    return loss_and_outputs(audit.model, named, from_logits, inputs)[0]


def _check_same_outputs(first: ModelLoss, other: ModelLoss) -> None:
    def shape(loss: ModelLoss) -> tuple[int | None, ...]:
        (part,) = loss.parts()
        *positions, last = with_class_axis(loss.shapes[part.position])[1:]
        return (*positions, max(last, 2) if isinstance(part.loss, ZeroOne) else last)

    if shape(first) != shape(other):
        raise ValueError(
            f"Its outputs have rows of shape {shape(other)}, and the certified model's have "
            f"{shape(first)}. The two must predict the same thing in the same form."
        )
