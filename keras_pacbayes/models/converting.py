"""`make_stochastic`, `next_stage`, and adopting a plain model of `kpb.layers`."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._text import some
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import graph, keras_private, outputs
from keras_pacbayes.backend.adapters import Adapted, merged_into_base
from keras_pacbayes.backend.copying import faithful_copy
from keras_pacbayes.backend.inputs import check_inputs, input_form
from keras_pacbayes.data.arrays import without_blanks
from keras_pacbayes.data.footprint import Footprint, footprint_of, read_declared
from keras_pacbayes.data.sources import prepare
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.models import declarations, families, history, scalers, selection, views
from keras_pacbayes.models.digests import frozen_digests, preprocessor_digest
from keras_pacbayes.models.families import FAMILIES
from keras_pacbayes.models.layers import Stochastic, wrapper_problems
from keras_pacbayes.models.objective import Companion, companion_of, inherited_records
from keras_pacbayes.models.record import Facts
from keras_pacbayes.models.stochastic_model import Settings, StochasticModel
from keras_pacbayes.models.tfp import TfpDistribution, tfp_settings

_SAMPLE_ROWS = 4

_CONVERT = "Pass the model through `make_stochastic`"
_FITTED = (keras.layers.BatchNormalization, keras.layers.Normalization)


def make_stochastic(
    model: keras.Model,
    *,
    prior_data: Any = None,
    prior_source: str | None = None,
    held_out: bool = False,
    prior_scale: float | Mapping[str, float] | None = None,
    scale_mode: str = "absolute",
    prior_scale_grid: Sequence[float] | None = None,
    prior_candidates: int = 1,
    distribution: str = "normal",
    prior: Any = None,
    posterior: Any = None,
    layers: Any = None,
    subspace: int | None = None,
    scale_per_unit: bool | None = None,
    train_batch_norm: bool = False,
    seed: int | None = None,
) -> StochasticModel:
    """Returns a stochastic copy of `model`, with its prior centred on `model`'s weights.

    The posterior starts at the prior. Weights that do not become stochastic are frozen. A layer
    from `kpb.layers` that has trained keeps its posterior, which becomes its prior too.

    Args:
        model: a built Keras model of any kind. It is left as it was.
        prior_data: every row that shaped `model`, validation rows too, before augmentation and in
            the form that `model` takes: `(x, y)`, `(x, y, groups)`, a dataset, or a list of them.
        prior_source: "untrained" if `model` has seen no data, or "pretrained" to attest that the
            rows it saw, beyond any `prior_data`, are independent of those to be certified.
        held_out: declares that a vocabulary or scaler in `model` was adapted on other data than
            the rows to be certified, as in a downloaded model. Such a layer needs this or
            `prior_data`. Certificates then say that it was declared and not checked. In an
            untrained network a `Normalization` needs neither: it is rounded and paid for.
        prior_scale: one number, or a dict by layer name. By default a trained layer gets 2% of its
            weights' size, and a new layer's scale is learnt, at a price of 5.5 nats.
        scale_mode: "absolute"; "fan_in" divides `prior_scale` by the root of the layer's fan-in;
            "weight_size" multiplies it by the layer's root-mean-square weight.
        prior_scale_grid: scales from which each layer picks the one that suits its posterior
            best, at a price of log(len(grid)) nats per layer. `prior_scale` sets where it starts.
        prior_candidates: how many priors, all fixed without the bound's rows, you will try in all.
            The price is log(prior_candidates) nats, and a hold-out bound divides its delta by it.
            To choose among their certificates, also pass `attempts` to `certify`.
        distribution: "normal" or "laplace".
        prior: in its place, a scalar TensorFlow Probability distribution for each weight, in units
            of `prior_scale` about the weight's centre. The default is the standard normal.
        posterior: a TFP class: `Normal` (the default), `Laplace`, `Logistic`,
            `MultivariateNormalDiagPlusLowRankCovariance` or `MultivariateNormalTriL`.
        layers: which layers become stochastic, with all inside them: a name, a type, a layer, a
            function from a layer to a bool, or a list of those. The default is all trainable ones.
        subspace: confines prior and posterior to a random subspace of about this dimension, shared
            out between the layers.
        scale_per_unit: whether the weights into one unit of a Dense layer share one scale of a
            Gaussian posterior. That halves the work, and loosens a certificate from a random prior
            a little. By default they do in layers of 131,072 weights or more.
        train_batch_norm: let BatchNormalization update its statistics. `certify` then refuses.
        seed: seeds the training noise.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> make_stochastic(net, prior_source="untrained").kl()
    0.0
    """
    declarations.check_model(model)
    pays = (
        prior_source == "untrained" and not held_out and bool(declarations.adapted_scalers(model))
    )
    declared = declarations.checked_declaration(model, prior_data, prior_source, held_out, pays)
    checks.choice("distribution", distribution, FAMILIES)
    checks.choice("scale_mode", scale_mode, families.SCALE_MODES)
    if scale_mode != "absolute" and prior_scale is None:
        raise ValueError(f"`scale_mode={scale_mode!r}` needs a `prior_scale` to apply to.")
    candidates = checks.integer("prior_candidates", prior_candidates)
    seed = checks.optional_integer("seed", seed, minimum=0)
    grid = _checked_grid(prior_scale_grid)
    choices = selection.choose_weights(model, layers)
    options = {"`prior`": prior, "`posterior`": posterior, "`prior_scale`": prior_scale}
    options["`scale_per_unit`"] = scale_per_unit
    given = [name for name, value in options.items() if value is not None]
    if given and not any(choice.positions for choice in choices):
        raise ValueError(
            f"No layer takes {' or '.join(given)}, because `kpb.layers` keep their own settings. "
            "Give it to those layers."
        )
    subspace = checks.optional_integer("subspace", subspace)
    tfp = tfp_settings(prior, posterior, distribution)
    if tfp and (grid or subspace):
        raise ValueError("`prior` and `posterior` take no `prior_scale_grid` or `subspace`.")
    is_gaussian = distribution == "normal" and not (tfp or subspace or grid)
    families.check_scale_per_unit(scale_per_unit, is_gaussian)
    if subspace and not all(choice.positions for choice in choices):
        raise ValueError("`subspace` does not apply to `kpb.layers`. Use plain Keras layers.")
    sizes = [sum(math.prod(weight.shape) for weight in choice.weights) for choice in choices]
    dimensions = families.share_dimensions(subspace, sizes) if subspace else []
    is_new = selection.newness(prior_source)
    prior_scales, learnt_scales = selection.choose_scales(
        choices, prior_scale, scale_mode, is_new, bool(grid)
    )
    prior_rows, sample = read_prior_rows(model, prior_data)
    network = _independent_copy(model, sample, may_share=not pays)
    price = scalers.round_and_price(network) if pays else 0.0
    for layer in graph.layers_in(network, Stochastic):
        if layer.weight_distribution.has_moved:
            layer.keep_as_prior()
    compiled = None if prior_source == "untrained" else getattr(model, "loss", None)
    described = None if sample is None else outputs.describe_outputs(network, sample, compiled)
    form = (distribution, grid, bool(train_batch_norm), dimensions)
    per_unit = [
        is_gaussian
        and bool(choice.weights)
        and families.has_scale_per_unit(choice.layer, choice.weights, scale_per_unit)
        for choice in choices
    ]
    settings = Settings(
        choices, described, *form, tfp=tfp, learnt_scales=learnt_scales, scales_per_unit=per_unit
    )
    stochastic = StochasticModel(network, settings, seed)
    for each, scale, choice in zip(stochastic.distributions, prior_scales, choices, strict=True):
        if not choice.positions and choice.layer.weight_distribution.has_moved:
            continue  # Its prior is what it has learnt.
        if each.scale_grid:
            scale = grid[int(np.argmin(np.abs(np.log(np.array(grid) / scale))))]
        # The noise of a trained layer is tiny, unless the user chose it for a pretrained one.
        is_given = prior_scale is not None or bool(grid) or not choice.positions
        is_trained = not is_new(choice.layer) and (prior_data is not None or not is_given)
        each.start_at_prior(scale, families.optimizer_gain(scale, is_trained, each.learns_scale))
    facts = {"adapted_elsewhere": declared, "scaler_price": price}
    seal(stochastic, model, prior_rows, prior_source, candidates, **facts)
    return stochastic


def next_stage(
    model: StochasticModel,
    *,
    prior_data: Any = None,
    prior_candidates: int = 1,
    seed: int | None = None,
) -> StochasticModel:
    """Returns a new model whose prior is `model`'s posterior, to train and certify on other rows.

    Every row that `model` was trained or certified on counts as seen by the new prior. To carry
    its certificate over, pass that to `certify` as `previous=`.

    Args:
        model: a stochastic model. It is left as it was.
        prior_data: the rows that `model` was trained on, as for `make_stochastic`. They are needed
            only if they came in groups, or as a dataset, or in a custom loop.
        prior_candidates: how many models you will try as the prior for the same new rows.
        seed: seeds the training noise.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> next_stage(kpb.make_stochastic(net, prior_source="untrained")).kl()
    0.0
    """
    model = views.require_stochastic(model, "next_stage")
    candidates = checks.integer("prior_candidates", prior_candidates)
    seed = checks.optional_integer("seed", seed, minimum=0)
    if any(isinstance(each, TfpDistribution) for each in model.distributions):
        raise ValueError("`next_stage` does not take a model with `prior=` or `posterior=`.")
    if not model.is_as_converted() or model.live_statistics():
        raise CertificationError(
            "The prior, a frozen weight or a statistic of `model` changed after `make_stochastic`. "
            "`audit(model)` names it."
        )
    if model.has_unseen_training() and prior_data is None:
        raise CertificationError(
            "`model` was trained on a dataset or in a custom loop, so its rows were not recorded. "
            "Pass them as `prior_data`."
        )
    record, network = model.record, model.network
    declared = Footprint.empty() if prior_data is None else read_prior_rows(network, prior_data)[0]
    rows = record.prior_rows.merged(record.used_rows, other_rows=True).merged(declared)

    if isinstance(network, Adapted):
        copy = Adapted(network.base, **network.settings)
    else:
        copy = faithful_copy(network, outputs.made_up_inputs(network))
    for layer in graph.layers_in(copy, Stochastic):
        layer.keep_as_prior()
    stage = model.successor(copy, seed)
    for each, earlier in zip(stage.distributions, model.distributions, strict=True):
        each.inherit(earlier)
    source = record.facts.source
    source = None if source == "untrained" and rows.rows else source
    centre = [(variable, variable.value) for variable in model.centres()]
    seal(
        stage,
        model,
        rows,
        source,
        candidates,
        adapted_elsewhere=record.facts.adapted_elsewhere,
        scaler_price=record.facts.scaler_price,
        outputs=record.facts.outputs,
        class_names=record.facts.class_names,
        parent=model.digest(),
        parents_tried=candidates,
        parent_signature=outputs.signature(*merged_into_base(network, centre)),
    )
    return stage


def adopted(network: keras.Model) -> StochasticModel:
    """The view that trains it. The first call adds a companion, and records an untrained prior."""
    layers, companion = graph.layers_in(network, Stochastic), companion_of(network)
    _check_weights(network, layers)
    if companion is not None:
        _check_same_model(network, layers, companion)
        if companion.record.facts.digests:  # A clone has a companion, but no record yet.
            return views.trained_as_view(network, companion)
    declarations.check_model(network)
    _check_untrained(network, layers)
    described = _checked_outputs(network)
    price = scalers.round_and_price(network)
    if companion is None:
        companion = Companion(described)
        keras_private.add_sublayer(layers[0], "companion", companion)
    choices, is_new = selection.choose_weights(network, None), selection.newness("untrained")
    first_scales, _ = selection.choose_scales(choices, None, "absolute", is_new)
    for layer, scale in zip(layers, first_scales, strict=True):
        layer.training_state.team, each = companion.token, layer.weight_distribution
        each.start_at_prior(scale, families.optimizer_gain(scale, False, each.learns_scale))
    view = views.trained_as_view(network, companion)
    seal(view, network, Footprint.empty(), "untrained", scaler_price=price)
    return view


def read_prior_rows(model: keras.Model, prior_data: Any) -> tuple[Footprint, Nest | None]:
    """Their footprint, and a few inputs that the model accepts, real or made up."""
    known = Footprint.empty()
    for record in inherited_records(model):
        known = known.merged(record.prior_rows).merged(record.used_rows)
        if record.facts.unseen_training and prior_data is None:
            raise CertificationError(
                "`model` has layers that were trained on a bound, on rows that were not recorded. "
                "Pass them as `prior_data`."
            )
    if prior_data is None:
        return known, outputs.made_up_inputs(model)
    form = input_form(model)
    sets = read_declared(prior_data, form, "prior_data")
    sample = without_blanks(prepare(sets[-1].probes[0].take(slice(_SAMPLE_ROWS)), form)).x
    check_inputs(model, sample, "prior_data")
    return footprint_of(sets).merged(known), sample


def seal(
    model: StochasticModel,
    origin: keras.Model,
    rows: Footprint,
    source: str | None,
    candidates: int = 1,
    **more: Any,
) -> None:
    """Records the prior, which may not change from here on. `more` are further `Facts`.

    `origin` is the model that it was made from. Whatever that was picked from counts too.
    """
    network, tried = model.network, candidates * history.tries_of(origin)
    digests = [value for _, value in frozen_digests(network, model.distributions)]
    facts = Facts(source, tried, digests, preprocessor=preprocessor_digest(network), **more)
    # Unlike a converted copy, the network behind a view is the user's to extend or wrap.
    if views.is_view(model) or graph.has_users_code(network):
        facts.signature = outputs.signature(network)
    model.record.facts, model.record.prior_rows = copy.deepcopy(facts), rows


def _checked_grid(grid: Any) -> list[float]:
    if grid is None:
        return []
    if np.ndim(grid) != 1 or not len(grid):
        raise ValueError(f"`prior_scale_grid` must be a list of scales. Received: {grid!r}")
    # Rounded as the scale's variable will be, so that the KL starts at exactly 0.
    return sorted({float(np.float32(selection.check_scale("prior_scale_grid", s))) for s in grid})


def _independent_copy(network: keras.Model, sample: Nest | None, may_share: bool) -> keras.Model:
    """A copy, or with a warning the network itself where none can be made.

    Sharing is safe: nothing here writes to the network, and `certify` notices if others do.
    """
    try:
        return faithful_copy(network, sample)
    except ValueError as problem:
        if graph.layers_in(network, Stochastic) or not may_share:
            raise
        warnings.warn(
            f"{problem} Until then the stochastic model shares the original's layers: do not train "
            "the original any further, and save with `save_weights`.",
            stacklevel=3,
        )
        return network


def _check_same_model(
    network: keras.Model, layers: Sequence[Stochastic], companion: Companion
) -> None:
    is_one_team = all(layer.training_state.team == companion.token for layer in layers)
    if not (is_one_team and outputs.has_signature(network, companion.record.facts.signature)):
        raise CertificationError(
            "`model` has layers that were given to `PacBayesLoss` before, in a model that "
            "computed something else. Build the whole model from new layers, and then make the "
            f"loss. {_CONVERT} to keep what they have learnt."
        )


def _check_weights(network: keras.Model, layers: Sequence[Stochastic]) -> None:
    weights = [
        (p, own) for p, own in graph.weights_of(network) if not declarations.is_scaler(p.layer)
    ]
    if fitted := [part.path for part, own in weights if own and isinstance(part.layer, _FITTED)]:
        raise CertificationError(
            f"The statistics of {some(fitted)} are fitted to data, which the KL would not pay for. "
            f"Use LayerNormalization, GroupNormalization or Rescaling. {_CONVERT} if they are to "
            "stay frozen, and say there where they come from."
        )
    inside = {id(weight) for layer in layers for weight in layer.weights}
    if outside := [part.path for part, own in weights if not inside >= set(map(id, own))]:
        raise CertificationError(
            f"The weights of {some(outside)} are not stochastic, so the KL would not pay for what "
            f"they learn. Wrap them in `kpb.layers.Stochastic`. {_CONVERT} if they are to stay "
            "frozen, and say there where they come from."
        )


def _check_untrained(network: keras.Model, layers: Sequence[Stochastic]) -> None:
    """Stricter than for `prior_source="untrained"`, since here nobody has declared it."""
    signs = declarations.signs_of_training(network)
    parts = declarations.adapted_layers(network)
    if adapted := [part.path for part in parts if not declarations.is_scaler(part.layer)]:
        signs.append(f"has a vocabulary or bins from outside the constructor in {some(adapted, 3)}")
    used = [
        layer.name
        for layer in layers
        if not declarations.is_as_initialised(layer.layer, not layer.training_state.came_built)
    ]
    if used and not signs:
        signs = [f"has weights in {some(used, 3)} that cannot be told to be new"]
    if signs:
        raise CertificationError(
            "Without conversion the prior must be untrained, but the network "
            f"{' and '.join(signs)}. {_CONVERT}, and say there what it has seen. To go on from a "
            "weights file, make the `PacBayesLoss` and compile first, and then load it."
        )


def _checked_outputs(network: keras.Model) -> list[outputs.OutputInfo]:
    if (inputs := outputs.made_up_inputs(network)) is None:
        raise ValueError("`model` does not say what it takes. Start it with `keras.Input`.")
    if problems := wrapper_problems(network, inputs):
        raise CertificationError(problems)
    return outputs.describe_outputs(network, inputs)
