"""`export`."""

import keras

from keras_pacbayes.certification.certificate import Certificate, require_certificate
from keras_pacbayes.certification.loss_record import recorded_loss
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.model_loss import Part
from keras_pacbayes.models.adapted import base_of
from keras_pacbayes.models.conversion import reject_preprocessor
from keras_pacbayes.models.exact_draws import exact_draw
from keras_pacbayes.models.finishing import NAME_PREFIX, finished
from keras_pacbayes.models.outputs import output_ranks
from keras_pacbayes.models.plain import Fixed, fixed_at, plain_network
from keras_pacbayes.models.record import Record, digest, note_export, weights_digest
from keras_pacbayes.models.signature import SAME_LAYERS, has_signature
from keras_pacbayes.models.stochastic_model import (
    StochasticModel,
    network_of,
    record_of,
    require_stochastic,
)

FIXED_PREDICTORS = ("draw", "mean", "prior", "network")


def export(model: keras.Model, certificate: Certificate) -> keras.Model:
    """The network that `certificate` covers, as a plain Keras model that needs no part of this.

    On the certified rows, its `predict` has the certificate's measured loss. So it clips its
    outputs for `SquaredError` and `AbsoluteError`, and floors them for `FlooredCrossEntropy`.

    Args:
        model: the model as it was when it was certified: stochastic, or plain for `holdout_bound`.
        certificate: from `certify` with `predictor="draw"` or `"mean"`, or from `holdout_bound`.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certificate = kpb.certify(model, x, x[:, 0] > 0, predictor="draw")
    >>> type(export(model, certificate)).__name__
    'Sequential'
    """
    predictor = require_certificate(certificate).predictor
    if predictor != "network" or not isinstance(model, keras.Model):
        model = require_stochastic(model, "export")
    if predictor not in FIXED_PREDICTORS:
        raise CertificationError(
            f"This certificate is for the predictor {predictor!r}, which is not one fixed network "
            'of this model. Certify with `predictor="draw"` or `predictor="mean"`.'
        )
    reject_preprocessor(base_of(network_of(model)))
    network = plain_network(fixed_predictor(model, predictor, certificate))
    if not has_certified_weights(network, certificate):
        raise CertificationError(
            "`certificate` was issued for other weights than `model` has. Load the model that was "
            "certified, or certify this one."
        )
    if not has_signature(Fixed(network), certificate.signature):
        raise CertificationError(
            f"`model` has the certified weights in other layers. {SAME_LAYERS}"
        )
    if parts := altering_parts(certificate, base_of(network_of(model))):
        network = finished(network, parts, exported_name(certificate), certificate.input_dtypes)
    if record := record_of(model):
        note_export(network, _of_the_prior(record) if predictor == "prior" else record)
    return network


def has_certified_weights(network: keras.Model, certificate: Certificate) -> bool:
    return weights_digest(network) in map(certificate.digests.get, ("network", "saved_network"))


def alters_outputs(certificate: Certificate) -> bool:
    losses, _ = recorded_loss(certificate.loss_config)
    return any(loss.alters_outputs for loss in losses.values())


def altering_parts(certificate: Certificate, network: keras.Model) -> list[Part]:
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
        Part(names.index(name), name, flags[name], loss)
        for name, loss in losses.items()
        if loss.alters_outputs
    ]


def exported_name(certificate: Certificate) -> str:
    """Tells a model that `export` wrapped for this certificate from one that was certified so."""
    return f"{NAME_PREFIX}{digest([certificate.digests.get('data', '')])[:8]}"


def _of_the_prior(record: Record) -> Record:
    """What the posterior met has no bearing on the prior's network."""
    own = Record()
    own.prior_rows, own.facts.candidates = record.prior_rows, record.facts.candidates
    return own


def fixed_predictor(
    model: keras.Model, predictor: str, certificate: Certificate | None = None
) -> Fixed:
    """A plain model itself, a certificate's draw, the mean, or for any other the prior's centre."""
    if not isinstance(model, StochasticModel):
        return Fixed(model)
    if certificate and predictor == "draw":
        return fixed_at(model, exact_draw(model, certificate_seed(certificate)).values)
    means = model.means() if predictor == "mean" else [c.value for c in model.centres()]
    return fixed_at(model, means)


def certificate_seed(certificate: Certificate) -> int:
    try:
        return abs(int(certificate.digests["draw_seed"], 16))
    except (KeyError, ValueError):
        raise ValueError("The certificate has no valid `draw_seed`. Issue it again.") from None
