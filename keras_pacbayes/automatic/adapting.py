"""Adapting a network's scalers and vocabularies, on the rows that train it."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import first_cause, some
from keras_pacbayes.conversion.requirements import non_finite_weights
from keras_pacbayes.conversion.training_signs import is_idle, is_unadapted
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.reading.sources import Given, Source, open_source
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.splitting import SplitRule, divide, part_of, split_size
from keras_pacbayes.guarantees.reading import Reading
from keras_pacbayes.models.companion import inherited_records
from keras_pacbayes.models.exported import note_export
from keras_pacbayes.models.record import joint_record
from keras_pacbayes.network import graph
from keras_pacbayes.network.copying import copy_without_a_file
from keras_pacbayes.network.graph import Located
from keras_pacbayes.network.inputs import input_form

_BATCH_SIZE = 1024


def adapted_for(
    net: keras.Model,
    is_new: Callable[[keras.Layer], bool],
    given: Given,
    reading: Reading,
    rule_for: Callable[[int], SplitRule],
) -> tuple[keras.Model, Census | None]:
    """`net`, or a copy that is adapted on the rows which the rule for their number will train on.

    The split reads no labels, so it can be made before the network is able to run. The
    census of those rows is returned too.
    """
    adapted_on = None
    if waiting := _waiting_layers(net, is_new):
        form = replace(input_form(net), classes=reading.class_names)
        if not net.built:
            form = replace(form, names=_feature_names(net))
        rows = Rows.read(given, open_source(given.x, given.y, form), reading.duplicates)
        if (rule := rule_for(split_size(rows))).prior_fraction:
            first = part_of(rows, divide(rows, rule))
            net, adapted_on = _adapted_copy(net, waiting, first.source), first.census
    _warn_of_idle_scalers(net)
    return net, adapted_on


def same_layers(layers: Any, net: keras.Model, copy: keras.Model) -> Any:
    """A user's `layers`, with those of `net` replaced by those of its copy."""
    if isinstance(layers, list | tuple | set):
        return [same_layers(each, net, copy) for each in layers]
    paths = [part.path for part in graph.layers_of(net) if part.layer is layers]
    return paths[0] if paths and copy is not net else layers


def _feature_names(net: keras.Model) -> tuple[str, ...]:
    spaces = graph.layers_in(net, keras.utils.FeatureSpace)
    return tuple(name for space in spaces for name in space.features)


def _waiting_layers(net: keras.Model, is_new: Callable[[keras.Layer], bool]) -> list[Located]:
    """Those to adapt. A scaler is left idle if a later layer was trained behind it like that."""
    parts = graph.layers_of(net)
    trained = [
        number
        for number, part in enumerate(parts)
        if keras_private.own_parameters(part.layer) and not is_new(part.layer)
    ]
    waiting = [
        part
        for number, part in enumerate(parts)
        if is_unadapted(part.layer) or (is_idle(part.layer) and number > max(trained, default=0))
    ]
    return graph.outermost(waiting)  # Each adapts the layers inside it.


def _warn_of_idle_scalers(net: keras.Model) -> None:
    """Keras runs a `Normalization` that was never adapted as the identity, in silence."""
    if idle := [part.path for part in graph.layers_of(net) if is_idle(part.layer)]:
        warnings.warn(
            f"{some(idle)} is not adapted, so it leaves the inputs unscaled. That is right if the "
            "layers after it were trained so. Otherwise call its `adapt` on rows that are not in "
            "`x`, and pass those as `prior_data`.",
            stacklevel=4,
        )


def _adapted_copy(net: keras.Model, waiting: list[Located], source: Source) -> keras.Model:
    """A built copy, in which each waiting layer is adapted to what reaches it from `source`."""
    try:
        copy, twins = copy_without_a_file(net, without=[part.layer for part in waiting])
        left = [twins[id(part.layer)] for part in waiting]
        for space in [layer for layer in left if isinstance(layer, keras.utils.FeatureSpace)]:
            space.adapt(_as_dataset(functools.partial(_inputs, source)))  # It takes raw columns.
            left.remove(space)
        while left:
            layer, _ = _run_until(copy, left, next(_inputs(source)))
            layer.adapt(_as_dataset(functools.partial(_inputs_of, layer, copy, source)))
            left.remove(layer)
        copy(to_tensors(source.trial_rows(2).x))
    except Exception as error:  # Each layer and back end has its own type.
        raise ValueError(
            f"{some([part.path for part in waiting])} could not be adapted: {first_cause(error)} "
            "Check that `x` is in the form that `net` takes. Or call `adapt` yourself on rows that "
            "are not in `x`, and pass those as `prior_data`."
        ) from error
    _check_scalers(copy)
    if record := joint_record(inherited_records(net)):
        note_export(copy, record)  # The rows that the original's layers are known to have seen.
    return copy


def _check_scalers(net: keras.Model) -> None:
    for layer, path, _ in graph.layers_of(net, keras.layers.Normalization):
        if non_finite_weights(layer):
            raise ValueError(
                f"NaN or infinity reaches {path!r}, so it cannot be adapted. Fill in the blanks "
                "in `x`, or in a layer before it."
            )


def _inputs(source: Source) -> Iterator[Nest]:
    return (batch.x for batch in source.prepared().batches_of(_BATCH_SIZE))


def _inputs_of(layer: keras.Layer, net: keras.Model, source: Source) -> Iterator[np.ndarray]:
    return (to_numpy(_run_until(net, [layer], x)[1]) for x in _inputs(source))


def _run_until(net: keras.Model, layers: list[keras.Layer], x: Nest) -> tuple[keras.Layer, Nest]:
    """The first of `layers` to be called, and its inputs."""
    reached = []

    def stop(layer: keras.Layer, inputs: Nest) -> None:
        reached.append((layer, inputs))
        raise keras_private.Stop

    # Building a lookup would fix the size of its empty vocabulary.
    as_built = keras_private.shadow((layer, "built", True) for layer in layers)
    with keras_private.watching(layers, stop), as_built:
        # A model that is not built would first trace itself, which needs the vocabularies.
        (net if net.built else net.call)(to_tensors(x))
    if not reached:
        raise ValueError(f"The model never calls {layers[0].name!r}")
    return reached[0]


def _as_dataset(batches: Callable[[], Iterator[Nest]]) -> Any:
    def spec(leaf: np.ndarray) -> Any:
        shape = (*[None] * (leaf.ndim - 1), leaf.shape[-1] if leaf.ndim > 1 else None)
        return tf.TensorSpec(shape, tf.string if leaf.dtype.kind in "OSU" else leaf.dtype)

    signature = keras.tree.map_structure(spec, next(batches()))
    return tf.data.Dataset.from_generator(batches, output_signature=signature)
