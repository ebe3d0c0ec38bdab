"""Copying a network, so that the stochastic model and the original are independent."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_pacbayes._text import first_cause
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import bases, graph, keras_private
from keras_pacbayes.backend.reference import Assignments, run_with
from keras_pacbayes.backend.tensors import as_array, to_tensors


def faithful_copy(network: keras.Model, sample: Nest | None) -> keras.Model:
    try:
        copy = _through_a_file(network)
        _check_same(network, copy, sample)
    except Exception as error:  # Users' constructors and configs can fail in any way.
        raise ValueError(_why_no_copy(network, error)) from error
    return copy


def copy_without_a_file(
    network: keras.Model, without: Sequence[keras.Layer]
) -> tuple[keras.Model, dict[int, keras.Layer]]:
    """For one that Keras cannot save yet. The layers in `without` get no state.

    Returns:
        The copy, and its layers by the `id` of their originals.
    """
    stateless = [inner for layer in without for inner in graph.layers_in(layer)]
    # The config of such a layer would fix the size of its empty vocabulary.
    texts = [layer for layer in stateless if isinstance(layer, keras.layers.TextVectorization)]
    with (
        _distinct_names(network),
        keras_private.shadow((layer, "vocabulary_size", lambda: None) for layer in texts),
    ):
        copy = keras.saving.deserialize_keras_object(
            serialize_network(network), _custom_objects(network), safe_mode=False
        )
    originals, copied = graph.layers_in(network), graph.layers_in(copy)
    for original, twin in zip(originals, copied, strict=True):
        if original in stateless or not (original.built or graph.is_lookup(original)):
            continue
        store: dict[str, Any] = {}
        original.save_own_variables(store)
        twin.load_own_variables({key: as_array(value).copy() for key, value in store.items()})
        if hasattr(original, "save_assets"):
            with tempfile.TemporaryDirectory() as folder:
                original.save_assets(folder)
                twin.load_assets(folder)
    _carry_lora_over(network, copy)
    return copy, dict(zip(map(id, originals), copied, strict=True))


def copy_of_layer(layer: keras.Layer) -> keras.Layer | None:
    """What saving and loading make of it, if they work."""
    with contextlib.suppress(Exception):  # As in `faithful_copy`.
        return _through_a_file(layer)
    return None


def assign_to_copy(network: keras.Model, copy: keras.Model, weights: Assignments) -> None:
    """Gives `copy` the weights of `network`, with other values for some."""
    values = {id(variable): value for variable, value in weights}
    for original, copied in zip(*map(graph.all_weights, (network, copy)), strict=True):
        # By way of NumPy: on JAX, `predict` would delete a buffer that the two shared.
        copied.assign(as_array(values.get(id(original), original)).copy())


def make_saveable(network: keras.Model) -> None:
    """Keras cannot save a quantized layer that was loaded, until it has a policy of its own."""
    for layer in _quantized_layers(network):
        if isinstance(layer.dtype_policy, keras.dtype_policies.DTypePolicyMap):
            keras_private.set_dtype_policy(layer, layer.dtype_policy[layer.path])


def serialize_network(network: keras.Model) -> dict[str, Any]:
    """The network's config, without what it or any model inside it was compiled with."""
    models = graph.layers_in(network, keras.Model)
    tasks = [model for model in models if graph.is_from_keras_hub(model, "Task") and model.backbone]
    with (
        keras_private.shadow((model, "get_compile_config", dict) for model in models),
        keras_private.shadow(
            (task.backbone, "get_config", _backbone_config(task).copy) for task in tasks
        ),
    ):
        return keras.saving.serialize_keras_object(network)


def _why_no_copy(network: keras.Model, error: Exception) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno:
            return (
                f"{network.name!r} is copied through a temporary file, which could not be written "
                f"({os.strerror(cause.errno)}). Make room, or set TMPDIR to another folder."
            )
        cause = cause.__cause__ or cause.__context__
    remedy = "Give each custom layer a complete `get_config`."
    if not graph.has_users_code(network):
        remedy = "Check that `save` and `load_model` give it back whole."
    return f"Keras cannot rebuild {network.name!r} from its config: {first_cause(error)} {remedy}"


def _through_a_file(network: keras.Model) -> keras.Model:
    make_saveable(network)
    # Unlike `clone_model`, saving keeps vocabularies and handles subclassed models.
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        _distinct_names(network),
    ):
        path = Path(folder, "network.keras")
        keras.saving.save_model(_Holder(network), path)
        custom_objects = {**_custom_objects(network), "_Holder": _Holder}
        # The file was written just above from objects already running in this process.
        copy = keras.saving.load_model(path, custom_objects, compile=False, safe_mode=False).network
    _carry_lora_over(network, copy)
    if graph.is_from_keras_hub(network, "CausalLM") and hasattr(network, "sampler"):
        copy.compile(sampler=network.sampler)
    make_saveable(copy)
    return copy


def _quantized_layers(network: keras.Layer) -> list[keras.Layer]:
    layers = graph.layers_in(network)
    return [each for each in layers if each.quantization_mode and keras_private.own_weights(each)]


@contextlib.contextmanager
def _distinct_names(network: keras.Model) -> Iterator[None]:
    """Keras saves a named function by reference, but a lambda as code, without its globals."""
    names = {function: function.__name__ for function in graph.users_functions(network)}
    with contextlib.ExitStack() as stack:
        for number, (function, name) in enumerate(names.items()):
            stack.callback(setattr, function, "__name__", name)
            function.__name__ = f"function_{number}"
        yield


class _Holder(bases.Model):
    """Saves a network without its loss and metrics, which need not be serialisable."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network = network
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {"network": serialize_network(self.network)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Holder":
        return cls(keras.saving.deserialize_keras_object(config["network"]))


def _backbone_config(task: keras.Model) -> dict[str, Any]:
    """A Task gives its head the backbone's dtypes, among which keras-hub omits a quantized head."""
    config = task.backbone.get_config()
    quantized = _quantized_layers(task)
    if len(quantized) == len(_quantized_layers(task.backbone)):
        return config
    policies = {layer.path: layer.dtype_policy for layer in quantized}
    dtypes = keras.dtype_policies.DTypePolicyMap(task.backbone.compute_dtype, policies)
    return {**config, "dtype": keras.dtype_policies.serialize(dtypes)}


def _custom_objects(network: keras.Model) -> dict[str, Any]:
    """The user's classes and functions in the network, so that none needs to be registered."""
    found: dict[str, Any] = {}
    for layer in graph.layers_in(network):
        for value in (layer, *vars(layer).values()):
            thing = value if hasattr(value, "__name__") else type(value)
            module = getattr(thing, "__module__", None) or ""
            if callable(value) and not module.startswith(("keras.", "builtins")):
                found[keras.saving.get_registered_name(thing)] = thing
    return found


def _check_same(network: keras.Model, copy: keras.Model, sample: Nest | None) -> None:
    ours, theirs = map(graph.all_weights, (network, copy))
    if [tuple(w.shape) for w in ours] != [tuple(w.shape) for w in theirs]:
        raise ValueError("the copy has other weights")
    if len(graph.layers_of(network)) != len(graph.layers_of(copy)):
        raise ValueError("the copy has other layers")
    for original, copied in zip(ours, theirs, strict=True):
        copied.trainable = original.trainable
    if sample is None:
        return
    outputs = []
    for model in (network, copy):
        seeds = [(s, np.zeros(s.shape, s.dtype)) for s in graph.seed_states(model)]
        outputs.append(keras.tree.flatten(run_with(model, seeds, to_tensors(sample))[0]))
    for expected, found in zip(*outputs, strict=True):
        pair = (as_array(expected, np.float64), as_array(found, np.float64))
        # The same operations on the same shapes round alike on any hardware.
        if not np.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise ValueError("the copy computes other outputs")


# Layers with Keras's own `enable_lora`, which Keras does not load as they were. A file has their
# factors merged into the kernel. A loaded Dense or Embedding forgets its alpha, and a layer that
# another one builds, as attention does, forgets LoRA altogether.


def lora_settings(network: keras.Layer) -> list[list[Any]]:
    """For each such layer, its number in `layers_of`, its rank and its alpha."""
    return [
        [number, int(layer.lora_rank), float(layer.lora_alpha)]
        for number, (layer, _, _) in enumerate(graph.layers_of(network))
        if _adapted_weight(layer)
    ]


def restore_lora(network: keras.Layer, known: Sequence[Sequence[Any]]) -> None:
    """Gives a network that was rebuilt from its config the `lora_settings` of the original."""
    parts = graph.layers_of(network)
    for number, rank, alpha in known:
        layer = parts[number].layer
        if not layer.lora_enabled:
            layer.enable_lora(rank)
        layer.lora_alpha = alpha


def unsaved_weights(network: keras.Layer) -> list[keras.Variable]:
    return [
        weight for part in _lora_layers(network) for weight in keras_private.own_weights(part.layer)
    ]


def as_saved(network: keras.Model, substituted: Assignments) -> Assignments:
    """`substituted`, and then the values that saving and loading would give other weights.

    They are None for factors that a loaded layer may lack.
    """
    merged = list(substituted)
    for layer, _, in_graph in _lora_layers(network):
        name = _adapted_weight(layer)
        base, *factors = keras_private.lora_weights(layer, name)
        with keras_private.Substitution(substituted):
            merged.append((base, as_array(getattr(layer, name), base.numpy().dtype)))
        merged += [(each, np.zeros_like(each.numpy()) if in_graph else None) for each in factors]
    return merged


def _carry_lora_over(network: keras.Layer, copy: keras.Layer) -> None:
    restore_lora(copy, lora_settings(network))
    for original, copied in zip(unsaved_weights(network), unsaved_weights(copy), strict=True):
        copied.assign(original.numpy())


def _lora_layers(network: keras.Layer) -> list[graph.Located]:
    return [part for part in graph.layers_of(network) if _adapted_weight(part.layer)]


def _adapted_weight(layer: keras.Layer) -> str:
    """Its name, or "" for a layer without LoRA."""
    if not getattr(layer, "lora_enabled", False):
        return ""
    return next((n for n in ("kernel", "embeddings") if hasattr(layer, f"lora_{n}_a")), "")
