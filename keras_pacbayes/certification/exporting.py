"""`export`."""

from dataclasses import replace

import keras

from keras_pacbayes.certificates.metrics.result import require_result
from keras_pacbayes.data.reading.class_names import in_order
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.loss_record import recorded_loss
from keras_pacbayes.losses.binding.model_loss import ScoredOutput
from keras_pacbayes.models.any_model import (
    attempts_of,
    candidates_of,
    has_whole_record,
    is_at_its_prior,
    needs_groups,
    network_of,
    record_of,
    require_stochastic,
)
from keras_pacbayes.models.digests import digest, saved_digest, weights_digest
from keras_pacbayes.models.exported import Mark, note_export, put_mark
from keras_pacbayes.models.hub.preprocessor_digest import is_same_preprocessor
from keras_pacbayes.models.record import Record
from keras_pacbayes.network.adapting.adapted import base_of
from keras_pacbayes.network.outputs import output_ranks
from keras_pacbayes.network.signature import SAME_LAYERS, has_signature
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.external import EXTERNAL
from keras_pacbayes.predictors.finishing import NAME_PREFIX, finished
from keras_pacbayes.predictors.fixed import Fixed, PlainNetwork, Prior
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.predictors.plain import plain_network
from keras_pacbayes.proofs.claim import Evidence
from keras_pacbayes.proofs.table import PREDICTORS


def export(model: keras.Model, certificate: Evidence) -> keras.Model:
    """The network that `certificate` covers, as a plain Keras model that needs no part of this.

    On the certified rows, its `predict` has the certificate's measured loss. So it clips its
    outputs for `SquaredError` and `AbsoluteError`, and floors them for `FlooredCrossEntropy`.

    A keras-hub Task comes back as a Task of its own class, with its preprocessor. Those classes
    cannot clip or floor, so for such a loss it is wrapped in a Task of ours, as its `task`.
    Loading that one needs `import keras_pacbayes`.

    Args:
        model: the model as it was when it was certified: stochastic, or plain for `holdout_bound`.
        certificate: from `certify` with `predictor="draw"` or `"mean"`, from `holdout_bound`, or
            any other result for one fixed network.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(500, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> certificate = kpb.certify(model, x, x[:, 0] > 0, predictor="draw")
    >>> type(export(model, certificate)).__name__
    'Sequential'
    """
    kind = PREDICTORS.get(require_result(certificate).predictor)
    if certificate.predictor in EXTERNAL:
        raise ValueError("The certificate is for a model outside Keras. Ship that as it is.")
    if kind is not PlainNetwork or not isinstance(model, keras.Model):
        model = require_stochastic(model, "export")
    predictor = certified_predictor(model, certificate) if kind else None
    if not isinstance(predictor, Fixed):
        raise CertificationError(
            f"This certificate is for the predictor {certificate.predictor!r}, which is not one "
            'fixed network of this model. Certify with `predictor="draw"` or `predictor="mean"`.'
        )
    if problem := preprocessor_problem(certificate, model):
        raise CertificationError(problem)
    network = plain_network(predictor)
    if not has_certified_weights(network, certificate):
        raise CertificationError(
            "`certificate` was issued for other weights than `model` has. Load the model that was "
            "certified, or certify this one."
        )
    if preprocessor_problem(certificate, network):
        raise CertificationError(
            "A copy of the Task's preprocessor differs from the one that was certified. Make a new "
            "one, give all settings to its constructor, and certify again."
        )
    if not has_signature(network, certificate.signature):
        raise CertificationError(
            f"`model` has the certified weights in other layers. {SAME_LAYERS}"
        )
    tries, names = candidates_of(model) * attempts_of(model), (*certificate.class_names,)
    put_mark(network, Mark(tries, needs_groups(model), names != in_order(names)))
    if parts := altering_parts(certificate, base_of(network_of(model))):
        network = finished(network, parts, exported_name(certificate), certificate.input_dtypes)
    if (record := record_of(model)) and has_whole_record(model):
        # `fit_and_certify` held its rows out. Other users may have chosen the posterior by theirs.
        is_prior = kind is Prior or (record.facts.predictor and is_at_its_prior(model))
        note_export(network, _of_the_prior(record) if is_prior else record)
    return network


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


def _of_the_prior(record: Record) -> Record:
    """What the posterior met has no bearing on the prior's network."""
    own = Record()
    own.prior_rows = record.prior_rows
    own.facts = replace(record.facts, unseen_training=False)
    return own


def certified_predictor(model: keras.Model, certificate: Evidence) -> Predictor:
    """A plain model stands for itself, whichever predictor it was exported from."""
    return predictor_of(model, PREDICTORS[certificate.predictor], certificate.digests)
