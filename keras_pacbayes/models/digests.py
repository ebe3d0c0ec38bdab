"""Digests of weights and preprocessors, which stored files rely on."""

import hashlib
import inspect
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_pacbayes.models.bound_state import BoundState
from keras_pacbayes.network import graph, keras_lora, tasks
from keras_pacbayes.network.adapting.adapter import Adapter
from keras_pacbayes.network.reference import Assignments
from keras_pacbayes.weights.distribution import WeightDistribution
from keras_pacbayes.weights.noise import NoiseStream

# These say nothing of what a preprocessor computes, or differ once it has been saved.
_NOT_SETTINGS = {"name", "trainable", "config_file", "vocabulary", "vocabulary_size", "proto"}


def weights_digest(network: keras.Model, substituted: Assignments = ()) -> str:
    """Identifies a plain network, or the one that results from other values for some weights."""
    return digest([value for _, value in frozen_digests(network, (), substituted)])


def saved_digest(network: keras.Model, substituted: Assignments = ()) -> str:
    """`weights_digest` after saving and loading. It differs only with Keras's own LoRA."""
    return weights_digest(network, keras_lora.as_saved(network, substituted))


def frozen_digests(
    network: keras.Model, distributions: Sequence[WeightDistribution], substituted: Assignments = ()
) -> list[tuple[str, str]]:
    """The path and digest of everything that must not depend on the bound's rows."""
    values = {id(variable): value for variable, value in substituted}
    found = []
    for located, weights in graph.weights_of(network):
        if isinstance(located.layer, WeightDistribution | NoiseStream | BoundState):
            continue
        found += [(f"{located.path}/{w.name}", digest([values.get(id(w), w)])) for w in weights]
        if isinstance(located.layer, Adapter):
            found.append((f"{located.path}/factor", digest([np.array(located.layer.factor)])))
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
    """Of the settings and vocabularies of a Task's preprocessor. Empty if there is none."""
    if (preprocessor := tasks.preprocessor_of(network)) is None:
        return ""
    parts: list[str | np.ndarray] = []
    for layer, _, _ in graph.layers_of(preprocessor):
        parts += [type(layer).__name__, json.dumps(_settings(layer), sort_keys=True)]
        if graph.is_from_keras_hub(layer, "Tokenizer") and hasattr(layer, "save_assets"):
            parts += _assets(layer)
    return digest(parts)


def with_preprocessor(weights: str, network: keras.Model) -> str:
    """Joins a digest of weights with that of the preprocessor, if there is one."""
    preprocessor = preprocessor_digest(network)
    return digest([weights, preprocessor]) if preprocessor else weights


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
        is_layer = '"class_name"' in text  # Layers inside it have their own turn.
        is_default = name in defaults and text == _as_text(defaults[name])
        if not (name in _NOT_SETTINGS or name in found or is_layer or is_default):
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
        tokenizer.save_assets(folder)
        files = [path.read_bytes() for path in sorted(Path(folder).iterdir())]
    return [hashlib.sha256(each.replace(b"\r\n", b"\n")).hexdigest() for each in files]


def digest(parts: Sequence[np.ndarray | str]) -> str:
    """SHA-256 of texts and arrays, the same on every back end."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            hasher.update(f"{len(part)}:{part}".encode("utf-8", "surrogatepass"))
            continue
        array = np.asarray(part)
        if array.dtype.kind in "iub":  # JAX holds 64-bit integers in 32 bits.
            array = array.astype("<i8")
        hasher.update(f"{array.shape}:".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()
