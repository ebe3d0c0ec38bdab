"""`certify_per_class`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_pacbayes import _arguments
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certification import certifying
from keras_pacbayes.certification.certificate import Certificate
from keras_pacbayes.certification.scope import NEW_DATA
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.decisions import DecisionRule
from keras_pacbayes.losses.model_loss import with_class_axis
from keras_pacbayes.models.stochastic_model import StochasticModel, require_stochastic


def certify_per_class(
    model: StochasticModel,
    x: Any,
    y: Any = None,
    *,
    classes: Sequence[int] | None = None,
    **options: Any,
) -> dict[int, Certificate]:
    """Bounds the error rate within each true class, which is one minus its recall.

    `delta` is split equally, so that all the certificates hold together. With `predictor="draw"`
    they cover the same draw.

    Args:
        classes: those to certify, chosen without looking at their errors. The default is all.
        **options: those of `certify`, except `predictor="mean"`, `cumulant` and `previous`.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certify_per_class(model, x, x[:, 0] > 1, predictor="draw")[1].n
    84
    """
    model = require_stochastic(model, "certify_per_class")
    if options.get("predictor") == "mean":
        raise ValueError(
            'Unlabelled rows have no class. Use `predictor="draw"` in place of "mean".'
        )
    if options.get("previous") is not None:
        raise CertificationError("`previous` speaks of all new data, not of a class. Leave it out.")
    if options.get("cumulant") is not None:
        raise CertificationError(
            "A `cumulant` speaks of all new data, and need not hold within a class. Leave it out."
        )
    given = certifying.with_defaults(model, x, y, options)
    request, sample, audit = certifying.prepare(given)
    rule = DecisionRule.of(sample.loss.loss, "`certify_per_class`")
    shape = with_class_axis(sample.loss.shapes[rule.position])
    if len(shape) > 2:
        raise ValueError("`certify_per_class` needs one label per example, not per pixel or token.")
    known = range(max(shape[-1], 2))
    wanted = {_arguments.integer("classes", k, 0) for k in (known if classes is None else classes)}
    if not wanted or not wanted <= set(known):
        raise ValueError(
            f"`classes` must list numbers from 0 to {known[-1]}. Received: {classes!r}"
        )
    parts = {label: sample.of_class(label) for label in sorted(wanted)}
    if rare := [k for k, part in parts.items() if part is None or part.n < MINIMUM_ROWS]:
        raise CertificationError(
            f"The classes {rare} have fewer than {MINIMUM_ROWS} independent {sample.unit}s. Add "
            "data, or leave them out with `classes=`."
        )
    share = request._replace(delta=request.delta / len(parts))
    others = {"other_classes": request.delta - share.delta} if len(parts) > 1 else {}
    found = {}
    for label, part in parts.items():
        assert part is not None
        alone = certifying.certified(given, share, part, audit, whole=sample)
        found[label] = dataclasses.replace(
            alone,
            delta=request.delta,
            delta_spent={**alone.delta_spent, **others},
            terms={
                **{
                    k: v
                    for k, v in alone.terms.items()
                    if k not in ("guessing_risk", "constant_risk")
                },
                "class": label,
            },
            population=alone.population.replace(
                NEW_DATA, f"{NEW_DATA} whose true class is {label}"
            ),
        )
    return found
