"""`holdout_bound`."""

from typing import Any

from keras_pacbayes._support import validate
from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.classes import declared_names
from keras_pacbayes.auditing.freshness import Declared, Role
from keras_pacbayes.auditing.reading import Reading
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certification.issuing import prove
from keras_pacbayes.certification.meters import local_meter
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.forward.attack import PGD
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.any_model import is_view
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.artefacts.opening import open_model
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.fixed import Mean, Prior
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.held_out.direct import holdout_proof
from keras_pacbayes.proofs.options import Options

_OF_A_STOCHASTIC_MODEL = {kind.name: kind for kind in (Prior, Mean)}


def holdout_bound(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    delta: float = 0.05,
    loss: Any = "zero_one",
    predictor: str | None = None,
    groups: Any = None,
    attempts: int = 1,
    duplicates: str | None = None,
    from_logits: bool | None = None,
    trained_on: Any = None,
    held_out: bool | None = None,
    prevalence: str | None = None,
    attack: PGD | None = None,
    class_names: Any = None,
) -> Certificate:
    """Bounds a fixed network's loss from rows that it has never seen.

    The bound is Clopper-Pearson's where each row's loss is 0 or 1, and Chernoff's otherwise.

    Args:
        model: a stochastic or plain Keras model, the path of a `.tflite` file, or a function from
            a batch of `x` to scores or classes.
        x: inputs that the network has never seen, or a dataset of (inputs, labels).
        y: as for `certify`, or the names of classes.
        delta: as for `certify`.
        loss: as for `certify`.
        predictor: for a model from `make_stochastic`, the default is "prior": the network that it
            was made from, for which the rows given to `certify` are held out. "mean" is what
            `predict` computes, and needs rows that were neither trained nor certified on.
        groups: as for `certify`.
        attempts: as for `certify`.
        duplicates: as for `certify`.
        from_logits: as for `certify`. A file or function returns probabilities by default.
        trained_on: training rows that `model` has no record of, in any form that `prior_data`
            takes. They are checked against `x`. With `groups`, every row that the model trained
            on needs its group, which `fit` does not record: pass `(x, y, groups)`.
        held_out: declares that the model has not seen the rows, where neither its record nor
            `trained_on` lets that be checked. The statement says so. For any model that is not from
            `make_stochastic`, calling this function is that declaration.
        prevalence: as for `certify`.
        attack: certify the error rate under this attack.
        class_names: in the order of the model's outputs. One score is that of the second. By
            default, the classes in `y` are matched to named columns of scores, or else sorted.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> holdout_bound(net, x, x[:, 0] > 0).method
    'clopper-pearson'
    """
    require_bounded(loss)
    is_converted = isinstance(model, StochasticModel) and not is_view(model)
    if predictor is None:
        predictor = Prior.name if is_converted else Mean.name
    declared = Declared(trained_on, not is_converted if held_out is None else held_out, prevalence)
    given = Given.of(x, y, groups)
    model = open_model(model, given.x)
    validate.choice("predictor", predictor, _OF_A_STOCHASTIC_MODEL)
    covered = predictor_of(model, _OF_A_STOCHASTIC_MODEL[predictor])
    if attack and isinstance(model, Artefact):
        raise ValueError("An attack needs the gradients of a Keras model. Leave `attack` out.")
    options = Options(delta=delta, attempts=attempts, attack=attack).checked()
    role = Role.HELD_FROM_PRIOR if isinstance(covered, Prior) else Role.HELD_OUT
    auditor = Auditor(model, role, declared)
    reading = Reading(loss, duplicates, from_logits, declared_names(model, class_names))
    rows, scoring = auditor.read_labelled(given, reading)
    audit = auditor.check(rows, scoring)
    meter = local_meter(audit, scoring, options, covered.digest)
    return prove(holdout_proof(type(covered), audit.rows, scoring), audit, meter, options)
