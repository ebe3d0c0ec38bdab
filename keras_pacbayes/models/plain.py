"""Ordinary Keras models made of a predictor, and whether one is that of a result."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._files import digest
from keras_pacbayes._text import some
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import graph, keras_private, tasks
from keras_pacbayes.backend.copying import assign_to_copy, faithful_copy
from keras_pacbayes.backend.inputs import takes_other_lengths
from keras_pacbayes.backend.outputs import (
    SAME_LAYERS,
    made_up_inputs,
    output_ranks,
    rounding_tolerance,
)
from keras_pacbayes.backend.reference import Assignments, run_with
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.certificates.evidence import Evidence
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.probing import differ
from keras_pacbayes.losses.model_loss import ScoredOutput
from keras_pacbayes.losses.resolving import recorded_loss
from keras_pacbayes.models.digests import is_same_preprocessor, saved_digest, weights_digest
from keras_pacbayes.models.history import network_of
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.stochastic_model import StochasticModel

NAME_PREFIX = "certified_"


def plain_network(network: keras.Model, weights: Assignments) -> keras.Model:
    """A copy that holds the weights itself, and nothing of this library."""
    copy = faithful_copy(network, made_up_inputs(network))
    assign_to_copy(network, copy, weights)
    learnt = {id(variable) for variable, _ in weights}
    for (part, own), (_, copied) in zip(*map(graph.weights_of, (network, copy)), strict=True):
        parameters = learnt & set(map(id, graph.parameters_among(part.layer, own)))
        for original, weight in zip(own, copied, strict=True):
            weight.trainable |= id(original) in parameters
    wrappers = graph.layers_of(copy, Stochastic)
    if wrappers and all(part.in_graph for part in wrappers):
        copy = keras.models.clone_model(copy, clone_function=_unwrapped, recursive=True)
    if left := [part.path for part in graph.layers_of(copy, Stochastic)]:
        raise ValueError(
            f"{some(left)} from `kpb.layers` cannot be taken out of a subclassed model. Build the "
            "model from plain Keras layers, and let `make_stochastic` convert them."
        )
    return copy


def finished(
    network: keras.Model, parts: Sequence[ScoredOutput], name: str, dtypes: Sequence[str]
) -> keras.Model:
    """A model around `network`, of Keras's own operations, with the outputs that were scored.

    `dtypes` are those of the inputs, which a subclassed model does not know.
    """
    if tasks.preprocessor_of(network) is not None:
        return _task_class()(network, parts, name)
    inputs = _symbolic_inputs(network, dtypes)
    outputs = finish(network(inputs), parts)
    names = list(getattr(network, "output_names", None) or ())
    if isinstance(outputs, list | tuple) and len(set(names)) == len(outputs):
        pairs = zip(names, outputs, strict=True)
        outputs = type(outputs)(keras.layers.Identity(name=name)(each) for name, each in pairs)
    return keras.Model(inputs, outputs, name=name)


def inside_of(model: keras.Model) -> keras.Model | None:
    """The network that `finished` made this model around, if it did."""
    return graph.only_submodel(model) if model.name.startswith(NAME_PREFIX) else None


def finishes_alike(
    model: keras.Model,
    network: keras.Model,
    parts: Sequence[ScoredOutput],
    inputs: Nest | None = None,
) -> bool:
    """Whether `model` does to the outputs of `network`, inside it, what `finished` would."""
    if inputs is None and (inputs := made_up_inputs(model)) is None:
        inputs = keras.tree.map_structure(_blank_row, keras_private.graph_inputs(model))
    tensors, allowed = to_tensors(inputs), rounding_tolerance(model)
    raw = run_with(network, [], tensors).outputs

    def agrees(outputs: Nest) -> bool:
        found = run_with(model, [], tensors).outputs
        pairs = zip(*map(keras.tree.flatten, (found, finish(outputs, parts))), strict=True)
        return not any(differ(as_array(a), as_array(b), allowed) for a, b in pairs)

    def agrees_when_scaled(factor: float) -> bool:
        outputs = keras.tree.map_structure(lambda leaf: factor * leaf, raw)
        with keras_private.intercept([(network, lambda *_, **__: outputs)]):
            return agrees(outputs)

    # Outputs far out of range show the limits, whatever the network makes of these inputs.
    return agrees(raw) and agrees_when_scaled(1e4) and agrees_when_scaled(-1e4)


def finish(outputs: Nest, parts: Sequence[ScoredOutput]) -> Nest:
    leaves = keras.tree.flatten(outputs)
    for part in parts:
        scores = keras.ops.cast(leaves[part.position], "float32")
        leaves[part.position] = part.loss.as_deployed(scores, part.from_logits)
    return keras.tree.pack_sequence_as(outputs, leaves)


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


def altering_parts(certificate: Evidence, network: keras.Model) -> list[ScoredOutput]:
    """The certificate's losses that clip or floor an output of `network`."""
    if not _alters_outputs(certificate):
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


def check_last_step(c: Evidence, model: keras.Model, found: Verification) -> keras.Model:
    """Returns the model that was measured, without what `export` put around it."""
    if isinstance(model, StochasticModel) or not _alters_outputs(c):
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


def _unwrapped(layer: keras.Layer) -> keras.Layer:
    if not isinstance(layer, Stochastic):
        return layer
    layer.layer.name = layer.name
    return layer.layer


def _task_class() -> Any:
    from keras_pacbayes.models.finished_task import FinishedTask  # It imports keras-hub.

    return FinishedTask


@keras.saving.register_keras_serializable("keras_pacbayes", "FinishedTask")
class _FinishedTaskLoader:
    """Holds that class's place with Keras, so that importing this library needs no keras-hub."""

    get_config = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        return _task_class().from_config(config)


def _blank_row(spec: keras.KerasTensor) -> np.ndarray:
    dtype = str if spec.dtype == "string" else spec.dtype
    return np.zeros([size or 1 for size in spec.shape], dtype)


def _symbolic_inputs(network: keras.Model, dtypes: Sequence[str]) -> Nest:
    declared, rows = keras_private.graph_inputs(network), made_up_inputs(network, dtypes)
    if declared is None and rows is None:
        raise ValueError(
            f"The outputs of {network.name!r} must be clipped or floored, and it does not say what "
            "inputs it takes. Wrap it as `keras.Model(inputs, net(inputs))` before converting it."
        )
    # A model that took its shapes from its first call may take other lengths as well.
    axes = range(1, max(np.ndim(leaf) for leaf in keras.tree.flatten(rows)))
    open_axes = {axis for axis in axes if takes_other_lengths(network, rows, axis)}

    def like(spec: keras.KerasTensor) -> keras.KerasTensor:
        shape = [None if axis in open_axes else size for axis, size in enumerate(spec.shape)]
        name = getattr(spec, "name", None)
        is_text = getattr(spec.dtype, "kind", None) == "U"
        return keras.Input(shape[1:], dtype="string" if is_text else spec.dtype, name=name)

    return keras.tree.map_structure(like, rows if declared is None else declared)


def _alters_outputs(certificate: Evidence) -> bool:
    return any(loss.alters_outputs for loss in recorded_loss(certificate.loss_config)[0].values())
