"""Probing a network for behaviour that no bound on independent examples covers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import backend, keras_private
from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some
from keras_pacbayes.guarantees.probing import Activations, BatchProbe
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import Assignments, run_with
from keras_pacbayes.network.tolerance import rounding_tolerance
from keras_pacbayes.network.usage import Usage


def behaviour_problems(
    network: keras.Model, weights: Assignments, inputs: Nest, usage: Usage, block: Nest = None
) -> list[str]:
    """`weights` should be a draw: a branch that starts at zero hides what it does.

    `block` is a batch as it will be measured.
    """
    seeds = set(map(id, graph.seed_states(network)))
    paths = {
        id(weight): f"{part.path}/{weight.name}"
        for part, own in graph.weights_of(network)
        for weight in own
    }
    problems = []
    if state := [paths[id(v)] for v in usage.written if id(v) in paths]:
        problems.append(
            f"Each prediction changes {some(state)}, so it depends on earlier rows. Remove "
            "`stateful=True`, and any fixed `training=True` on a normalisation layer."
        )
    if usage.foreign:
        problems.append(
            f"The network reads {some(usage.foreign)}, which is none of its own weights, and so "
            "can change unnoticed. Use that layer in the model itself, not inside a Lambda."
        )
    probe = BatchProbe(
        network.name, functools.partial(_run, network, weights), inputs, rounding_tolerance(network)
    )
    is_global = any(id(v) not in paths and id(v) not in seeds for v in usage.written)
    if (where := probe.randomness()) or is_global:
        problems.append(
            f"Layer {where or network.name!r} is random in inference mode, from a source that "
            "cannot be given fresh noise. Give the layer its own `keras.random.SeedGenerator`, and "
            "pass that as `seed=`."
        )
        return problems
    is_random = any(id(v) in seeds for v in usage.written)
    where = probe.batch_dependence(is_random)
    # Keras's own layers give continuous outputs, on which a few rows show any dependence.
    if not (where or is_random or block is None) and graph.has_users_code(network):
        where = network.name if probe.differs_alone(block) else None
    if where:
        problems.append(
            f"The output of layer {where!r} for one example depends on the rest of its batch, or "
            "on its place there, so examples are not scored independently. Remove batch statistics "
            "and fixed integer seeds from inference, or use GroupNormalization."
        )
    return problems


def _run(
    network: keras.Model, weights: Assignments, batch: Nest
) -> tuple[Sequence[np.ndarray], Activations]:
    inside: Activations = []

    def noting(path: str, call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
        outputs = call(*args, **kwargs)
        first = keras.tree.flatten([outputs, None])[0]
        if backend.is_concrete(first) and len(first.shape) and first.shape[0]:
            # A slice of each row is enough to name a layer, and keeps memory small.
            flat = np.asarray(first).reshape(first.shape[0], -1)
            inside.append((path, flat[:, :: max(1, flat.shape[1] // 512)].copy()))
        return outputs

    layers = graph.layers_of(network)
    with keras_private.intercept((p.layer, functools.partial(noting, p.path)) for p in layers):
        outputs = run_with(network, weights, to_tensors(batch)).outputs
    return to_numpy(keras.tree.flatten(outputs)), inside
