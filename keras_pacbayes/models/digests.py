"""Digests of weights and of a Task's preprocessor, which stored files rely on."""

import contextlib
import hashlib
import inspect
import json
import string
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_pacbayes._files import digest
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import copying, graph, keras_private, tasks
from keras_pacbayes.backend.adapters import Adapter, HeadUpdate, base_of
from keras_pacbayes.backend.graph import Located
from keras_pacbayes.backend.reference import Assignments
from keras_pacbayes.backend.tensors import as_array
from keras_pacbayes.models.distribution import NoiseStream, WeightDistribution
from keras_pacbayes.models.record import BoundState

# These say nothing of what a preprocessor computes, or differ once it has run or been saved.
_NOT_SETTINGS = {
    *("name", "trainable", "config_file", "build_input_shape"),
    *("vocabulary", "vocabulary_size", "proto"),
}

_SHORT_TEXT = "A made-up Text, of 7 words."
_LONG_TEXT = " ".join(string.ascii_lowercase * 40)
_COLOURS = np.array([[201, 97, 31], [13, 151, 239]], np.float32)
_IMAGE_SIZE = 32


def weights_digest(network: keras.Model, substituted: Assignments = ()) -> str:
    """Identifies a plain network, or the one that results from other values for some weights."""
    return digest([value for _, value in frozen_digests(network, (), substituted)])


def saved_digest(network: keras.Model, substituted: Assignments = ()) -> str:
    """`weights_digest` after saving and loading. It differs only with Keras's own LoRA."""
    return weights_digest(network, copying.as_saved(network, substituted))


def network_weights(network: keras.Model) -> list[tuple[Located, list[keras.Variable]]]:
    """`weights_of`, without what `kpb.layers` keep inside a network to train it."""
    ours = WeightDistribution | NoiseStream | BoundState
    return [pair for pair in graph.weights_of(network) if not isinstance(pair[0].layer, ours)]


def frozen_digests(
    network: keras.Model, distributions: Sequence[WeightDistribution], substituted: Assignments = ()
) -> list[tuple[str, str]]:
    """The path and digest of everything that must not depend on the bound's rows."""
    values = {id(variable): value for variable, value in substituted}
    found = []
    for located, weights in network_weights(network):
        named = ((f"{located.path}/{w.name}", values.get(id(w), w)) for w in weights)
        found += [(path, digest([as_array(value)])) for path, value in named if value is not None]
        if isinstance(located.layer, Adapter):
            found.append((f"{located.path}/factor", digest([np.array(located.layer.factor)])))
        if isinstance(located.layer, HeadUpdate):
            found.append((f"{located.path}/centre", digest([located.layer.centre])))
        if graph.is_lookup(located.layer):
            words = json.dumps([str(word) for word in located.layer.get_vocabulary()])
            found.append((f"{located.path}/vocabulary", digest([words])))
        if isinstance(located.layer, keras.layers.Discretization):
            edges = np.array(located.layer.bin_boundaries or (), np.float32)
            found.append((f"{located.path}/bin_boundaries", digest([edges])))
    for each in distributions:
        scales = np.array([each.initial_scale, *each.scale_grid])
        prior: list[np.ndarray | str] = [each.family_name, scales, *each.prior_shape()]
        found.append((f"{each.layer_path}/prior_scale", digest(prior)))
    return found


def preprocessor_digest(network: keras.Model) -> str:
    """Empty if there is no preprocessor."""
    preprocessor = tasks.preprocessor_of(network)
    return "" if preprocessor is None else digest_for(preprocessor, network)


def certified_digest(network: keras.Model) -> str:
    """As a certificate has it. That of a Task without a preprocessor says so."""
    is_task = graph.is_from_keras_hub(base_of(network), "Task")
    return preprocessor_digest(network) or (digest([]) if is_task else "")


def is_same_preprocessor(digests: Mapping[str, str], network: keras.Model) -> bool:
    """`digests` are a certificate's. One of format 1 has no such entry, and covers none."""
    if "preprocessor" in digests:
        return digests["preprocessor"] == certified_digest(network)
    return tasks.preprocessor_of(network) is None


def with_preprocessor(weights: str, network: keras.Model) -> str:
    """Joins a digest of weights with that of the preprocessor, if there is one."""
    preprocessor = preprocessor_digest(network)
    return digest([weights, preprocessor]) if preprocessor else weights


def digest_for(preprocessor: keras.Layer, network: keras.Model) -> str:
    """Of its settings and vocabularies, and of its outputs, which also show users' code."""
    outputs, again = (_trial_outputs(preprocessor, network) for _ in range(2))
    parts = [outputs if outputs == again else "random"]
    for layer in graph.layers_in(preprocessor):
        parts += [type(layer).__name__, json.dumps(_settings(layer), sort_keys=True)]
        if graph.is_from_keras_hub(layer, "Tokenizer"):
            parts += _assets(layer)
    return digest(parts)


def _trial_outputs(preprocessor: keras.Layer, network: keras.Model) -> str:
    # Calling a Sequential would fix the shape that it takes.
    steps = preprocessor.layers if isinstance(preprocessor, keras.Sequential) else [preprocessor]
    found: list[Any] = []
    for rows in _made_up_rows(network):
        with contextlib.suppress(Exception):  # It need not take pairs, or these rows at all.
            for step in steps:
                rows = tasks.run_preprocessor(step, rows)
            found += map(_coarse, keras.tree.flatten(rows))
    return json.dumps(found)


def _made_up_rows(network: keras.Model) -> list[Nest]:
    first = keras.tree.flatten(keras_private.graph_inputs(base_of(network)))[0]
    if len(getattr(first, "shape", ())) != 4:
        texts = [_SHORT_TEXT, _LONG_TEXT]
        return [texts, (texts, [_LONG_TEXT, _LONG_TEXT])]
    # Back ends resize a plain colour alike.
    height, width, channels = (size or _IMAGE_SIZE for size in first.shape[1:])
    colours = _COLOURS[:, np.arange(channels) % 3]
    return [np.tile(colours[:, None, None], (1, height, width, 1))]


def _coarse(output: Any) -> list[Any]:
    """Tokens as they are. Of floats, the means by row and channel, rounded to hide noise."""
    values = as_array(output)
    if values.dtype.kind in "biu":
        return values.astype(np.int64).tolist()
    means = values.astype(np.float64).reshape(len(values), -1, values.shape[-1]).mean(axis=1)
    return [f"{round(mean, 4) + 0.0:.2g}" for mean in means.ravel()]


def _settings(layer: keras.Layer) -> dict[str, Any]:
    """Without defaults, so that an argument which a later keras-hub adds changes nothing."""
    defaults = {
        name: argument.default
        for kind in reversed(type(layer).__mro__)
        if "__init__" in vars(kind)
        for name, argument in inspect.signature(vars(kind)["__init__"]).parameters.items()
    }
    found = {"dtype": layer.compute_dtype}
    for name, value in layer.get_config().items():
        text = _as_text(value)
        is_object = '"class_name"' in text  # A layer has its own turn, and code shows in outputs.
        is_default = name in defaults and text == _as_text(defaults[name])
        if not (name in _NOT_SETTINGS or name in found or is_object or is_default):
            found[name] = text
    return found


def _as_text(setting: Any) -> str:
    if isinstance(setting, list | tuple | set) and all(isinstance(each, str) for each in setting):
        setting = sorted(setting)  # Lists of special tokens come from sets.
    return json.dumps(
        setting, sort_keys=True, default=lambda value: np.asarray(value).astype(str).tolist()
    )


def _assets(tokenizer: keras.Layer) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        if hasattr(tokenizer, "save_assets"):
            tokenizer.save_assets(folder)
        files = [path.read_bytes() for path in sorted(Path(folder).iterdir())]
    return [hashlib.sha256(each.replace(b"\r\n", b"\n")).hexdigest() for each in files]
