"""`certify_per_class`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.classes import class_numbers
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certification.certified_rows import held_out_part
from keras_pacbayes.certification.certifying import checked_proof
from keras_pacbayes.certification.issuing import prove
from keras_pacbayes.certification.meters import shared_meter
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.models.any_model import is_at_its_prior, require_stochastic
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.fixed import Mean, OneDraw
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.held_out.direct import holdout_proof
from keras_pacbayes.proofs.options import Options


def certify_per_class(
    model: StochasticModel,
    x: Any,
    y: Any = None,
    *,
    classes: Sequence[int | str] | None = None,
    **options: Any,
) -> dict[Any, Certificate]:
    """Bounds the error rate within each true class, which is one minus its recall.

    `delta` is split equally, so that all the certificates hold together. With `predictor="draw"`
    they cover the same draw.

    Args:
        model: the result of `make_stochastic`.
        x: as for `certify`, or all that `fit_and_certify` had.
        y: as for `certify`.
        classes: those to certify, chosen without looking at their errors. The default is all.
        **options: those of `certify`, except `predictor="mean"`, `cumulant` and `previous`.

    Returns:
        A certificate for each class, by its name if the model has names, or else by its number.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certify_per_class(model, x, x[:, 0] > 1, predictor="draw")[1].n
    84
    """
    model = require_stochastic(model, "certify_per_class")
    asked = Options(**options)
    if asked.predictor == Mean.name:
        raise ValueError(
            'Unlabelled rows have no class. Use `predictor="draw"` in place of "mean".'
        )
    if asked.previous is not None:
        raise CertificationError("`previous` speaks of all new data, not of a class. Leave it out.")
    if asked.cumulant is not None:
        raise CertificationError(
            "A `cumulant` speaks of all new data, and need not hold within a class. Leave it out."
        )
    asked = asked.checked()
    proof = checked_proof(asked)
    auditor = Auditor(model, Role.PAC_BAYES, asked.declared)
    rows, loss = auditor.read_labelled(Given.of(x, y, asked.groups), asked.reading)
    rows, _, split = held_out_part(model, rows)
    audit, names = auditor.check(rows, loss, by_class=True), rows.source.form.classes
    was_held_out = bool(model.record.facts.predictor) and is_at_its_prior(model)
    if was_held_out and proof.predictor in (Gibbs, OneDraw) and "method" not in options:
        proof = holdout_proof(proof.predictor, audit.rows, loss)
    parts = _by_class(audit.rows, loss, classes)
    each = replace(asked, delta=asked.delta / len(parts))
    others = {"other_classes": asked.delta - each.delta} if len(parts) > 1 else {}
    found = {}
    for label, part in parts.items():
        alone = prove(proof, audit, replace(shared_meter(audit, loss, each), rows=part), each)
        name = names[label] if names else label
        found[name] = replace(
            alone,
            delta=asked.delta,
            delta_spent={**alone.delta_spent, **others},
            terms={**alone.terms, **split, "class": label},
            population=audit.scope.population(name),
        )
    return found


def _by_class(rows: Rows, loss: ModelLoss, classes: Any) -> dict[int, Rows]:
    shape = with_class_axis(loss.shapes[DecisionRule.of(loss, "`certify_per_class`").position])
    if len(shape) > 2:
        raise ValueError("`certify_per_class` needs one label per example, not per pixel or token.")
    names, count = rows.source.form.classes, max(shape[-1], 2)
    wanted = range(count) if classes is None else class_numbers(classes, names, count)
    parts = {label: rows.of_class(label) for label in wanted}
    enough = {label: part for label, part in parts.items() if part and part.n >= MINIMUM_ROWS}
    if rare := [names[label] if names else label for label in parts if label not in enough]:
        raise CertificationError(
            f"The classes {rare} have fewer than {MINIMUM_ROWS} independent {rows.unit}s. Add "
            "data, or leave them out with `classes=`."
        )
    return enough
