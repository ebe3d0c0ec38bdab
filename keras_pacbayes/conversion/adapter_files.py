"""`save_adapters` and `load_adapters`."""

import io
import json
import os
import zipfile
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import documents, storage
from keras_pacbayes._support.text import printable
from keras_pacbayes.conversion import converting, lora, requirements
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.digests import weights_digest
from keras_pacbayes.models.hub.preprocessor_digest import preprocessor_digest
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.network.adapting.adapted import Adapted
from keras_pacbayes.network.signature import has_signature, signature
from keras_pacbayes.network.tasks import preprocessor_of

FORMAT_VERSION = 3


def save_adapters(model: StochasticModel, path: storage.FilePath) -> None:
    """Writes the adapters' prior and posterior, lambda, xi and the record, atomically.

    The file is a `.npz` archive without the base model's weights or the optimizer's state.

    Args:
        model: the result of `add_lora`.
        path: the file.
    """
    if not isinstance(model, StochasticModel) or not isinstance(model.network, Adapted):
        raise ValueError("`model` must be the result of `add_lora`. Others have `model.save`.")
    header = {
        "settings": model.network.settings,
        "inherits": model.record.facts.parent is not None,
        "learns_scales": any(each.learns_scale for each in model.distributions),
        "outputs": model.describe_outputs(),
        "base": _identity(model.network.base),
        "base_signature": signature(model.network.base),
    }
    arrays: dict[str, Any] = {f"weight_{i}": w.numpy() for i, w in enumerate(_own_weights(model))}
    model.record.save_own_variables(arrays)
    text = documents.json_text("adapters file", FORMAT_VERSION, header)
    archive = io.BytesIO()
    np.savez(archive, header=np.frombuffer(text.encode(), np.uint8), **arrays)
    storage.write_atomically(path, archive.getvalue())


def load_adapters(base: keras.Model, path: storage.FilePath) -> StochasticModel:
    """Returns the stochastic model that `save_adapters` stored, on top of `base`.

    Args:
        base: the network that was given to `add_lora`.
        path: the file.

    Raises:
        CertificationError: if `base` does not have the weights that the adapters were made for.
    """
    requirements.check_model(base)
    name = printable(os.fspath(path))
    damaged = ValueError(f"{name} is cut short or was not written by `save_adapters`.")
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            text = arrays["header"].tobytes()
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, AttributeError) as error:
            raise damaged from error
    header, _ = documents.parse_json(text, name, "adapters file", FORMAT_VERSION)
    if not (
        _is_same(header.get("base"), base) and has_signature(base, header.get("base_signature", []))
    ):
        raise CertificationError(
            f"The adapters in {name} were made for another base model. Load the same preset, and "
            "build the same layers around it."
        )
    try:
        network = Adapted.stored(base, header["settings"])
        model = lora.around(network, header["outputs"], header.get("learns_scales", False))
        if header.get("inherits"):
            model = model.successor(model.network, None)
        weights = _own_weights(model)
        converting.assign_all(weights, [arrays[f"weight_{i}"] for i in range(len(weights))])
        model.record.load_own_variables(arrays)
    except (KeyError, IndexError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise damaged from error
    if model.record.facts.preprocessor not in ("", preprocessor_digest(base)):
        raise CertificationError(
            f"The adapters in {name} were made for a Task with another preprocessor. Give this one "
            "the same vocabulary and settings, such as `sequence_length`."
        )
    return model


def _identity(base: keras.Model) -> dict[str, Any]:
    return {"digest": weights_digest(base), "layers": len(graph.layers_of(base))}


def _is_same(recorded: Any, base: keras.Model) -> bool:
    identity = _identity(base)
    # Format 1 also counted the packer of a Task's preprocessor, if that had run.
    with_packer = {**identity, "layers": identity["layers"] + 1}
    return recorded == identity or (recorded == with_packer and bool(preprocessor_of(base)))


def _own_weights(model: StochasticModel) -> list[keras.Variable]:
    owners = [*model.network.adapters, *model.distributions, model.bound_state, model.noise]
    return [weight for owner in owners for weight in owner.weights]
