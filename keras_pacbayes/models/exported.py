"""What is known of the plain models that `export` made. Their files hold nothing of this library.

In the process that exported it, a model has its record. That only lets rows be checked which
would otherwise be declared. What changes a bound travels in the model's name, which Keras saves.
"""

import re
import weakref
from typing import NamedTuple

import keras

from keras_pacbayes.models.digests import weights_digest
from keras_pacbayes.models.record import Record, joint_record
from keras_pacbayes.network import graph

_MARK = re.compile(r"(_best_of_(?P<tries>\d+))?(?P<grouped>_for_groups)?_exported$")


class Mark(NamedTuple):
    """`tries`: how many models it may have been picked from. `grouped`: whether rows need ids."""

    tries: int = 1
    grouped: bool = False


class _Export(NamedTuple):
    record: Record
    digest: str


_EXPORTS: weakref.WeakKeyDictionary[keras.Layer, _Export] = weakref.WeakKeyDictionary()


def note_export(network: keras.Model, record: Record) -> None:
    """By layer, so that the record follows them into any model that is built from them."""
    export = _Export(record, weights_digest(network))
    for located, weights in graph.weights_of(network):
        if weights:
            _EXPORTS[located.layer] = export


def exported_record(network: keras.Model) -> Record | None:
    """What is known of the layers in `network` that this process has exported."""
    return joint_record(list({id(e.record): e.record for e in _exports(network)}.values()))


def is_as_exported(network: keras.Model) -> bool:
    """If it has trained since, or has further weights, its record is not all that it has seen."""
    digests = {export.digest for export in _exports(network)}
    return bool(digests) and digests == {weights_digest(network)}


def put_mark(network: keras.Model, mark: Mark) -> None:
    if mark != Mark():
        tries = f"_best_of_{mark.tries}" if mark.tries > 1 else ""
        network.name = (
            f"{_MARK.sub('', network.name)}{tries}{'_for_groups' * mark.grouped}_exported"
        )


def mark_of(network: keras.Model) -> Mark:
    """That of the outermost marked model in `network`."""
    for part in graph.layers_of(network):
        if found := _MARK.search(part.layer.name):
            return Mark(int(found["tries"] or 1), bool(found["grouped"]))
    return Mark()


def _exports(network: keras.Model) -> list[_Export]:
    return list(filter(None, (_EXPORTS.get(part.layer) for part in graph.layers_of(network))))
