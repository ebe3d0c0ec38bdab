"""Whether a Keras model has the weights, preprocessor and last step that a result records."""

import keras

from keras_pacbayes._support.hashing import digest
from keras_pacbayes.certificates.evidence import Evidence
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.loss_record import recorded_loss
from keras_pacbayes.losses.binding.model_loss import ScoredOutput
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.models.digests import saved_digest, weights_digest
from keras_pacbayes.models.finishing import NAME_PREFIX, finishes_alike, inside_of
from keras_pacbayes.models.hub.preprocessor_digest import is_same_preprocessor
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.outputs import output_ranks
from keras_pacbayes.network.signature import SAME_LAYERS


def has_certified_weights(network: keras.Model, certificate: Evidence) -> bool:
    recorded, found = certificate.digests, weights_digest(network)
    if "saved_network" not in recorded:
        return found == recorded.get("network")
    return found == recorded.get("network") or saved_digest(network) == recorded["saved_network"]


def preprocessor_problem(certificate: Evidence, model: keras.Model) -> str | None:
    if is_same_preprocessor(certificate.digests, network_of(model)):
        return None
    if "preprocessor" in certificate.digests:
        return (
            "The Task's preprocessor is not as it was when certified: it was attached, removed or "
            "changed. Restore it, or certify again."
        )
    return (
        "The model is a Task whose `predict` runs a preprocessor, which the certificate does not "
        "cover. Certify it on raw rows, or set its `preprocessor` to None."
    )


def alters_outputs(certificate: Evidence) -> bool:
    losses, _ = recorded_loss(certificate.loss_config)
    return any(loss.alters_outputs for loss in losses.values())


def altering_parts(certificate: Evidence, network: keras.Model) -> list[ScoredOutput]:
    """The certificate's losses that clip or floor an output of `network`."""
    if not alters_outputs(certificate):
        return []
    losses, _ = recorded_loss(certificate.loss_config)
    names = list(output_ranks(network, certificate.input_dtypes))
    names = names if len(names) > 1 else list(losses)
    flags = {entry["output"]: entry["from_logits"] for entry in certificate.loss_config}
    if not set(losses) <= set(names):
        raise CertificationError(f"`model` has other outputs than were certified. {SAME_LAYERS}")
    return [
        ScoredOutput(names.index(name), name, flags[name], loss)
        for name, loss in losses.items()
        if loss.alters_outputs
    ]


def exported_name(certificate: Evidence) -> str:
    """Tells a model that `export` wrapped for this certificate from one that was certified so."""
    return f"{NAME_PREFIX}{digest([certificate.digests.get('data', '')])[:8]}"


def check_preprocessor_digest(c: Evidence, model: keras.Model, found: Verification) -> None:
    problem = preprocessor_problem(c, model)
    if "preprocessor" in c.digests:
        found.note(not problem, "The Task's preprocessor has the recorded digest.", problem or "")
    elif problem:
        found.cautions.append(problem)


def check_last_step(c: Evidence, model: keras.Model, found: Verification) -> keras.Model:
    """Returns the model that was measured, without what `export` put around it."""
    if isinstance(model, StochasticModel) or not alters_outputs(c):
        return model
    if model.name != exported_name(c) or (network := inside_of(model)) is None:
        found.cautions.append(
            "The certificate is for clipped or floored outputs, and this is the network without "
            "that step. `export` builds it in."
        )
        return model
    found.note(
        finishes_alike(model, network, altering_parts(c, network)),
        "The model clips or floors its outputs as the certificate says.",
        "The model does not clip or floor its outputs as the certificate says.",
    )
    return network
