"""What a network must be, and be declared to be, to become a prior."""

from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support import validate
from keras_pacbayes._support.text import some
from keras_pacbayes.conversion import training_signs
from keras_pacbayes.conversion.vocabularies import unexplained_entries
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph, tasks

_IF_FROM_ELSEWHERE = (
    "give `fit_and_certify` a layer that is not adapted yet. If it comes from other data "
    "altogether, as in a downloaded model, declare that with `held_out=True`."
)


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`model` must be a Keras 3 model. Wrap a single layer in `keras.Sequential`. "
            f"Received: an object of type {type(model).__name__}"
        )
    if graph.layers_in(model, StochasticModel):
        raise ValueError("`model` has been through `make_stochastic` already. Use it as it is.")
    if not model.built or not model.weights:
        raise ValueError(
            "`model` has no weights. Start it with `keras.Input`, or call it once on a batch."
        )
    check_preprocessor(model)
    reject_unadapted(model)
    parts = graph.layers_of(model)
    if float8 := [
        p.path for p in parts if p.layer.weights and p.layer.quantization_mode == "float8"
    ]:
        raise ValueError(
            f"{some(float8)} computes in float8, whose scales Keras fits to the training rows "
            "outside the posterior. Use float32 or a mixed policy, or bound the model as it is "
            "with `holdout_bound`."
        )
    if stateful := [part.path for part in parts if getattr(part.layer, "stateful", None) is True]:
        raise CertificationError(
            f"{some(stateful)} carries state from batch to batch, so examples are not scored "
            "independently. Remove `stateful=True`, and make each whole sequence one example."
        )
    if broken := non_finite_weights(model):
        raise ValueError(
            f"`model` has NaN or infinite weights in {some(broken)}. Train it again with a lower "
            "learning rate, or load an earlier checkpoint."
        )


def non_finite_weights(network: keras.Layer) -> list[str]:
    return [
        f"{part.path}/{weight.name}"
        for part, weights in graph.weights_of(network)
        for weight in weights
        if keras.backend.is_float_dtype(weight.dtype) and not np.isfinite(weight.numpy()).all()
    ]


def check_preprocessor(network: keras.Model) -> None:
    """A Task's preprocessor runs outside its network, so no draw or gradient reaches it."""
    if (preprocessor := tasks.preprocessor_of(network)) is None:
        return
    if not isinstance(preprocessor, keras.Layer):
        raise ValueError(
            f"The preprocessor of {network.name!r} is no Keras layer, so it cannot be saved or "
            "identified. Make it one, or apply it yourself and set `preprocessor` to None."
        )
    if any(keras_private.own_parameters(part.layer) for part in graph.layers_of(preprocessor)):
        raise ValueError(
            f"The preprocessor of {network.name!r} has trainable weights, which `fit` does not "
            "reach. Move those layers into the backbone."
        )


def reject_unadapted(network: keras.Model) -> None:
    if empty := [p.path for p in graph.layers_of(network) if training_signs.is_unadapted(p.layer)]:
        raise CertificationError(
            f"{some(empty)} is not adapted, so it has no vocabulary or bins. Give them to its "
            "constructor, or call its `adapt` on rows that you will not certify and declare those: "
            "as `prior_data=` for a prior, or as `trained_on=` for a plain model. "
            "`fit_and_certify` adapts it for you, if it splits the rows."
        )


def checked_declaration(
    model: keras.Model, prior_data: Any, prior_source: str | None, held_out: bool
) -> list[str]:
    """Returns the adapted layers for which there is only the word of `held_out`."""
    if not isinstance(held_out, bool | np.bool_):
        raise ValueError(f"`held_out` must be True or False. Received: held_out={held_out!r}")
    _check_source(model, prior_data, prior_source)
    adapted = training_signs.adapted_layers(model)
    paths = [part.path for part in adapted]
    if held_out or not adapted:
        return paths
    if prior_data is None:
        raise CertificationError(
            f"The network has a vocabulary, bins or a scaler in {some(paths, 3)} that was adapted "
            "on unknown rows. If any of those is certified, the bound can be false. Pass them as "
            f"`prior_data=` and certify others, or {_IF_FROM_ELSEWHERE}"
        )
    is_own_split = isinstance(prior_data, Rows)
    if not is_own_split and (found := unexplained_entries(model, adapted, prior_data)):
        raise CertificationError(
            [
                f"The vocabulary of {path!r} has {some(entries, 3)}, which no row of `prior_data` "
                "has, so it was adapted on other rows too. If any of those is certified, the bound "
                f"can be false. Adapt it on `prior_data` alone, or {_IF_FROM_ELSEWHERE}"
                for path, entries in found.items()
            ]
        )
    return []


def _check_source(model: keras.Model, prior_data: Any, prior_source: str | None) -> None:
    if prior_source is None:
        if prior_data is None:
            raise CertificationError(
                "Say what the network has seen, since the prior must not depend on the rows to be "
                "certified: pass `prior_data=` with every row that shaped it, or "
                '`prior_source="untrained"` or `prior_source="pretrained"`.'
            )
        return
    validate.choice("prior_source", prior_source, ("untrained", "pretrained"))
    if prior_source == "untrained":
        if prior_data is not None:
            raise ValueError(
                '`prior_source="untrained"` contradicts `prior_data`. Pass only the true one.'
            )
        if signs := training_signs.signs_of_training(model):
            raise CertificationError(
                f'`prior_source="untrained"` was declared, but the network {" and ".join(signs)}. '
                + training_signs.REMEDY
            )
