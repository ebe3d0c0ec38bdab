"""Building into an exported network what its loss assumes: clipped outputs, or floored ones."""

import importlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.guarantees.probing import differ
from keras_pacbayes.losses.binding.model_loss import ScoredOutput
from keras_pacbayes.network import graph, tasks
from keras_pacbayes.network.inputs import takes_other_lengths
from keras_pacbayes.network.outputs import made_up_inputs
from keras_pacbayes.network.reference import run_with
from keras_pacbayes.network.tolerance import rounding_tolerance

NAME_PREFIX = "certified_"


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


def _task_class() -> Any:
    return importlib.import_module("keras_pacbayes.predictors.finished_task").FinishedTask


@keras.saving.register_keras_serializable("keras_pacbayes", "FinishedTask")
class _FinishedTaskLoader:
    """Holds that class's place with Keras, so that importing this library needs no keras-hub."""

    get_config = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        return _task_class().from_config(config)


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
        return not any(differ(np.asarray(a), np.asarray(b), allowed) for a, b in pairs)

    def agrees_when_scaled(factor: float) -> bool:
        outputs = keras.tree.map_structure(lambda leaf: factor * leaf, raw)
        with keras_private.intercept([(network, lambda *_, **__: outputs)]):
            return agrees(outputs)

    # Outputs far out of range show the limits, whatever the network makes of these inputs.
    return agrees(raw) and agrees_when_scaled(1e4) and agrees_when_scaled(-1e4)


def _blank_row(spec: keras.KerasTensor) -> np.ndarray:
    dtype = str if spec.dtype == "string" else spec.dtype
    return np.zeros([size or 1 for size in spec.shape], dtype)


def finish(outputs: Nest, parts: Sequence[ScoredOutput]) -> Nest:
    leaves = keras.tree.flatten(outputs)
    for part in parts:
        scores = keras.ops.cast(leaves[part.position], "float32")
        leaves[part.position] = part.loss.as_deployed(scores, part.from_logits)
    return keras.tree.pack_sequence_as(outputs, leaves)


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
