"""Preparing, in place, a plain Keras model whose weights are all in `kpb.layers`."""

from collections.abc import Sequence

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import some
from keras_pacbayes.conversion import selection
from keras_pacbayes.conversion.converting import seal
from keras_pacbayes.conversion.requirements import check_model
from keras_pacbayes.conversion.training_signs import (
    adapted_layers,
    is_as_initialised,
    signs_of_training,
)
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.companion import Companion, companion_of
from keras_pacbayes.models.views import as_stochastic
from keras_pacbayes.models.wrapper_use import WrapperUse
from keras_pacbayes.network import graph
from keras_pacbayes.network.outputs import OutputInfo, describe_outputs, made_up_inputs
from keras_pacbayes.network.signature import has_signature
from keras_pacbayes.weights import scales

_CONVERT = "Pass the model through `make_stochastic`"
_FITTED = (keras.layers.BatchNormalization, keras.layers.Normalization)


def adopted(network: keras.Model) -> Companion:
    """Its companion, which the first call adds. The prior is then recorded as untrained."""
    layers, companion = graph.layers_in(network, Stochastic), companion_of(network)
    _check_weights(network, layers)
    if companion is not None:
        _check_same_model(network, layers, companion)
        if companion.record.facts.digests:  # A clone has a companion, but no record yet.
            return companion
    check_model(network)
    _check_untrained(network, layers)
    outputs = _checked_outputs(network)
    if companion is None:
        companion = Companion(outputs)
        keras_private.add_sublayer(layers[0], "companion", companion)
        for layer in layers:
            companion.join(layer)
    choices, is_new = selection.choose_weights(network, None), selection.newness("untrained", False)
    first_scales, _ = selection.choose_scales(choices, None, "absolute", is_new)
    for layer, scale in zip(layers, first_scales, strict=True):
        each = layer.weight_distribution
        each.start_at_prior(scale, scales.optimizer_gain(scale, False, each.learns_scale))
    # Keras's own `fit` records no rows.
    seal(as_stochastic(network), network, Footprint.empty(), "untrained", unseen_training=True)
    return companion


def _check_same_model(
    network: keras.Model, layers: Sequence[Stochastic], companion: Companion
) -> None:
    is_one_team = all(layer.training_state.team == companion.token for layer in layers)
    is_whole = is_one_team and len(layers) == len(companion.distributions)
    if not (is_whole and has_signature(network, companion.record.facts.signature)):
        raise CertificationError(
            "`model` has layers that were given to `PacBayesLoss` before, in a model that "
            "computed something else. Build the whole model from new layers, and then make the "
            f"loss. {_CONVERT} to keep what they have learnt."
        )


def _check_weights(network: keras.Model, layers: Sequence[Stochastic]) -> None:
    weights = graph.weights_of(network)
    if fitted := [part.path for part, own in weights if own and isinstance(part.layer, _FITTED)]:
        raise CertificationError(
            f"The statistics of {some(fitted)} are fitted to data, which the KL would not pay for. "
            f"Use LayerNormalization, GroupNormalization or Rescaling. {_CONVERT} if they are to "
            "stay frozen, and say there where they come from."
        )
    inside = {id(weight) for layer in layers for weight in layer.weights}
    if outside := [part.path for part, own in weights if not inside >= set(map(id, own))]:
        raise CertificationError(
            f"The weights of {some(outside)} are not stochastic, so the KL would not pay for what "
            f"they learn. Wrap them in `kpb.layers.Stochastic`. {_CONVERT} if they are to stay "
            "frozen, and say there where they come from."
        )


def _check_untrained(network: keras.Model, layers: Sequence[Stochastic]) -> None:
    """Stricter than for `prior_source="untrained"`, since here nobody has declared it."""
    signs = signs_of_training(network)
    if adapted := [part.path for part in adapted_layers(network)]:
        signs.append(f"has a vocabulary or bins from outside the constructor in {some(adapted, 3)}")
    used = [
        layer.name
        for layer in layers
        if not is_as_initialised(layer.layer, if_unknown=not layer.training_state.came_built)
    ]
    if used and not signs:
        signs = [f"has weights in {some(used, 3)} that cannot be told to be new"]
    if signs:
        raise CertificationError(
            "Without conversion the prior must be untrained, but the network "
            f"{' and '.join(signs)}. {_CONVERT}, and say there what it has seen. To go on from a "
            "weights file, make the `PacBayesLoss` and compile first, and then load it."
        )


def _checked_outputs(network: keras.Model) -> list[OutputInfo]:
    if (inputs := made_up_inputs(network)) is None:
        raise ValueError("`model` does not say what it takes. Start it with `keras.Input`.")
    use = WrapperUse(network, inputs)
    if problems := use.problems():
        raise CertificationError(problems)
    if len(use.calls) > len(set(use.calls)):
        raise ValueError(
            f"`model` calls a stochastic layer twice, which needs one draw for both. {_CONVERT}."
        )
    if len(outputs := describe_outputs(network, inputs)) > 1:
        raise ValueError(f"Keras would count the KL once for each output of `model`. {_CONVERT}.")
    return outputs
