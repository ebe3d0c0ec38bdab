"""`add_lora`, and the files of adapters."""

import io
import json
import os
import random
import zipfile
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes import _files as files
from keras_pacbayes._text import first_cause, log_slower_path, printable, some
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import backend, graph, outputs
from keras_pacbayes.backend.adapters import ADAPTABLE, Adapted, Adapter, HeadUpdate, Update
from keras_pacbayes.backend.reference import run_draws, trace_usage
from keras_pacbayes.backend.tasks import preprocessor_of
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.data.splitting import private_generator
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models import converting, declarations, families, selection
from keras_pacbayes.models.digests import preprocessor_digest, weights_digest
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.stochastic_model import Settings, StochasticModel

_QUERY_AND_VALUE = {
    f"{name}{suffix}"
    for name in ("query", "value", "q", "v")
    for suffix in ("", "_dense", "_proj", "_projection")
}

# The noise that the prior adds to a layer's output, as a share of that output. A new adapter's
# scale starts there: with much less, it pays too much KL to learn anything.
_NEW_ADAPTER_NOISE = 0.2
_TRAINED_ADAPTER_NOISE = 0.01

_UNMERGED = "runs its base model once for each draw"

FORMAT_VERSION = 3


def add_lora(
    model: keras.Model,
    rank: int = 4,
    *,
    alpha: float = 32,
    dropout: float = 0.05,
    layers: Any = None,
    prior_source: str | None = None,
    prior_data: Any = None,
    held_out: bool = False,
    prior_scale: float | None = None,
    prior_candidates: int = 1,
    seed: int | None = None,
) -> StochasticModel:
    """Returns a stochastic model in which only low-rank adapters and any new head are trained.

    An adapted layer's kernel, flattened to a matrix W, acts as W + (alpha / rank) A B. The prior
    is centred on a random A and on B = 0. `model` is shared, not copied: do not change it later.

    A head is the trainable Dense layers at the end that still have their first weights. Set their
    `trainable` to False to keep them so.

    Args:
        model: a built Keras model or keras-hub Task, in floats or int8. To learn the prior, pass
            instead an earlier result of `add_lora` with the rows that it trained on as
            `prior_data`. Its settings are kept, and its posterior mean becomes the new centre.
        rank: the adapters' rank.
        alpha: their scale.
        dropout: the rate on the adapters' inputs, in training only.
        layers: the Dense or EinsumDense layers to adapt, chosen as in `make_stochastic`. The
            default is every query and value projection.
        prior_source: as for `make_stochastic`.
        prior_data: as for `make_stochastic`.
        held_out: as for `make_stochastic`.
        prior_scale: for A, B and the head. By default each learns its own, at a price of 5.5
            nats, and a learnt prior adds 1% of noise to each adapted layer's output.
        prior_candidates: as for `make_stochastic`.
        seed: seeds A and the training noise.

    Example:

    >>> tokens = keras.Input((5, 8))
    >>> net = keras.Model(tokens, keras.layers.MultiHeadAttention(2, 4)(tokens, tokens))
    >>> add_lora(net, prior_source="pretrained").stochastic_size()
    128
    """
    candidates = checks.integer("prior_candidates", prior_candidates)
    seed = checks.optional_integer("seed", seed, minimum=0)
    if prior_scale is not None:
        selection.check_scale("prior_scale", prior_scale)
    earlier = model if isinstance(model, StochasticModel) else None
    if earlier:
        _check_continuation(earlier, prior_data)
        base, source = earlier.network.base, earlier.record.facts.source
        has_settings = (rank, alpha, dropout, layers) != (4, 32, 0.05, None)
        if has_settings or prior_source not in (None, source):
            raise ValueError(
                "`model` has adapters already, whose settings and `prior_source` are kept. Pass "
                "only `prior_data`, `prior_scale`, `prior_candidates` and `seed`."
            )
        prior_source = source if source == "pretrained" else None
        declared = earlier.record.facts.adapted_elsewhere
    else:
        base = model
        declarations.check_model(base)
        declared = declarations.checked_declaration(base, prior_data, prior_source, held_out)
    prior_rows, sample = converting.read_prior_rows(base, prior_data)
    generator = private_generator("adapters", random.getrandbits(63) if seed is None else seed)

    if earlier:
        network, described = Adapted(base, **earlier.network.settings), earlier.describe_outputs()
        for weight, mean in zip(network.adapter_weights(), earlier.means(), strict=True):
            weight.assign(mean)
        prior_rows = prior_rows.merged(earlier.record.prior_rows).merged(earlier.record.used_rows)
    else:
        rank, alpha = checks.integer("rank", rank), checks.positive("alpha", alpha)
        if checks.probability("dropout", dropout) == 1:
            raise ValueError("`dropout` must be below 1. Received: dropout=1")
        targets = _targets(base, layers)
        heads = selection.new_heads(base, {number for number, _ in targets})
        network = Adapted(base, targets, rank, alpha, float(dropout), heads=heads)
        for adapter in network.adapters:
            if isinstance(adapter, Adapter):
                down = adapter.down
                down.assign(generator.normal(0, adapter.natural_scale(), down.shape))
        described = None
        if sample is not None:
            if tied := network.merging_problems(trace_usage(base, sample).shared):
                raise CertificationError(tied)
            described = outputs.describe_outputs(base, sample)
        network.settings["merges_draws"] = _merging_is_exact(network, sample, generator)

    stochastic = _around(network, described, not earlier and prior_scale is None, seed)
    for each, adapter in zip(stochastic.distributions, network.adapters, strict=True):
        noise = _TRAINED_ADAPTER_NOISE if earlier else _NEW_ADAPTER_NOISE
        if isinstance(adapter, HeadUpdate) and not earlier:
            noise = families.HEAD_SHARE if adapter is network.adapters[-1] else families.BODY_SHARE
        scale = prior_scale or noise * adapter.natural_scale()
        each.start_at_prior(scale, families.optimizer_gain(scale, is_trained=bool(earlier)))
    converting.seal(
        stochastic, model, prior_rows, prior_source, candidates, adapted_elsewhere=declared
    )
    return stochastic


def save_adapters(model: StochasticModel, path: files.FilePath) -> None:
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
        "base_signature": outputs.signature(model.network.base),
    }
    arrays: dict[str, Any] = {f"weight_{i}": w.numpy() for i, w in enumerate(_own_weights(model))}
    model.record.save_own_variables(arrays)
    text = files.json_text("adapters file", FORMAT_VERSION, header)
    archive = io.BytesIO()
    np.savez(archive, header=np.frombuffer(text.encode(), np.uint8), **arrays)
    files.write_atomically(path, archive.getvalue())


def load_adapters(base: keras.Model, path: files.FilePath) -> StochasticModel:
    """Returns the stochastic model that `save_adapters` stored, on top of `base`.

    Args:
        base: the network that was given to `add_lora`.
        path: the file.

    Raises:
        CertificationError: if `base` does not have the weights that the adapters were made for.
    """
    declarations.check_model(base)
    name = printable(os.fspath(path))
    damaged = ValueError(f"{name} is cut short or was not written by `save_adapters`.")
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            text = arrays["header"].tobytes()
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, AttributeError) as error:
            raise damaged from error
    header, _ = files.parse_json(text, name, "adapters file", FORMAT_VERSION)
    identities = [identity := _identity(base)]
    if preprocessor_of(base):  # Format 1 also counted the preprocessor's packer, if that had run.
        identities.append({**identity, "layers": identity["layers"] + 1})
    is_same = header.get("base") in identities
    if not (is_same and outputs.has_signature(base, header.get("base_signature", []))):
        raise CertificationError(
            f"The adapters in {name} were made for another base model. Load the same preset, and "
            "build the same layers around it."
        )
    try:
        network = Adapted.stored(base, header["settings"])
        model = _around(network, header["outputs"], header.get("learns_scales", False), None)
        if header.get("inherits"):
            model = model.successor(model.network, None)
        for number, weight in enumerate(_own_weights(model)):
            weight.assign(arrays[f"weight_{number}"])
        model.record.load_own_variables(arrays)
    except (KeyError, IndexError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise damaged from error
    if model.record.facts.preprocessor not in ("", preprocessor_digest(base)):
        raise CertificationError(
            f"The adapters in {name} were made for a Task with another preprocessor. Give this one "
            "the same vocabulary and settings, such as `sequence_length`."
        )
    return model


def _around(
    network: Adapted, described: list[outputs.OutputInfo] | None, learns: bool, seed: int | None
) -> StochasticModel:
    """The model that draws the adapters' weights. `learns`: whether their prior scales train."""
    choices = selection.choose_weights(network, Update)
    learnt = [learns] * len(choices)
    return StochasticModel(network, Settings(choices, described, learnt_scales=learnt), seed)


def _check_continuation(earlier: StochasticModel, prior_data: Any) -> None:
    if not isinstance(earlier.network, Adapted):
        raise ValueError("`model` has been through `make_stochastic`. Pass the original network.")
    if prior_data is None:
        raise CertificationError(
            "`model` has adapters already. To make them the centre of a new prior, pass every row "
            "that they were trained or validated on as `prior_data`."
        )
    if not earlier.is_as_converted():
        raise CertificationError(
            "The base model changed after `add_lora`, on rows unknown. Start again from the base."
        )


def _targets(base: keras.Model, selector: Any) -> list[tuple[int, str]]:
    parts = graph.layers_of(base)
    if any(isinstance(part.layer, Stochastic | Adapted) for part in parts):
        raise ValueError("`model` has stochastic layers or adapters. Pass a plain network.")
    chosen = None if selector is None else selection.selected_weights(parts, selector)
    dense = [(number, part) for number, part in enumerate(parts) if type(part.layer) in ADAPTABLE]

    def is_target(layer: keras.Layer) -> bool:
        if chosen is None:
            return layer.name in _QUERY_AND_VALUE
        return any(id(weight) in chosen for weight in layer.weights)

    targets = [(number, part.path) for number, part in dense if is_target(part.layer)]
    if not targets:
        missing = "no query or value projection" if chosen is None else "none among `layers`"
        raise ValueError(
            f"`add_lora` adapts Dense and EinsumDense layers, and found {missing}. Name some with "
            f"`layers=`: the model has {some([part.path for _, part in dense]) or 'none'}."
        )
    return targets


def _merging_is_exact(network: Adapted, sample: Nest, generator: np.random.Generator) -> bool:
    """Compares one pass for two draws with a pass for each, which is always right.

    They differ if an adapted layer's first axis is not the batch, for example.
    """
    if sample is None:
        log_slower_path(network.name, _UNMERGED, "there are no rows to try one pass on")
        return False
    rows = keras.tree.map_structure(lambda a: a[np.arange(6).reshape(2, 3) % len(a)], sample)
    inputs, key = to_tensors(rows), backend.new_key(generator)
    draws = []
    for each in network.adapters:
        for weight in each.weights:
            changes = generator.normal(0, each.natural_scale() / 3, (2, *weight.shape))
            draws.append((weight, weight.numpy() + changes))

    def run(merged: bool, order: int = 1) -> np.ndarray:
        network.settings["merges_draws"] = merged
        weights = [(variable, to_tensors(values[::order])) for variable, values in draws]
        leaves = keras.tree.flatten(run_draws(network, weights, inputs, key).outputs)
        return np.concatenate([as_array(leaf, np.float64).ravel() for leaf in leaves])

    reference = run(merged=False)
    try:
        found, swapped = run(merged=True), run(merged=True, order=-1)
    except Exception as error:  # The shapes do not fit, in whichever way the back end says so.
        log_slower_path(network.name, _UNMERGED, f"one pass fails: {first_cause(error)[:-1]}")
        return False
    allowed = outputs.rounding_tolerance(network) * np.abs(swapped - reference).max()
    if np.abs(found - reference).max() < allowed:
        return True
    log_slower_path(network.name, _UNMERGED, "one pass gives other outputs")
    return False


def _identity(base: keras.Model) -> dict[str, Any]:
    return {"digest": weights_digest(base), "layers": len(graph.layers_of(base))}


def _own_weights(model: StochasticModel) -> list[keras.Variable]:
    owners = [*model.network.adapters, *model.distributions]
    weights = [weight for owner in owners for weight in owner.weights]
    return [*weights, *model.bound_state.lasting_weights(), *model.noise.weights]
