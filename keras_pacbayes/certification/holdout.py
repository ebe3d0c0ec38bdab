"""`holdout_bound`, the plain rival to a PAC-Bayes certificate."""

import warnings
from typing import Any

import keras

from keras_pacbayes._support import validate
from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.auditing.reading import Reading
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certification.issuing import prove
from keras_pacbayes.certification.meters import local_meter
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.forward.attack import PGD
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.any_model import as_stochastic
from keras_pacbayes.models.companion import companion_of
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.fixed import Fixed, Mean, PlainNetwork, Prior
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.holdout import ClopperPearsonProof, HoldOutProof
from keras_pacbayes.proofs.options import Options

_OF_A_STOCHASTIC_MODEL = {kind.name: kind for kind in (Prior, Mean)}


def holdout_bound(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.05,
    loss: Any = "zero_one",
    predictor: str = "prior",
    groups: Any = None,
    attempts: int = 1,
    duplicates: str = "copies",
    from_logits: bool | None = None,
    trained_on: Any = None,
    attack: PGD | None = None,
) -> Certificate:
    """Bounds a fixed network's loss from rows that it has never seen.

    The bound is Clopper-Pearson's where each row's loss is 0 or 1, and Chernoff's otherwise.

    Args:
        model: a stochastic model, or any plain Keras model.
        x: inputs that the network has never seen, or a dataset of (inputs, labels).
        y: as for `certify`.
        delta: as for `certify`.
        loss: as for `certify`.
        predictor: for a stochastic model, "prior" is the network that it was made from, for which
            the rows given to `certify` are held out. "mean" is the trained posterior's mean, which
            needs rows that were neither trained nor certified on.
        groups: as for `certify`.
        attempts: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `certify`.
        trained_on: training rows that `model` has no record of, in any form that `prior_data`
            takes. They are checked against `x`. With `groups`, every row that the model trained
            on needs its group, which `fit` does not record: pass `(x, y, groups)`.
        attack: certify the error rate under this attack.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> holdout_bound(net, x, x[:, 0] > 0).method
    'clopper-pearson'
    """
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
    require_bounded(loss)
    if predictor == "prior" and not isinstance(model, StochasticModel) and companion_of(model):
        warnings.warn(
            "This bounds the untrained prior of `model`. For what its `predict` computes, pass "
            '`predictor="mean"` and `trained_on=`.',
            stacklevel=2,
        )
    model = as_stochastic(model)
    kind: type[Fixed] = _OF_A_STOCHASTIC_MODEL[
        validate.choice("predictor", predictor, _OF_A_STOCHASTIC_MODEL)
    ]
    if not isinstance(model, StochasticModel):
        kind = PlainNetwork
    options = Options(delta=delta, attempts=attempts, attack=attack).checked()
    auditor = Auditor(model, Role.HELD_FROM_PRIOR if kind is Prior else Role.HELD_OUT, trained_on)
    reading = Reading(loss, duplicates, from_logits)
    rows, scoring = auditor.read_labelled(Given.of(x, y, groups), reading)
    audit = auditor.check(rows, scoring)
    is_binomial = scoring.is_zero_or_one() and rows.unit == "example"
    proof = ClopperPearsonProof(kind) if is_binomial else HoldOutProof(kind)
    meter = local_meter(audit, scoring, options, predictor_of(model, kind).digest)
    return prove(proof, audit, meter, options)
