"""`export`."""

import keras

from keras_pacbayes.certification.certificate import Certificate, require_certificate
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.exact_draws import exact_draw
from keras_pacbayes.models.plain import Fixed, fixed_at, plain_network
from keras_pacbayes.models.record import EXPORTED, Record, weights_digest
from keras_pacbayes.models.signature import SAME_LAYERS, has_signature
from keras_pacbayes.models.stochastic_model import StochasticModel, require_stochastic

FIXED_PREDICTORS = ("draw", "mean", "prior")


def export(model: StochasticModel, certificate: Certificate) -> keras.Model:
    """The network that `certificate` covers, as a plain Keras model that needs no part of this.

    Args:
        model: the stochastic model, as it was when it was certified.
        certificate: from `certify` with `predictor="draw"` or `"mean"`, or from `holdout_bound`.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certificate = kpb.certify(model, x, x[:, 0] > 0, predictor="draw")
    >>> type(export(model, certificate)).__name__
    'Sequential'
    """
    model = require_stochastic(model, "export")
    if require_certificate(certificate).predictor not in FIXED_PREDICTORS:
        raise CertificationError(
            f"This certificate is for the predictor {certificate.predictor!r}, which is not one "
            'fixed network of this model. Certify with `predictor="draw"` or `predictor="mean"`.'
        )
    network = plain_network(fixed_predictor(model, certificate.predictor, certificate))
    if weights_digest(network) != certificate.digests.get("network"):
        raise CertificationError(
            "`certificate` was issued for other weights than `model` has. Load the model that was "
            "certified, or certify this one."
        )
    if not has_signature(Fixed(network), certificate.signature):
        raise CertificationError(
            f"`model` has the certified weights in other layers. {SAME_LAYERS}"
        )
    EXPORTED[network] = model.record
    if certificate.predictor == "prior":
        EXPORTED[network] = Record()
        EXPORTED[network].prior_rows = model.record.prior_rows
    return network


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
