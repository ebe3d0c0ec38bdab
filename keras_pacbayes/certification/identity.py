"""For `verify`: whether a model is the one that was certified."""

import math

import keras

from keras_pacbayes.auditing import weight_checks
from keras_pacbayes.certification import exporting
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.external import EXTERNAL
from keras_pacbayes.predictors.finishing import finishes_alike, inside_of
from keras_pacbayes.predictors.fixed import OneDraw
from keras_pacbayes.proofs.claim import Evidence


def check_identity(c: Evidence, model: keras.Model, found: Verification) -> keras.Model:
    """Notes what it finds. Returns the model that was measured, as `_check_outputs` does."""
    if isinstance(model, Artefact) or c.predictor in EXTERNAL:
        _check_artefact(c, model, found)
        return model
    _check_preprocessor(c, model, found)
    model = _check_outputs(c, model, found)
    if found and _check_model(c, model, found):
        _check_layers(c, model, found)
    return model


def _check_artefact(c: Evidence, model: keras.Model, found: Verification) -> None:
    if not isinstance(model, Artefact) or model.kind != c.predictor:
        found.problems.append(
            "The model is not the one that was certified: a Keras model, a .tflite file, a "
            "function and stored predictions cannot stand in for each other."
        )
    elif digests := model.digests():
        found._note(
            digests.items() <= c.digests.items(),
            f"The SHA-256 of the {model.kind} is as recorded.",
            f"The SHA-256 of the {model.kind} is not the one that was certified.",
        )
    else:
        found.not_checked.append("Whether this is the certified function: it has no digest.")


def _check_preprocessor(c: Evidence, model: keras.Model, found: Verification) -> None:
    problem = exporting.preprocessor_problem(c, model)
    if "preprocessor" in c.digests:
        found._note(not problem, "The Task's preprocessor has the recorded digest.", problem or "")
    elif problem:
        found.cautions.append(problem)


def _check_outputs(c: Evidence, model: keras.Model, found: Verification) -> keras.Model:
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


def _check_model(c: Evidence, model: keras.Model, found: Verification) -> bool:
    same = "The model's weights have the recorded digest."
    other = "The model is not the one that was certified: its weights have another digest."
    if not isinstance(model, StochasticModel):
        if "network" not in c.digests:
            other = f"The predictor {c.predictor!r} needs the stochastic model, and this is plain."
        if c.kl is not None or "log_ratio" in c.terms:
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


def _check_layers(c: Evidence, model: keras.Model, found: Verification) -> bool:
    if not c.signature:
        found.not_checked.append("The model's layers: the certificate records no trial outputs.")
        return True
    return found._note(
        exporting.certified_predictor(model, c).has_signature(c.signature),
        "On made-up inputs the model gives the recorded outputs.",
        "The model has the certified weights, but its layers compute something else.",
    )
