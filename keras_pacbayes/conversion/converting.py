"""`make_stochastic`."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.conversion import selection
from keras_pacbayes.conversion.requirements import check_model, checked_declaration
from keras_pacbayes.data.blanks import without_blanks
from keras_pacbayes.data.declared import footprint_of, read_declared
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.reading.sources import prepare
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.any_model import attempts_of, candidates_of
from keras_pacbayes.models.companion import inherited_records
from keras_pacbayes.models.digests import frozen_digests
from keras_pacbayes.models.hub.preprocessor_digest import preprocessor_digest
from keras_pacbayes.models.record import Facts
from keras_pacbayes.models.settings import Settings
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import is_view
from keras_pacbayes.network import graph
from keras_pacbayes.network.copying import faithful_copy
from keras_pacbayes.network.inputs import check_inputs, input_form
from keras_pacbayes.network.outputs import describe_outputs, made_up_inputs
from keras_pacbayes.network.signature import signature
from keras_pacbayes.weights import scales
from keras_pacbayes.weights.families import FAMILIES
from keras_pacbayes.weights.tfp.distribution import tfp_settings

_SAMPLE_ROWS = 4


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
    train_batch_norm: bool = False,
    seed: int | None = None,
) -> StochasticModel:
    """Returns a stochastic copy of `model`, with its prior centred on `model`'s weights.

    The posterior starts at the prior. Weights that do not become stochastic are frozen.

    Args:
        model: a built Keras model of any kind. It is left as it was.
        prior_data: every row that shaped `model`, validation rows too, before augmentation and in
            the form that `model` takes: `(x, y)`, `(x, y, groups)`, a dataset, or a list of them.
        prior_source: "untrained" if `model` has seen no data, or "pretrained" to attest that the
            rows it saw, beyond any `prior_data`, are independent of those to be certified.
        held_out: declares that a vocabulary or scaler in `model` was adapted on other data than
            the rows to be certified, as in a downloaded model. Such a layer needs this or
            `prior_data`. Certificates then say that it was declared and not checked.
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
        train_batch_norm: let BatchNormalization update its statistics. `certify` then refuses.
        seed: seeds the training noise.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> make_stochastic(net, prior_source="untrained").kl()
    0.0
    """
    check_model(model)
    declared = checked_declaration(model, prior_data, prior_source, held_out)
    validate.choice("distribution", distribution, FAMILIES)
    validate.choice("scale_mode", scale_mode, scales.SCALE_MODES)
    if scale_mode != "absolute" and prior_scale is None:
        raise ValueError(f"`scale_mode={scale_mode!r}` needs a `prior_scale` to apply to.")
    candidates = validate.integer("prior_candidates", prior_candidates)
    seed = validate.optional_integer("seed", seed, minimum=0)
    grid = _checked_grid(prior_scale_grid)
    choices = selection.choose_weights(model, layers)
    if not any(choice.positions for choice in choices):
        _reject_unused(prior=prior, posterior=posterior, prior_scale=prior_scale)
    subspace = validate.optional_integer("subspace", subspace)
    tfp = tfp_settings(prior, posterior, distribution)
    if tfp and (grid or subspace):
        raise ValueError("`prior` and `posterior` take no `prior_scale_grid` or `subspace`.")
    dimensions = selection.choose_dimensions(choices, subspace)
    learnt = prior_data is not None
    is_new = selection.newness(prior_source, learnt)
    prior_scales, learnt_scales = selection.choose_scales(
        choices, prior_scale, scale_mode, is_new, bool(grid)
    )
    prior_rows, sample = read_prior_rows(model, prior_data)
    network = _independent_copy(model, sample)
    compiled = None if prior_source == "untrained" else getattr(model, "loss", None)
    outputs = None if sample is None else describe_outputs(network, sample, compiled)
    form = (distribution, grid, bool(train_batch_norm), dimensions)
    settings = Settings(choices, outputs, *form, tfp=tfp, learnt_scales=learnt_scales)
    stochastic = StochasticModel(network, settings, seed)
    for each, scale, choice in zip(stochastic.distributions, prior_scales, choices, strict=True):
        if not choice.positions:  # Built by hand, and perhaps trained since.
            each.recentre()
        if each.scale_grid:
            scale = grid[int(np.argmin(np.abs(np.log(np.array(grid) / scale))))]
        each.start_at_prior(scale, scales.optimizer_gain(scale, learnt, each.learns_scale))
    seal(stochastic, model, prior_rows, prior_source, candidates, adapted_elsewhere=declared)
    return stochastic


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
        return known, made_up_inputs(model)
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
    network, tried = model.network, candidates * candidates_of(origin) * attempts_of(origin)
    digests = [value for _, value in frozen_digests(network, model.distributions)]
    facts = Facts(source, tried, digests, preprocessor=preprocessor_digest(network), **more)
    # Unlike a converted copy, the network behind a view is the user's to extend or wrap.
    if is_view(model) or graph.has_users_code(network):
        facts.signature = signature(network)
    model.record.facts, model.record.prior_rows = copy.deepcopy(facts), rows


def assign_all(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _reject_unused(**arguments: Any) -> None:
    if given := [f"`{name}`" for name, value in arguments.items() if value is not None]:
        raise ValueError(
            f"No layer takes {' or '.join(given)}, because `kpb.layers` keep their own settings. "
            "Give it to those layers."
        )


def _checked_grid(grid: Any) -> list[float]:
    if grid is None:
        return []
    if np.ndim(grid) != 1 or not len(grid):
        raise ValueError(f"`prior_scale_grid` must be a list of scales. Received: {grid!r}")
    # Rounded as the scale's variable will be, so that the KL starts at exactly 0.
    return sorted({float(np.float32(selection.check_scale("prior_scale_grid", s))) for s in grid})


def _independent_copy(network: keras.Model, sample: Nest | None) -> keras.Model:
    """A copy, or with a warning the network itself where none can be made.

    Sharing is safe: nothing here writes to the network, and `certify` notices if others do.
    """
    try:
        return faithful_copy(network, sample)
    except ValueError as problem:
        if graph.layers_in(network, Stochastic):
            raise
        warnings.warn(
            f"{problem} Until then the stochastic model shares the original's layers: do not train "
            "the original any further, and save with `save_weights`.",
            stacklevel=3,
        )
        return network
