"""Building into an exported network what its loss assumes: clipped outputs, or floored ones."""

import contextlib
from collections.abc import Sequence

import keras
import numpy as np

from keras_pacbayes import _backend, _internals
from keras_pacbayes._typing import Nest
from keras_pacbayes.layers.sharding import run_with
from keras_pacbayes.losses.model_loss import Part
from keras_pacbayes.models import tolerance
from keras_pacbayes.models.outputs import made_up_inputs


def finished(network: keras.Model, parts: Sequence[Part], name: str) -> keras.Model:
    """A model around `network`, of Keras's own operations, with the outputs that were scored."""
    inputs = _symbolic_inputs(network)
    return keras.Model(inputs, _finish(network(inputs), parts), name=name)


def finishes_alike(model: keras.Model, network: keras.Model, parts: Sequence[Part]) -> bool:
    """Whether `model` does to the outputs of `network`, inside it, what `finished` would."""
    if (inputs := made_up_inputs(model)) is None:
        inputs = keras.tree.map_structure(_blank_row, _internals.graph_inputs(model))
    tensors, allowed = _backend.to_tensors(inputs), tolerance.rounding_tolerance(model)
    raw = run_with(network, [], tensors).outputs

    def agrees(outputs: Nest) -> bool:
        with _internals.intercept([(network, lambda *_, **__: outputs)]):
            found = run_with(model, [], tensors).outputs
        pairs = zip(*map(keras.tree.flatten, (found, _finish(outputs, parts))), strict=True)
        return not any(tolerance.differ(np.asarray(a), np.asarray(b), allowed) for a, b in pairs)

    def scaled(factor: float) -> Nest:
        return keras.tree.map_structure(lambda leaf: factor * leaf, raw)

    # Outputs far out of range show the limits, whatever the network makes of these inputs.
    return all(agrees(scaled(factor)) for factor in (1, 1e4, -1e4))


def _blank_row(spec: keras.KerasTensor) -> np.ndarray:
    return np.zeros(
        [size or 1 for size in spec.shape], str if spec.dtype == "string" else spec.dtype
    )


def _finish(outputs: Nest, parts: Sequence[Part]) -> Nest:
    leaves = keras.tree.flatten(outputs)
    for part in parts:
        scores = keras.ops.cast(leaves[part.position], "float32")
        leaves[part.position] = part.loss.as_deployed(scores, part.from_logits)
    return keras.tree.pack_sequence_as(outputs, leaves)


def _symbolic_inputs(network: keras.Model) -> Nest:
    if (symbolic := _internals.graph_inputs(network)) is not None:
        return keras.tree.map_structure(
            lambda each: keras.Input(
                batch_shape=each.shape, dtype=each.dtype, sparse=each.sparse, name=each.name
            ),
            symbolic,
        )
    if (rows := made_up_inputs(network)) is None:
        raise ValueError(
            f"The outputs of {network.name!r} must be clipped or floored, and it does not say what "
            "inputs it takes. Wrap it as `keras.Model(inputs, net(inputs))` before converting it."
        )
    is_open = _takes_other_lengths(network, rows)
    return keras.tree.map_structure(
        lambda leaf: keras.Input((None, *leaf.shape[2:]) if is_open else leaf.shape[1:]), rows
    )


def _takes_other_lengths(network: keras.Model, rows: Nest) -> bool:
    with contextlib.suppress(Exception):  # Each back end has its own type for a bad shape.
        longer = keras.tree.map_structure(lambda leaf: np.concatenate([leaf, leaf], 1), rows)
        run_with(network, [], _backend.to_tensors(longer))
        return True
    return False
