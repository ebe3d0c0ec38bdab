"""`verify`."""

import math
from dataclasses import replace
from typing import Any

import keras

from keras_pacbayes.auditing import weight_checks
from keras_pacbayes.certificates.arithmetic import check_arithmetic
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certification import exporting
from keras_pacbayes.certification.certified_rows import certified_rows
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.any_model import as_stochastic
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.finishing import finishes_alike, inside_of
from keras_pacbayes.predictors.fixed import Fixed, OneDraw
from keras_pacbayes.proofs.base import InconsistentError
from keras_pacbayes.proofs.claim import loss_scale

# As a share of the loss. A larger difference must be one that rounding can explain.
_SAME_RISK = 1e-4


def verify(
    certificate: Certificate,
    model: keras.Model | None = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    loss: Any = None,
) -> Verification:
    """Recomputes a certificate's bound from its terms, and compares it with a model and rows.

    Args:
        certificate: the certificate to check.
        model: the stochastic model that was certified, or the exported network.
        x: the rows that were certified, as for `certify`, or all that `fit_and_certify` had. They
            need `model`.
        y: their labels.
        groups: their group ids.
        loss: the function, or the `Unbounded`, if the certificate is for one of those.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> bool(verify(kpb.holdout_bound(net, x, x[:, 0] > 0), net, x, x[:, 0] > 0))
    True
    """
    found = Verification(require_certificate(certificate))
    if model is not None and not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
    model = as_stochastic(model)
    if x is not None and model is None:
        raise ValueError("The rows can only be checked with the model. Pass that too.")
    try:
        proof = check_arithmetic(certificate)
    except InconsistentError as error:
        found.problems.append(f"The certificate is inconsistent: {error}.")
        return found
    found.checked += ["The bound follows from the recorded terms.", "The parts of delta add up."]
    if model is None:
        found.not_checked.append("The model, and so the KL or the log ratio: no model was given.")
    else:
        _check_preprocessor(certificate, model, found)
        given, model = model, _check_outputs(certificate, model, found)
        if not (found and _check_model(certificate, model, found)):
            return found
        if not _check_layers(certificate, model, found):
            return found
    if x is None:
        found.not_checked.append("The rows, n and the measured loss: no data were given.")
    elif certificate.loss_config or loss is not None:
        rows, scoring, cautions = certified_rows(certificate, model, Given.of(x, y, groups), loss)
        found.cautions += cautions
        _check_rows(certificate, model, rows, scoring, found)
        parts = exporting.altering_parts(certificate, model) if given is not model else []
        if parts and not finishes_alike(given, model, parts, rows.probe.x):
            found.problems.append("On these rows the model differs from the network inside it.")
    else:
        raise ValueError(
            "The certificate is for a user's own loss or an unbounded one, which the rows need. "
            "Leave the data out, or in Python pass it to `verify` as `loss=`."
        )
    found.not_checked += [
        *proof.unverified(certificate.terms),
        "The assumptions that the certificate lists.",
        "Who issued it. The file is not signed, and its words are not compared with its terms.",
    ]
    return found


def _check_preprocessor(c: Certificate, model: keras.Model, found: Verification) -> None:
    problem = exporting.preprocessor_problem(c, model)
    if "preprocessor" in c.digests:
        found._note(not problem, "The Task's preprocessor has the recorded digest.", problem or "")
    elif problem:
        found.cautions.append(problem)


def _check_outputs(c: Certificate, model: keras.Model, found: Verification) -> keras.Model:
    """Returns the model that was measured, without what `export` put around it."""
    if isinstance(model, StochasticModel) or not exporting.alters_outputs(c):
        return model
    if model.name != exporting.exported_name(c) or (network := inside_of(model)) is None:
        found.cautions.append(
            "The certificate is for clipped or floored outputs, and this is the network without "
            "that step. `export` builds it in."
        )
        return model
    found._note(
        finishes_alike(model, network, exporting.altering_parts(c, network)),
        "The model clips or floors its outputs as the certificate says.",
        "The model does not clip or floor its outputs as the certificate says.",
    )
    return network


def _check_model(c: Certificate, model: keras.Model, found: Verification) -> bool:
    same = "The model's weights have the recorded digest."
    other = "The model is not the one that was certified: its weights have another digest."
    if not isinstance(model, StochasticModel):
        if "network" not in c.digests:
            other = f"The predictor {c.predictor!r} needs the stochastic model, and this is plain."
        if "model" in c.digests:
            found.not_checked.append("The KL or the log ratio: they need the stochastic model.")
        return found._note(exporting.has_certified_weights(model, c), same, other)
    if "model" in c.digests and not found._note(model.digest() == c.digests["model"], same, other):
        return False
    predictor = exporting.certified_predictor(model, c)
    if "network" in c.digests:
        matches = predictor.digest == c.digests["network"]
        found._note(matches, f"Its {c.predictor} has the recorded digest.", other)
    if "model" in c.digests:
        found.problems += weight_checks.weight_problems(model)

    def compare(name: str, recorded: float, computed: float) -> None:
        found._note(
            math.isclose(recorded, computed, rel_tol=1e-8, abs_tol=1e-8),
            f"The model gives {name} as recorded.",
            f"The certificate records {name} as {recorded:.8g}; the model gives {computed:.8g}.",
        )

    if c.kl is not None:
        compare("the KL", c.kl, model.kl())
    if "log_priors" in c.terms:
        compare("the price of choosing the prior", c.terms["log_priors"], model.log_priors())
    if isinstance(predictor, OneDraw):
        compare("the draw's log ratio", c.terms["log_ratio"], predictor.drawn.log_ratio)
    return bool(found)


def _check_layers(c: Certificate, model: keras.Model, found: Verification) -> bool:
    if not c.signature:
        found.not_checked.append("The model's layers: the certificate records no trial outputs.")
        return True
    return found._note(
        exporting.certified_predictor(model, c).has_signature(c.signature),
        "On made-up inputs the model gives the recorded outputs.",
        "The model has the certified weights, but its layers compute something else.",
    )


def _check_rows(
    c: Certificate, model: keras.Model, whole: Rows, loss: ModelLoss, found: Verification
) -> None:
    rows = replace(whole, once_weight=max(c.terms.get("once_weight", 1.0), 1.0))
    if "class" in c.terms:
        rows = rows.of_class(int(c.terms["class"])) or rows
    if not math.isclose(loss.unit, loss_scale(c)):
        found.problems.append("The recorded `loss_scale` is not that of the loss.")
    if not found._note(
        (rows.census.digest, rows.n, rows.unit) == (c.digests.get("data"), c.n, c.unit),
        "The rows, labels and groups have the recorded digest, and give the recorded n.",
        "The data are not those that were certified: their digest or their n differs.",
    ):
        return
    if isinstance(model, StochasticModel):
        seen = model.record.prior_rows
        overlap = seen.problems(whole.census, c.duplicates, "the prior saw", "Certify again.")
        found._note(not overlap, "The prior's record holds none of these rows.", " ".join(overlap))
    meter, predictor = Meter.simple(model, rows, loss), exporting.certified_predictor(model, c)
    is_random = "risk_bound" in c.terms or c.attack or meter.usage.written
    if is_random or not isinstance(predictor, Fixed):
        found.not_checked.append("The measured loss: its random draws were not repeated.")
        return
    risk = loss.unit * meter.fixed_risk(predictor)
    difference, same = abs(risk - c.empirical_risk), _SAME_RISK * max(risk, c.empirical_risk)
    both = f"The certificate records a loss of {c.empirical_risk:.6g}; the model has {risk:.6g}."
    if difference <= same:
        found.checked.append("Measured again, the loss is as recorded.")
    elif difference <= same + loss.unit * meter.rounding_slack(predictor):
        found.cautions.append(f"{both} Rounding on other hardware can explain that.")
    else:
        found.problems.append(both)
