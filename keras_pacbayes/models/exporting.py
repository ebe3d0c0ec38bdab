"""`export`."""

from dataclasses import replace

import keras

from keras_pacbayes.backend.adapters import base_of
from keras_pacbayes.backend.outputs import SAME_LAYERS, has_signature
from keras_pacbayes.certificates.evidence import (
    IN_KERAS,
    KINDS,
    NETWORK,
    PRIOR,
    Evidence,
    kind_named,
)
from keras_pacbayes.certificates.results import require_result
from keras_pacbayes.data.classes import in_order
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models import plain
from keras_pacbayes.models.exported import Mark, note_export, put_mark
from keras_pacbayes.models.history import network_of, record_of, tries_of
from keras_pacbayes.models.predictors import Fixed, Posterior
from keras_pacbayes.models.record import Record
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic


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
    kind = kind_named(require_result(certificate).predictor)
    if kind.name in KINDS.keys() - IN_KERAS.keys():
        raise ValueError("The certificate is for a model outside Keras. Ship that as it is.")
    if kind is not NETWORK or not isinstance(model, keras.Model):
        model = require_stochastic(model, "export")
    opened = Posterior(model) if isinstance(model, StochasticModel) else Fixed(model)
    predictor = opened.of_kind(kind, certificate.digests) if kind.name in KINDS else None
    if not isinstance(predictor, Fixed):
        raise CertificationError(
            f"This certificate is for the predictor {certificate.predictor!r}, which is not one "
            'fixed network of this model. Certify with `predictor="draw"` or `predictor="mean"`.'
        )
    if problem := plain.preprocessor_problem(certificate, model):
        raise CertificationError(problem)
    network = plain.plain_network(predictor.network, predictor.weights)
    if not plain.has_certified_weights(network, certificate):
        raise CertificationError(
            "`certificate` was issued for other weights than `model` has. Load the model that was "
            "certified, or certify this one."
        )
    if plain.preprocessor_problem(certificate, network):
        raise CertificationError(
            "A copy of the Task's preprocessor differs from the one that was certified. Make a new "
            "one, give all settings to its constructor, and certify again."
        )
    if not has_signature(network, certificate.signature):
        raise CertificationError(
            f"`model` has the certified weights in other layers. {SAME_LAYERS}"
        )
    history, names = opened.history, (*certificate.class_names,)
    put_mark(network, Mark(tries_of(model), history.needs_groups, names != in_order(names)))
    if parts := plain.altering_parts(certificate, base_of(network_of(model))):
        network = plain.finished(
            network, parts, plain.exported_name(certificate), certificate.input_dtypes
        )
    if (record := record_of(model)) and history.is_as_recorded:
        # `fit_and_certify` held its rows out. Other users may have chosen the posterior by theirs.
        if kind is PRIOR or (history.certified_as and history.is_at_its_prior):
            # What the posterior met has no bearing on the prior's network.
            whole, record = record, Record()
            record.prior_rows = whole.prior_rows
            record.facts = replace(whole.facts, unseen_training=False)
        elif not history.is_whole:
            record.facts.unseen_training = True
        note_export(network, record)
    return network
