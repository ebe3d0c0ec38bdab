"""A network's outputs: their kind, their rounding, and a signature that tells networks apart."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import graph, keras_private
from keras_pacbayes.backend.adapters import base_of
from keras_pacbayes.backend.reference import Assignments, run_with
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.guarantees.probing import FLOAT32_TOLERANCE, HALF_TOLERANCE

_UNKNOWN_LENGTH = 32
_ROWS = 4
_VALUES = 24
_WITHOUT_LOGITS = re.compile(
    r"binary(focal)?crossentropy|bce|mean.*error|mse|mae|mape|msle|huber|logcosh|poisson|dice"
)

SAME_LAYERS = "Build it exactly as before, or load its `.keras` file."


def rounding_tolerance(network: keras.Layer) -> float:
    lower = {layer.compute_dtype for layer in graph.layers_in(network)} - {"float32", "float64"}
    return HALF_TOLERANCE if any(map(keras.backend.is_float_dtype, lower)) else FLOAT32_TOLERANCE


class OutputInfo(NamedTuple):
    """One output of a network.

    Attributes:
        from_logits: None where the probe could not tell.
        other_loss: the name of its compiled loss, if that is one of Keras's and takes no logits.
    """

    name: str
    from_logits: bool | None
    other_loss: str | None = None


def made_up_inputs(network: keras.Model, dtypes: Sequence[str] = ()) -> Nest | None:
    """A few rows that the network accepts, or None if none can be made without real data.

    `dtypes` are for a subclassed model, which does not know its own.
    """
    # Stored signatures rely on these. NumPy keeps a bit generator's stream, but not a sampler's.
    network, bits = base_of(network), np.random.PCG64(0)

    def rows(shape: tuple[Any, ...], dtype: str = "float32") -> np.ndarray:
        full = (_ROWS, *(size or _UNKNOWN_LENGTH for size in shape[1:]))
        # As token ids these are all 1, which is neither padding nor out of range.
        values = 1 + 0.99 * ((bits.random_raw(full) >> np.uint64(11)) * 2.0**-53)
        return values.astype(str if dtype == "string" else dtype)

    symbolic = keras_private.graph_inputs(network)
    # Any failure means only that these rows do not suit the network.
    with contextlib.suppress(Exception):
        if symbolic is None:
            kinds, shapes = iter(dtypes), keras_private.input_shapes(network)
            inputs = keras.tree.map_shape_structure(
                lambda s: rows(s, next(kinds, "float32")), shapes
            )
        else:
            inputs = keras.tree.map_structure(lambda t: rows(t.shape, t.dtype), symbolic)
        run_with(network, [], to_tensors(inputs))
        return inputs
    return None


def describe_outputs(network: keras.Model, inputs: Nest, compiled: Any = None) -> list[OutputInfo]:
    """Outputs are probabilities if they stay in [0, 1] even when the biases are made huge.

    Unlike a look at the last layer, this also works for subclassed models and `Lambda` layers.
    `compiled` is the loss that the network was trained on, in any form that `compile` takes.
    """
    tensors = to_tensors(inputs)
    outputs = run_with(network, [], tensors).outputs
    generator = np.random.default_rng(0)
    # A weight that starts at zero could hold the outputs at zero too.
    biases = [
        (weight, generator.normal(0, 30, weight.shape).astype(np.float32))
        for located, weights in graph.weights_of(network)
        for weight in graph.parameters_among(located.layer, weights)
        if weight.name.endswith(("bias", "beta")) or not weight.numpy().any()
    ]
    trials = [outputs]
    for sign in (1, -1):
        trials.append(run_with(network, [(w, sign * v) for w, v in biases], tensors).outputs)
        louder = keras.tree.map_structure(
            lambda a, factor=100 * sign: a * factor if a.dtype.kind == "f" else a, inputs
        )
        with contextlib.suppress(Exception):  # Floats that are token ids go out of range.
            trials.append(run_with(network, [], to_tensors(louder)).outputs)
    per_output = zip(*map(keras.tree.flatten, trials), strict=True)
    named = zip(_names(network, outputs), per_output, strict=True)
    return [
        OutputInfo(name, _are_logits(values), _loss_without_logits(compiled, place, name))
        for place, (name, values) in enumerate(named)
    ]


def output_ranks(network: keras.Model, dtypes: Sequence[str] = ()) -> dict[str, int]:
    """By name, in flat order. Empty where that cannot be told without real inputs."""
    network = base_of(network)
    outputs = keras_private.graph_outputs(network)
    if outputs is None and (inputs := made_up_inputs(network, dtypes)) is not None:
        outputs = run_with(network, [], to_tensors(inputs)).outputs
    if outputs is None:
        return {}
    ranks = (len(leaf.shape) for leaf in keras.tree.flatten(outputs))
    return dict(zip(_names(network, outputs), ranks, strict=True))


def signature(network: keras.Model, weights: Assignments = ()) -> list[float]:
    """A few outputs on made-up inputs, which tell apart networks that have the same weights.

    A digest of the layers' configs would change with Keras's version, and void stored files.
    It is empty for a network that takes no made-up inputs, or is random in inference mode.
    """
    inputs = made_up_inputs(network)
    written: list[keras.Variable] = []
    if inputs is None:
        return []
    result = run_with(network, weights, to_tensors(inputs), on_write=written.append)
    values = [value for leaf in keras.tree.flatten(result.outputs) for value in sampled(leaf)]
    return [] if written else [float(f"{value:.6g}") for value in values]


def sampled(output: Tensor, count: int = _VALUES) -> list[float]:
    """Evenly spaced entries."""
    flat = np.nan_to_num(as_array(output, np.float32).ravel()).astype(np.float64)
    if flat.min() >= 0 and flat.max() <= 1:  # Confident probabilities hide their logits.
        flat = np.log(np.maximum(flat, 1e-20))
    return flat[np.unique(np.linspace(0, len(flat) - 1, count).astype(int))].tolist()


def has_signature(network: keras.Model, recorded: list[float]) -> bool:
    """True where none was recorded."""
    return not recorded or same_signature(network, signature(network), recorded)


def same_signature(network: keras.Model, found: list[float], recorded: list[float]) -> bool:
    if not recorded or len(found) != len(recorded):
        return not recorded
    tolerance = rounding_tolerance(network)
    return bool(np.abs(np.subtract(found, recorded)).max() <= tolerance * np.abs(recorded).max())


def _are_logits(trials: tuple[Any, ...]) -> bool | None:
    values = np.concatenate([as_array(trial, np.float32).ravel() for trial in trials])
    values = values[np.isfinite(values)]
    if not values.any():
        return None
    return bool(values.min() < 0 or values.max() > 1.001)


def _loss_without_logits(loss: Any, position: int, output: str) -> str | None:
    if isinstance(loss, dict) and "class_name" not in loss:
        loss = loss.get(output)
    elif isinstance(loss, list | tuple):
        loss = loss[position] if position < len(loss) else None
    if isinstance(loss, dict):  # As a file holds it. A function's config is its name.
        config = loss.get("config")
        name = config if isinstance(config, str) else loss.get("class_name", "")
        takes_logits = isinstance(config, dict) and config.get("from_logits", False)
    else:
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        takes_logits = getattr(loss, "from_logits", False)
    is_known = _WITHOUT_LOGITS.fullmatch(name.replace("_", "").lower())
    return name if is_known and not takes_logits else None


def _names(network: keras.Model, outputs: Nest) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(outputs, dict):
        return ["/".join(map(str, path)) for path in paths]
    declared = list(getattr(network, "output_names", None) or ())
    if len(set(declared)) == len(paths):
        return declared
    return [f"output_{position}" for position in range(len(paths))]
