"""`holdout_bound`."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes.bounds import gaffke
from keras_pacbayes.bounds.budget import Budget, Shares
from keras_pacbayes.bounds.held_out import CLOPPER_PEARSON, GAFFKE
from keras_pacbayes.bounds.theorem import Measurement, worst
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import MEAN, PRIOR, Kind
from keras_pacbayes.data.rows import Counting
from keras_pacbayes.data.sources import Given
from keras_pacbayes.data.splitting import SplitRule, divide, split_digest
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.auditing import Audit, check
from keras_pacbayes.guarantees.classes import declared_names
from keras_pacbayes.guarantees.issuing import Finding, Method, issue
from keras_pacbayes.guarantees.outside import open_predictor
from keras_pacbayes.guarantees.predictor import Effort, History, Meter, Role
from keras_pacbayes.guarantees.reading import Declared, Reading, Sample, read_sample
from keras_pacbayes.losses.regression import require_bounded

_KINDS = {kind.name: kind for kind in (PRIOR, MEAN)}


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
    attack: Any = None,
    class_names: Any = None,
) -> Certificate:
    """Bounds a fixed network's loss from rows that it has never seen.

    The bound is Clopper-Pearson's where each row's loss is 0 or 1, and Gaffke's otherwise.

    Args:
        model: a stochastic or plain Keras model, the path of a `.tflite` file, or a function from
            a batch of `x` to scores or classes.
        x: inputs that the network has never seen, or a dataset of (inputs, labels).
        y: as for `certify`, or the names of classes.
        delta: as for `certify`.
        loss: as for `certify`.
        predictor: for a stochastic model. "prior", the default after `make_stochastic`, is the
            network that it was made from, for which the rows given to `certify` are held out.
            "mean" is what `predict` computes, and needs rows that are new to the whole model.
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
        attack: a `PGD`, to certify the error rate under it.
        class_names: in the order of the model's outputs. One score is that of the second. By
            default, the classes in `y` are matched to named columns of scores, or else sorted.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> holdout_bound(net, x, x[:, 0] > 0).method
    'clopper-pearson'
    """
    require_bounded(loss)
    budget, given = Budget.of(delta), Given.of(x, y, groups)
    opened = open_predictor(model, given.x)
    is_converted = opened.history.is_converted
    if predictor is None and opened.history.is_stochastic:
        predictor = PRIOR.name if is_converted else MEAN.name
    kind = None if predictor is None else _KINDS[checks.choice("predictor", predictor, _KINDS)]
    kind = opened.route(kind).kind
    role = Role.HELD_FROM_PRIOR if kind is PRIOR else Role.HELD_OUT
    held_out = not is_converted if held_out is None else held_out
    declared = Declared(trained_on, held_out, prevalence, attempts)
    reading = Reading(loss, duplicates, from_logits, declared_names(opened.form, class_names))

    sample = read_sample(opened, given, reading, declared, role)
    audit = check(opened, sample, declared, role)
    budget = budget.among(attempts=audit.attempts, candidates=audit.candidates)
    return issue(held_out_method(kind, audit), audit, audit.meter(Effort(attack=attack)), budget)


def held_out_method(kind: Kind, audit: Audit) -> Method:
    """The predictor may be random, as a prior is. Then each row meets a draw of its own."""
    if audit.role is Role.PAC_BAYES and not audit.predictor.history.is_at_its_prior:
        raise CertificationError(
            "The posterior has left the prior, so these rows are not held out from it. Use "
            "`certify`."
        )
    is_binomial = audit.loss.is_zero_or_one() and audit.rows.are_whole
    theorem = CLOPPER_PEARSON if is_binomial else GAFFKE

    def measure(meter: Meter, shares: Shares) -> Finding:
        covered = meter.covered(kind)
        kl, terms = covered.complexity()
        if audit.candidates > 1:
            terms["candidates"] = audit.candidates
        losses = meter.row_losses(covered)
        found = Measurement(0, kl, 0, terms, shares)
        readings = (counted_by(each, losses, found, is_binomial) for each in meter.rows.readings)
        return Finding(covered, worst(theorem, readings))

    return Method(theorem, measure)


def counted_by(
    reading: Counting, losses: np.ndarray, found: Measurement, is_binomial: bool
) -> Measurement:
    """`found`, with what one reading of the rows makes of their losses."""
    values = reading.means(losses)
    histogram = {} if is_binomial else gaffke.histogram_of(values)
    return replace(found, risk=float(values.mean()), n=reading.n, histogram=histogram)


def held_out_part(history: History, sample: Sample) -> tuple[np.ndarray, dict[str, float]]:
    """Of the very rows that `fit_and_certify` split for a model, marks those that it certified.

    The terms tell `verify` how to find them again.
    """
    rows = sample.rows
    is_split = history.split and history.is_as_recorded
    if not (is_split and history.split_rows == split_digest(rows)):
        return np.ones(rows.census.rows, bool), {}
    return ~divide(rows, SplitRule(**history.split)), dict(history.split)
