"""What a network must be, and be declared to be, to become a prior, and signs that it is not."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from scipy import stats

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import some
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import graph, keras_private, tasks
from keras_pacbayes.backend.graph import Located
from keras_pacbayes.backend.inputs import input_form
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.data.footprint import declared_sets
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import open_source
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models.distribution import WeightDistribution
from keras_pacbayes.models.stochastic_model import StochasticModel

REMEDY = (
    "Pass the rows that it was trained on as `prior_data=`, and certify others. If they "
    'come from other data altogether, pass `prior_source="pretrained"`.'
)

_LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.IntegerLookup)

_FEWEST_TO_JUDGE = 16
_FRESH_VALUES = 1024
_MOST_OUTLIERS = 10
_FALSE_ALARM = 1e-3

_BATCH_SIZE = 1024
_WITHOUT_LIMIT = {
    "max_tokens": None,
    "vocabulary_size": None,
    "pad_to_max_tokens": False,
    "output_mode": "int",
    "sparse": False,
}

_IF_FROM_ELSEWHERE = (
    "give `fit_and_certify` a layer that is not adapted yet. If it comes from other data "
    "altogether, as in a downloaded model, declare that with `held_out=True`."
)


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`model` must be a Keras 3 model. Wrap a single layer in `keras.Sequential`. "
            f"Received: an object of type {type(model).__name__}"
        )
    if graph.layers_in(model, StochasticModel):
        raise ValueError("`model` has been through `make_stochastic` already. Use it as it is.")
    if not model.built or not model.weights:
        raise ValueError(
            "`model` has no weights. Start it with `keras.Input`, or call it once on a batch."
        )
    graph.reject_torch_modules(model)
    check_preprocessor(model)
    reject_unadapted(model)
    parts = graph.layers_of(model)
    weighted = [part for part in parts if part.layer.weights]
    if float8 := [part.path for part in weighted if part.layer.quantization_mode == "float8"]:
        raise ValueError(
            f"{some(float8)} computes in float8, whose scales Keras fits to the training rows "
            "outside the posterior. Use float32 or a mixed policy, or bound the model as it is "
            "with `holdout_bound`."
        )
    if stateful := [part.path for part in parts if getattr(part.layer, "stateful", None) is True]:
        raise CertificationError(
            f"{some(stateful)} carries state from batch to batch, so examples are not scored "
            "independently. Remove `stateful=True`, and make each whole sequence one example."
        )
    if broken := non_finite_weights(model):
        raise ValueError(
            f"`model` has NaN or infinite weights in {some(broken)}. Train it again with a lower "
            "learning rate, or load an earlier checkpoint."
        )


def non_finite_weights(network: keras.Layer) -> list[str]:
    return [
        f"{part.path}/{weight.name}"
        for part, weights in graph.weights_of(network)
        for weight in weights
        if keras.backend.is_float_dtype(weight.dtype) and not np.isfinite(weight.numpy()).all()
    ]


def check_preprocessor(network: keras.Model) -> None:
    """A Task's preprocessor runs outside its network, so no draw or gradient reaches it."""
    if (preprocessor := tasks.preprocessor_of(network)) is None:
        return
    if not isinstance(preprocessor, keras.Layer):
        raise ValueError(
            f"The preprocessor of {network.name!r} is no Keras layer, so it cannot be saved or "
            "identified. Make it one, or apply it yourself and set `preprocessor` to None."
        )
    if any(keras_private.own_parameters(part.layer) for part in graph.layers_of(preprocessor)):
        raise ValueError(
            f"The preprocessor of {network.name!r} has trainable weights, which `fit` does not "
            "reach. Move those layers into the backbone."
        )


def reject_unadapted(network: keras.Model) -> None:
    if empty := [p.path for p in graph.layers_of(network) if is_unadapted(p.layer)]:
        raise CertificationError(
            f"{some(empty)} is not adapted, so it has no vocabulary or bins. Give them to its "
            "constructor, or call its `adapt` on rows that you will not certify and declare those: "
            "as `prior_data=` for a prior, or as `trained_on=` for a plain model. "
            "`fit_and_certify` adapts it for you, if it splits the rows."
        )


def checked_declaration(
    model: keras.Model,
    prior_data: Any,
    prior_source: str | None,
    held_out: bool,
    pays: bool = False,
) -> list[str]:
    """Returns the adapted layers that only `held_out` vouches for. `pays`: for its scalers."""
    if not isinstance(held_out, bool | np.bool_):
        raise ValueError(f"`held_out` must be True or False. Received: held_out={held_out!r}")
    if prior_source is not None:
        checks.choice("prior_source", prior_source, ("untrained", "pretrained"))
    elif prior_data is None:
        raise CertificationError(
            "Say what the network has seen, since it must not have started from the rows to be "
            "certified: pass `prior_data=` with every row that shaped it, or "
            '`prior_source="untrained"` or `prior_source="pretrained"`.'
        )
    if prior_source == "untrained":
        if prior_data is not None:
            raise ValueError(
                '`prior_source="untrained"` contradicts `prior_data`. Pass only the true one.'
            )
        if signs := signs_of_training(model):
            raise CertificationError(
                f'`prior_source="untrained"` was declared, but the network {" and ".join(signs)}. '
                + REMEDY
            )
    adapted = [part for part in adapted_layers(model) if not (pays and is_scaler(part.layer))]
    paths = [part.path for part in adapted]
    if held_out or not adapted:
        return paths
    if prior_data is None:
        raise CertificationError(
            f"The network has a vocabulary, bins or a scaler in {some(paths, 3)} that was adapted "
            "on unknown rows. If any of those is certified, the bound can be false. Pass them as "
            f"`prior_data=` and certify others, or {_IF_FROM_ELSEWHERE}"
        )
    is_own_split = isinstance(prior_data, Rows)
    if not is_own_split and (found := _unexplained_entries(model, adapted, prior_data)):
        raise CertificationError(
            [
                f"The vocabulary of {path!r} has {some(entries, 3)}, which no row of `prior_data` "
                "has, so it was adapted on other rows too. If any of those is certified, the bound "
                f"can be false. Adapt it on `prior_data` alone, or {_IF_FROM_ELSEWHERE}"
                for path, entries in found.items()
            ]
        )
    return []


def signs_of_training(network: keras.Model) -> list[str]:
    """Each entry completes "the network ..."."""
    signs = []
    layers = graph.layers_of(network)
    optimizers = [getattr(part.layer, "optimizer", None) for part in layers]
    steps = sum(int(optimizer.iterations.numpy()) for optimizer in optimizers if optimizer)
    if steps:
        signs.append(f"has taken {steps:,} optimizer steps")
    moved = [part.path for part in layers if _has_left_initial_state(part.layer)]
    if moved:
        signs.append(f"has weights that no longer match their initialisers in {some(moved, 3)}")
    return signs


def adapted_layers(network: keras.Model) -> list[Located]:
    """Those with a vocabulary, bins or statistics that no constructor was given.

    Keras keeps no trace of the rows that they came from, but a saved file still shows this much.
    """

    def is_adapted(layer: keras.Layer) -> bool:
        if is_unadapted(layer):
            return False
        if isinstance(layer, keras.layers.Normalization):
            return layer.input_mean is None and not is_idle(layer)
        if isinstance(layer, keras.layers.Discretization):
            return layer.num_bins is not None
        return graph.is_lookup(layer) and not keras_private.was_given_vocabulary(layer)

    return graph.outermost([part for part in graph.layers_of(network) if is_adapted(part.layer)])


def adapted_scalers(network: keras.Model) -> list[Located]:
    """The adapted layers that can be rounded and paid for."""
    return [part for part in adapted_layers(network) if is_scaler(part.layer)]


def is_scaler(layer: keras.Layer) -> bool:
    return type(layer) is keras.layers.Normalization


def is_idle(layer: keras.Layer) -> bool:
    """Whether it is a `Normalization` that was never adapted, which Keras runs as the identity."""
    if not isinstance(layer, keras.layers.Normalization) or layer.input_mean is not None:
        return False
    if not layer.built:
        return True
    return bool(np.all(layer.adapt_mean.numpy() == 0) and np.all(layer.adapt_variance.numpy() == 1))


def is_unadapted(layer: keras.Layer) -> bool:
    """Whether it cannot run before `adapt`, for want of a vocabulary or bins."""
    if isinstance(layer, keras.utils.FeatureSpace):
        return keras_private.awaits_adapting(layer)
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is None
    return isinstance(layer, _LOOKUPS) and not layer.get_vocabulary(include_special_tokens=False)


def looks_new(layer: keras.Layer) -> bool:
    """Whether a layer with a matrix has yet to be trained, in a network of which some has been."""
    weights = graph.parameters_among(layer, keras_private.own_weights(layer))
    if layer.quantization_mode or all(len(weight.shape) < 2 for weight in weights):
        return False
    return all(_comes_from(layer, weight) for weight in weights)


def is_as_initialised(layer: keras.Layer, if_unknown: bool) -> bool:
    """Whether every weight is constant, or is the very draw that its initializer's seed gives."""
    for part, weights in graph.weights_of(layer):
        for weight in graph.parameters_among(part.layer, weights):
            values = np.asarray(weight.numpy(), np.float32)
            initializer = getattr(part.layer, f"{weight.name}_initializer", None)
            if np.isin(values, (0, 1)).all() and (values.ndim < 2 or np.ptp(values) == 0):
                is_new = True
            elif initializer is None:
                is_new = if_unknown
            elif isinstance(getattr(initializer, "seed", None), int):
                draw = as_array(initializer(values.shape, weight.dtype), np.float32)
                if isinstance(part.layer, keras.layers.EinsumDense) and draw.size > 1:
                    draw = draw * values.std() / draw.std()  # It counts its fans in its own way.
                is_new = np.allclose(draw, values, 1e-5, 1e-8)
            else:
                is_new = values.size > 1 and np.ptp(values) == 0
            if not is_new:
                return False
    return True


def _comes_from(layer: keras.Layer, weight: keras.Variable) -> bool:
    kernel = np.asarray(weight.numpy(), np.float32)
    has_ones = getattr(layer, "unit_forget_bias", False) and weight.name == "bias"
    if np.isin(kernel, (0, 1) if has_ones else 0).all():
        return True
    name = weight.name.removesuffix("_kernel")  # As in a recurrent cell.
    initializer = getattr(layer, f"{name}_initializer", None)
    if not isinstance(initializer, keras.Initializer):
        return False
    if not hasattr(initializer, "seed"):
        return np.array_equal(as_array(initializer(kernel.shape)), kernel)
    if isinstance(initializer.seed, int):
        draw = as_array(initializer(kernel.shape), np.float32)
        factor = np.vdot(draw, kernel) / np.vdot(draw, draw)  # EinsumDense counts its own fans.
        if np.allclose(factor * draw, kernel, 1e-5, 1e-8):
            return isinstance(layer, keras.layers.EinsumDense) or bool(np.isclose(factor, 1))
        if kernel.size >= _FEWEST_TO_JUDGE and factor > 0.9:  # It started there, and has moved.
            return False
    # A layer that was loaded has forgotten its seed, and only the values' distribution can tell.
    if kernel.size < _FEWEST_TO_JUDGE or len(np.unique(kernel)) < kernel.size / 2:
        return False
    seeds = range(math.ceil(_FRESH_VALUES / kernel.size))
    twins = (type(initializer).from_config({**initializer.get_config(), "seed": s}) for s in seeds)
    fresh = np.concatenate([as_array(twin(kernel.shape)).ravel() for twin in twins])
    # On average at most one new value exceeds all of as many others.
    outliers = np.sum(np.abs(kernel) > np.abs(fresh).max())
    if outliers > _MOST_OUTLIERS or np.abs(kernel).max() > 2 * np.abs(fresh).max():
        return False
    return bool(stats.ks_2samp(kernel.ravel(), fresh, method="asymp").pvalue > _FALSE_ALARM)


def _has_left_initial_state(layer: keras.Layer) -> bool:
    if isinstance(layer, WeightDistribution):
        return layer.has_moved
    constant = keras.initializers.Zeros | keras.initializers.Ones
    return any(
        not np.isin(weight.numpy(), (0, 1)).all()  # An LSTM's "zero" bias holds ones too.
        for weight in layer.weights
        if isinstance(getattr(layer, f"{weight.name}_initializer", None), constant)
        and id(getattr(layer, weight.name, None)) == id(weight)
    )


def _unexplained_entries(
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
            _adapt_twins(network, layers, twins, prior_data)
        for (layer, path, _), twin in zip(lookups, twins, strict=True):
            met = set(twin.get_vocabulary(include_special_tokens=False))
            entries = layer.get_vocabulary(include_special_tokens=False)
            if met and (others := [str(entry) for entry in entries if entry not in met]):
                found[path] = others
    return found


def _adapt_twins(
    network: keras.Model, layers: list[keras.Layer], twins: list[keras.Layer], prior_data: Any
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

    form = input_form(network)
    sources = (
        open_source(given.x, given.y, form, needs_labels=False).prepared()
        for given in declared_sets(prior_data, form, "prior_data")
    )
    for x in (batch.x for source in sources for batch in source.batches_of(_BATCH_SIZE)):
        if not last_call:  # Two rows go all the way, to count the calls.
            run(keras.tree.map_structure(lambda leaf: leaf[:2], x))
            last_call = calls
        if not last_call:
            return
        calls = 0
        run(x)
    for twin in twins:
        twin.finalize_state()
