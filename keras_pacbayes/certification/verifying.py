"""`verify`."""

import math
from dataclasses import replace
from typing import Any

import keras

from keras_pacbayes.auditing.reading import read_unlabelled
from keras_pacbayes.certificates import consistency, record
from keras_pacbayes.certificates.arithmetic import check_arithmetic
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics.arithmetic import check_metrics
from keras_pacbayes.certificates.metrics.requirements import check_verdicts
from keras_pacbayes.certificates.metrics.result import Result, require_result
from keras_pacbayes.certification import exporting
from keras_pacbayes.certification.certified_rows import certified_rows
from keras_pacbayes.certification.identity import check_identity
from keras_pacbayes.certification.metrics.verifying import Extras, check_tallies
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.artefacts.opening import open_model
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.finishing import finishes_alike
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.proofs.base import InconsistentError
from keras_pacbayes.proofs.claim import loss_scale
from keras_pacbayes.proofs.held_out import transfer

# As a share of the loss. A larger difference must be one that rounding can explain.
_SAME_RISK = 1e-4


def verify(
    certificate: Result,
    model: Any = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    loss: Any = None,
    slices: Any = None,
    baseline: Any = None,
) -> Verification:
    """Recomputes a certificate's bound from its terms, and compares it with a model and rows.

    Args:
        certificate: a `Certificate` or `CertifiedMetrics`.
        model: the stochastic model that was certified, the exported network, or a file or function.
        x: the rows that were certified, as for `certify`, or all that `fit_and_certify` had. For
            `transfer`, the unlabelled ones. They need `model`.
        y: their labels.
        groups: their group ids.
        loss: the function, or the `Unbounded`, if the certificate is for one of those.
        slices: for metrics, as they were given to `certify_metrics`, to count within them again.
        baseline: likewise the model that was compared with.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> bool(verify(kpb.holdout_bound(net, x, x[:, 0] > 0), net, x, x[:, 0] > 0))
    True
    """
    found, data = Verification(require_result(certificate)), Given.of(x, y, groups)
    if x is not None and model is None:
        raise ValueError("The rows can only be checked with the model. Pass that too.")
    if x is None and (slices is not None or baseline is not None):
        raise ValueError("`slices` and `baseline` are checked on the rows. Pass those too.")
    given = model = None if model is None else open_model(model, data.x)
    try:
        unverified = _check_arithmetic(certificate, found)
    except InconsistentError as error:
        found.problems.append(f"The certificate is inconsistent: {error}.")
        return found
    if model is None:
        is_stochastic = certificate.kl or "log_ratio" in certificate.terms
        what = "The model, and so the KL or the log ratio" if is_stochastic else "The model"
        found.not_checked.append(f"{what}: no model was given.")
    else:
        model = check_identity(certificate, model, found)
        if not found:
            return found
    if x is None:
        found.not_checked.append("The rows, n and the measured loss: no data were given.")
    elif certificate.method in transfer.TITLES:
        _check_unlabelled(certificate, model, data, found)
    elif certificate.loss_config or loss is not None:
        certified = certified_rows(certificate, model, data, loss)
        rows = certified.rows
        found.cautions += certified.cautions
        is_same = rows.census.digest == certificate.digests.get("data")
        if is_same and rows.census.rows != certificate.rows:
            found.problems.append("The recorded number of rows is not that of the data.")
        extras = Extras.of(certified, slices, baseline)
        _check_rows(certificate, model, rows, certified.loss, extras, found)
        parts = exporting.altering_parts(certificate, model) if given is not model else []
        if parts and not finishes_alike(given, model, parts, rows.probe.x):
            found.problems.append("On these rows the model differs from the network inside it.")
    else:
        raise ValueError(
            "The certificate is for a user's own loss or an unbounded one, which the rows need. "
            "Leave the data out, or in Python pass it to `verify` as `loss=`."
        )
    found.not_checked += [
        *unverified,
        "The assumptions that the certificate lists.",
        "Who issued it, and when. The file is not signed.",
    ]
    return found


def check_files(found: Verification, paths: record.Paths) -> None:
    """Notes whether these are, byte for byte, the files that the result was issued on."""
    for role, now in record.describe_files(paths).items():
        then = found.certificate.files.get(role, {})
        if "sha256" not in now:
            continue
        fact = f"The {role} file {now['name']!r} has the SHA-256 {now['sha256']}"
        if "sha256" not in then:
            found.not_checked.append(f"{fact}. The result records none to compare it with.")
        elif now["sha256"] == then["sha256"]:
            found.checked.append(f"{fact}, as recorded.")
        else:  # Saving the same model or rows again changes the bytes.
            found.cautions.append(f"{fact}, which is not that of {then.get('name')!r} at issue.")


def _check_arithmetic(c: Result, found: Verification) -> list[str]:
    """Returns what the bounds rest on that cannot be looked at."""
    if isinstance(c, Certificate):
        unverified = check_arithmetic(c).unverified(c.terms)
        found.checked.append("The bound follows from the recorded terms.")
    else:
        check_metrics(c)
        unverified = []
        found.checked.append("The bounds agree with the recorded counts.")
    consistency.check_descriptions(c)
    found.checked += ["The parts of delta add up.", "Its descriptions agree with each other."]
    if c.requirements:
        check_verdicts(c)
        found.checked.append("Judged again, the stored requirements get the stored verdicts.")
    consistency.check_checksum(c)
    return unverified


def _check_unlabelled(c: Result, model: keras.Model, given: Given, found: Verification) -> None:
    if given.y is not None:
        raise ValueError(
            "The certificate was transferred on unlabelled rows. Pass those, without labels."
        )
    found._note(
        read_unlabelled(model, given, c.duplicates).census.digest == c.digests.get("data"),
        "The unlabelled rows have the recorded digest.",
        "The unlabelled rows are not those of the certificate: their digest differs.",
    )


def _check_rows(
    c: Result, model: keras.Model, whole: Rows, loss: ModelLoss, extras: Extras, found: Verification
) -> None:
    rows = whole
    if "class" in c.terms:
        rows = rows.of_class(int(c.terms["class"])) or rows
    rows = rows.with_seen_from(c.seen_inputs)
    if not _has_n(rows, c.n):  # Formats 1 and 2 told texts apart that have the same tokens.
        rows = replace(rows, census=replace(rows.census, taken=rows.census.inputs))
    if not math.isclose(loss.unit, loss_scale(c)):
        found.problems.append("The recorded `loss_scale` is not that of the loss.")
    if not found._note(
        _has_n(rows, c.n)
        and (rows.census.digest, rows.unit_of(c.n)) == (c.digests.get("data"), c.unit),
        "The rows, labels and groups have the recorded digest, and give the recorded n.",
        "The data are not those that were certified: their digest or their n differs.",
    ):
        return
    if isinstance(model, StochasticModel):
        seen = model.record.prior_rows
        overlap = seen.problems(whole.census, c.duplicates, "the prior saw", "Certify again.")
        found._note(not overlap, "The prior's record shows no leak.", " ".join(overlap))
    meter, predictor = Meter.simple(model, rows, loss), exporting.certified_predictor(model, c)
    is_attacked = isinstance(c, Certificate) and c.attack
    is_random = "risk_bound" in c.terms or is_attacked or meter.usage.written
    if is_random or not isinstance(predictor, Fixed):
        found.not_checked.append("The measured loss: its random draws were not repeated.")
    elif isinstance(c, Certificate):
        _check_risk(c, meter, predictor, found)
    else:
        check_tallies(c, meter, predictor, extras, found)


def _has_n(rows: Rows, n: int) -> bool:
    return any(reading.n == n for reading in rows.readings)


def _check_risk(c: Certificate, meter: Meter, predictor: Fixed, found: Verification) -> None:
    risks = [meter.loss.unit * each for each in meter.fixed_risks(predictor)]
    # A hold-out bound records the reading with the larger bound, and any other the larger risk.
    own = [r for r, each in zip(risks, meter.rows.readings, strict=True) if each.n == c.n]
    allowed = [max(risks), *own] if "holdout" in c.delta_spent else [max(risks)]
    risk = min(allowed, key=lambda each: abs(each - c.empirical_risk))
    if "once_weight" in c.terms and risk <= c.empirical_risk:  # Format 2 could raise it further.
        found.checked.append("Measured again, the loss is no higher than recorded.")
        return
    difference, same = abs(risk - c.empirical_risk), _SAME_RISK * max(risk, c.empirical_risk)
    both = f"The certificate records a loss of {c.empirical_risk:.6g}; the model has {risk:.6g}."
    if difference <= same:
        found.checked.append("Measured again, the loss is as recorded.")
    elif difference <= same + meter.loss.unit * meter.rounding_slack(predictor):
        found.cautions.append(f"{both} Rounding on other hardware can explain that.")
    else:
        found.problems.append(both)
