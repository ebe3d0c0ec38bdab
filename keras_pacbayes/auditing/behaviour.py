"""Probing a network for behaviour that no bound on independent examples covers."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_pacbayes._backend import backend, keras_private
from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.network import graph, tolerance
from keras_pacbayes.network.reference import Assignments, run_with
from keras_pacbayes.network.usage import Usage

_ROWS = 7
_KEPT = 3
_LOUDNESS = 16
_MOST_COLUMNS = 16

Activations = list[tuple[str, np.ndarray]]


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
    probe = _Probe(network, weights, inputs)
    is_global = any(id(v) not in paths and id(v) not in seeds for v in usage.written)
    if (where := probe.first_change(probe.batch(np.arange(_ROWS)), _ROWS)) or is_global:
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


def artefact_problems(artefact: Artefact, inputs: Nest, block: Nest) -> list[str]:
    """The same from its outputs alone. `block` is a batch as it will be measured."""
    probe = _ArtefactProbe(artefact, [], inputs)
    if probe.first_change(probe.batch(np.arange(_ROWS)), _ROWS):
        return [
            f"The {artefact.kind} gives the same rows other outputs on a second call, so it is "
            "random or keeps state. Put it into inference mode, as with `eval()` in PyTorch."
        ]
    if probe.batch_dependence(is_random=False) or probe.differs_alone(block):
        return [
            f"What the {artefact.kind} gives one example depends on the rest of its batch, or on "
            "its place there, so examples are not scored independently. Fix any scaler beforehand, "
            "and put the model into inference mode."
        ]
    return []


class _Probe:
    def __init__(self, network: keras.Model, weights: Assignments, inputs: Nest) -> None:
        self._network, self._weights, self._inputs = network, weights, inputs
        self._tolerance = tolerance.rounding_tolerance(network)
        self._outputs, self._inside = self._run(self.batch(np.arange(_ROWS)))

    def batch(self, rows: np.ndarray) -> Nest:
        return keras.tree.map_structure(lambda a: a[rows % len(a)], self._inputs)

    def batch_dependence(self, is_random: bool) -> str | None:
        """The layer at which the same rows first come out differently in another batch."""
        rows = np.arange(_ROWS)
        others = [np.where(rows < _KEPT, rows, 0), np.where(rows < _KEPT, rows, rows + _ROWS)]
        changes = [self.first_change(self.batch(other), _KEPT) for other in others]
        with contextlib.suppress(Exception):  # Floats that are token ids go out of range.
            louder = keras.tree.map_structure(_with_louder_mates, self.batch(rows))
            changes.append(self.first_change(louder, _KEPT))
        if not is_random:  # Seeded noise rightly depends on the batch's shape.
            changes.append(self.first_change(self.batch(rows[::-1]), _ROWS, order=-1))
        # Any one row may be the batch's extreme, and so come out the same without its mates.
        for row in rows.tolist():
            alone = np.full(_ROWS if is_random else 1, row)
            changes.append(self.first_change(self.batch(alone), 1, row=row))
        return next(filter(None, changes), None)

    def differs_alone(self, block: Nest) -> bool:
        """A rare class or a blank may be all that depends on the batch, so those are tried."""
        together, _ = self._run(block)
        for row in _telling_rows(block, together):
            alone, _ = self._run(keras.tree.map_structure(operator.itemgetter([row]), block))
            pairs = zip(together, alone, strict=True)
            if any(self._differ(outputs[row : row + 1], own, outputs) for outputs, own in pairs):
                return True
        return False

    def first_change(self, batch: Nest, kept: int, order: int = 1, row: int = 0) -> str | None:
        """None if `kept` outputs of `batch`, read in `order`, are those of the rows from `row`."""
        outputs, inside = self._run(batch)
        size = len(keras.tree.flatten(batch)[0])

        def differ(first: np.ndarray, second: np.ndarray) -> bool:
            ours, theirs = first[row:][:kept], second[::order][min(row, size - 1) :][:kept]
            return self._differ(ours, theirs, first)

        if not any(map(differ, self._outputs, outputs)):
            return None
        changed = (
            path
            for (path, first), (_, second) in zip(self._inside, inside, strict=False)
            if (len(first), len(second)) == (_ROWS, size) and differ(first, second)
        )
        return next(changed, self._network.name)

    def _differ(self, ours: np.ndarray, theirs: np.ndarray, scale: np.ndarray) -> bool:
        largest = 0.0 if scale.dtype.kind in "OSU" else tolerance.largest_value(scale)
        return tolerance.differ(ours, theirs, self._tolerance, largest)

    def _run(self, batch: Nest) -> tuple[Sequence[np.ndarray], Activations]:
        inside: Activations = []

        def noting(path: str, call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
            outputs = call(*args, **kwargs)
            first = keras.tree.flatten([outputs, None])[0]
            if backend.is_concrete(first) and len(first.shape) and first.shape[0]:
                # A slice of each row is enough to name a layer, and keeps memory small.
                flat = np.asarray(first).reshape(first.shape[0], -1)
                inside.append((path, flat[:, :: max(1, flat.shape[1] // 512)].copy()))
            return outputs

        layers = graph.layers_of(self._network)
        with keras_private.intercept((p.layer, functools.partial(noting, p.path)) for p in layers):
            outputs = run_with(self._network, self._weights, to_tensors(batch)).outputs
        return to_numpy(keras.tree.flatten(outputs)), inside


class _ArtefactProbe(_Probe):
    def _run(self, batch: Nest) -> tuple[Sequence[np.ndarray], Activations]:
        return keras.tree.flatten(self._network.outputs_for(batch)), []


def _telling_rows(inputs: Nest, outputs: Sequence[np.ndarray]) -> list[int]:
    """Those with an output's extremes, and the first with a blank in each column."""
    found: list[int] = []
    for leaf in (leaf for leaf in outputs if leaf.dtype.kind not in "OSU"):
        columns = np.nan_to_num(leaf.reshape(len(leaf), -1)[:, :_MOST_COLUMNS].astype(float))
        found += [*columns.argmax(axis=0), *columns.argmin(axis=0)]
    blanks = [pd.isna(leaf).reshape(len(leaf), -1) for leaf in keras.tree.flatten(inputs)]
    firsts = [row for each in blanks for row in each.argmax(axis=0)[each.any(axis=0)]]
    return list(dict.fromkeys(map(int, [*found, *firsts[:_MOST_COLUMNS]])))


def _with_louder_mates(leaf: np.ndarray) -> np.ndarray:
    """Lifts a weak dependence on them above the tolerance for rounding."""
    if leaf.dtype.kind != "f":
        return leaf
    mates = np.repeat(leaf[-1:].astype(np.float32), len(leaf) - _KEPT, axis=0)
    return np.concatenate([leaf[:_KEPT], _LOUDNESS * mates])
