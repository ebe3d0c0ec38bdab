"""Whether `prior_data` accounts for a vocabulary, as it cannot if that was adapted on all rows."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes.data.declared import declared_sets
from keras_pacbayes.data.reading.sources import open_source
from keras_pacbayes.network import graph
from keras_pacbayes.network.graph import Located
from keras_pacbayes.network.inputs import input_form

_BATCH_SIZE = 1024
_WITHOUT_LIMIT = {
    "max_tokens": None,
    "vocabulary_size": None,
    "pad_to_max_tokens": False,
    "output_mode": "int",
    "sparse": False,
}


def unexplained_entries(
    network: keras.Model, adapted: Sequence[Located], prior_data: Any
) -> dict[str, list[str]]:
    """By path, the entries of a vocabulary that no row of `prior_data` brings to its layer."""
    lookups = [part for part in adapted if graph.is_lookup(part.layer)]
    found = {}
    # A network that cannot run on these rows yet shows nothing, and is refused elsewhere.
    with contextlib.suppress(Exception):
        layers = [part.layer for part in lookups]
        twins = [type(each).from_config(each.get_config() | _WITHOUT_LIMIT) for each in layers]
        if lookups:
            _adapt_twins(network, layers, twins, _batches(network, prior_data))
        for (layer, path, _), twin in zip(lookups, twins, strict=True):
            met = set(twin.get_vocabulary(include_special_tokens=False))
            entries = layer.get_vocabulary(include_special_tokens=False)
            if met and (others := [str(entry) for entry in entries if entry not in met]):
                found[path] = others
    return found


def _batches(network: keras.Model, prior_data: Any) -> Iterable[Nest]:
    form = input_form(network)
    for given in declared_sets(prior_data, form, "prior_data"):
        source = open_source(given.x, given.y, form, needs_labels=False).prepared()
        yield from (batch.x for batch in source.batches_of(_BATCH_SIZE))


def _adapt_twins(
    network: keras.Model,
    layers: Sequence[keras.Layer],
    twins: Sequence[keras.Layer],
    batches: Iterable[Nest],
) -> None:
    """Each twin is adapted to all that reaches its layer, which may be called several times."""
    calls, last_call = 0, 0

    def note(layer: keras.Layer, inputs: Nest) -> None:
        nonlocal calls
        twins[layers.index(layer)].update_state(inputs)
        calls += 1
        if calls == last_call:
            raise keras_private.Stop

    def run(x: Nest) -> None:
        with keras_private.watching(layers, note):
            network(to_tensors(x))

    for x in batches:
        if not last_call:  # Two rows go all the way, to count the calls.
            run(keras.tree.map_structure(lambda leaf: leaf[:2], x))
            last_call = calls
        if not last_call:
            return
        calls = 0
        run(x)
    for twin in twins:
        twin.finalize_state()
