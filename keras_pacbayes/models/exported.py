"""What is known of the plain models that `export` made. Their files hold nothing of this library.

In the process that exported it, a model has its record. That only lets rows be checked which
would otherwise be declared. What changes a bound travels in the model's name, which Keras saves.
"""

import re
import weakref
from typing import NamedTuple

import keras

from keras_pacbayes.backend import graph
from keras_pacbayes.models.digests import weights_digest
from keras_pacbayes.models.record import Record, joint_record

_GROUPED, _UNSORTED = "_for_groups", "_classes_unsorted"
_MARK = re.compile(rf"(?:_best_of_(\d+))?({_GROUPED})?({_UNSORTED})?_exported$")


class Mark(NamedTuple):
    """What an exported model's name holds.

    Attributes:
        tries: how many models it may have been picked from.
        grouped: whether rows need the ids of their groups.
        unsorted: whether its outputs are in another order than the sorted names of its classes.
    """

    tries: int = 1
    grouped: bool = False
    unsorted: bool = False


class _Export(NamedTuple):
    record: Record
    digest: str
    network: weakref.ref[keras.Model]


_EXPORTS: weakref.WeakKeyDictionary[keras.Layer, _Export] = weakref.WeakKeyDictionary()


def note_export(network: keras.Model, record: Record) -> None:
    """By layer, so that the record follows them into any model that is built from them."""
    export = _Export(record, weights_digest(network), weakref.ref(network))
    for located, weights in graph.weights_of(network):
        if weights:
            _EXPORTS[located.layer] = export


def exported_record(network: keras.Model) -> Record | None:
    """What is known of the layers in `network` that this process has exported."""
    return joint_record(list({id(e.record): e.record for e in _exports(network)}.values()))


def is_as_exported(network: keras.Model) -> bool:
    """Otherwise it may have trained since, or take its rows in another form than is recorded."""
    own = {export.digest for export in _exports(network) if export.network() is network}
    return bool(own) and own == {weights_digest(network)}


def put_mark(network: keras.Model, mark: Mark) -> None:
    if mark != Mark():
        tries = f"_best_of_{mark.tries}" if mark.tries > 1 else ""
        facts = f"{tries}{_GROUPED * mark.grouped}{_UNSORTED * mark.unsorted}"
        network.name = f"{_MARK.sub('', network.name)}{facts}_exported"


def mark_of(network: keras.Model) -> Mark:
    """That of the outermost marked model in `network`."""
    for part in graph.layers_of(network):
        if found := _MARK.search(part.layer.name):
            return Mark(int(found[1] or 1), bool(found[2]), bool(found[3]))
    return Mark()


def _exports(network: keras.Model) -> list[_Export]:
    return list(filter(None, (_EXPORTS.get(part.layer) for part in graph.layers_of(network))))
