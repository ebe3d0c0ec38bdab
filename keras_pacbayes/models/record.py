"""The record that a model keeps of its prior and of the rows that it has met."""

import hashlib
import json
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _graph
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.layers.lora import Adapter
from keras_pacbayes.layers.noise import NoiseStream
from keras_pacbayes.layers.sharding import Assignments
from keras_pacbayes.layers.weight_distribution import Untracked, WeightDistribution
from keras_pacbayes.models import keras_lora

FORMAT_VERSION = 2


class Record(keras.Layer):
    """A layer only so that Keras stores it in both `.keras` and `.weights.h5` files.

    Attributes:
        facts: how the prior was declared, and digests of everything that must not change.
        prior_rows: the rows that the prior saw.
        used_rows: the rows that the posterior was trained or certified on.
    """

    def __init__(self, unsaved: Sequence[keras.Variable] = ()) -> None:
        """`unsaved` are weights that Keras alters in a file. It loads this after their layers."""
        super().__init__(name="record", dtype="float32")
        self._unsaved = Untracked(unsaved)
        self.facts = Facts()
        self.prior_rows = Footprint.empty()
        self.used_rows = Footprint.empty()
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        notes = {"format_version": FORMAT_VERSION, "facts": vars(self.facts)}
        for name in ("prior_rows", "used_rows"):
            arrays, notes[name] = getattr(self, name).to_parts()
            for key, array in arrays.items():
                # Bytes pass through every back end unchanged, which 64-bit integers do not.
                store[f"{name}_{key}"] = array.astype("<u8").view(np.uint8)
        for number, weight in enumerate(self._unsaved.items):
            store[f"unsaved_{number}"] = weight.numpy()
        store["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        notes = json.loads(np.asarray(store["notes"]).tobytes())
        check_format_version(notes["format_version"])

        is_format_1 = notes["format_version"] == 1

        def footprint(name: str) -> Footprint:
            def read_array(key: str) -> np.ndarray:
                if is_format_1 and key == "unordered":
                    return np.empty(0, np.uint64)
                return np.asarray(store[f"{name}_{key}"]).view("<u8")

            return Footprint.from_parts(read_array, notes[name])

        if not is_format_1:
            for number, weight in enumerate(self._unsaved.items):
                weight.assign(np.asarray(store[f"unsaved_{number}"]))
        facts, used_rows = Facts(**notes["facts"]), footprint("used_rows")
        if facts.digests == self.facts.digests:
            # Going back to a checkpoint does not make the rows used since then fresh again.
            used_rows = used_rows.merged(self.used_rows)
            facts.unseen_training |= self.facts.unseen_training
        self.facts, self.prior_rows, self.used_rows = facts, footprint("prior_rows"), used_rows


# Kept apart from the exported models, whose files must hold nothing of this library.
_EXPORTED: weakref.WeakKeyDictionary[keras.Layer, Record] = weakref.WeakKeyDictionary()


def note_export(network: keras.Model, record: Record) -> None:
    """By layer, so that the record follows them into any model that is built from them."""
    for located, weights in _graph.weights_of(network):
        if weights:
            _EXPORTED[located.layer] = record


def exported_record(network: keras.Model) -> Record | None:
    """What is known of the layers in `network` that this process has exported."""
    layers = (located.layer for located in _graph.layers_of(network))
    records = list({id(r): r for r in map(_EXPORTED.get, layers) if r is not None}.values())
    if len(records) < 2:
        return next(iter(records), None)
    joint = Record()
    for each in records:
        joint.prior_rows = joint.prior_rows.merged(each.prior_rows)
        joint.used_rows = joint.used_rows.merged(each.used_rows)
        joint.facts.candidates *= each.facts.candidates
        joint.facts.unseen_training |= each.facts.unseen_training
    return joint


class Facts:
    """The scalar part of a record.

    Attributes:
        source: "untrained", "pretrained", or None where only `prior_data` was given.
        candidates: the number of priors that this one was picked from.
        digests: from `frozen_digests`, at conversion.
        unseen_training: whether the posterior trained on rows that could not be fingerprinted.
        parent: after `next_stage`, the digest of the model whose posterior is this prior.
        parents_tried: the number of models that it was picked from.
        parent_signature: the signature that its Gibbs certificates have.
        signature: at conversion, that of a network with users' code, which digests cannot cover.
    """

    def __init__(
        self,
        source: str | None = None,
        candidates: int = 1,
        digests: Sequence[str] = (),
        unseen_training: bool = False,
        parent: str | None = None,
        parents_tried: int = 1,
        parent_signature: Sequence[float] = (),
        signature: Sequence[float] = (),
    ) -> None:
        self.source = source
        self.candidates = candidates
        self.digests = list(digests)
        self.unseen_training = unseen_training
        self.parent = parent
        self.parents_tried = parents_tried
        self.parent_signature = list(parent_signature)
        self.signature = list(signature)


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer keras-pacbayes, and this one "
            f"reads formats up to {FORMAT_VERSION}. Upgrade keras-pacbayes."
        )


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
    for located, weights in _graph.weights_of(network):
        if isinstance(located.layer, WeightDistribution | NoiseStream):
            continue
        found += [(f"{located.path}/{w.name}", digest([values.get(id(w), w)])) for w in weights]
        if isinstance(located.layer, Adapter):
            found.append((f"{located.path}/factor", digest([np.array(located.layer.factor)])))
        if hasattr(located.layer, "adapt") and hasattr(located.layer, "get_vocabulary"):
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
