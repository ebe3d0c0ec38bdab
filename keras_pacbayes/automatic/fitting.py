"""`fit_and_certify`."""

import dataclasses
import math
import warnings
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support import validate
from keras_pacbayes._support.text import some
from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.auditing.reading import Reading
from keras_pacbayes.automatic import early_checks, rates
from keras_pacbayes.automatic.recipe import Recipe
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.remedies import ONE_CALL
from keras_pacbayes.certification.certifying import certify
from keras_pacbayes.conversion import requirements
from keras_pacbayes.conversion.converting import make_stochastic
from keras_pacbayes.conversion.training_signs import adapted_lookups
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.splitting import SplitRule, split_rows
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.copying import faithful_copy
from keras_pacbayes.network.graph import has_own_training
from keras_pacbayes.proofs.options import Options
from keras_pacbayes.proofs.table import requested_proof
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_FEWEST_TO_SPLIT = 20
_POSTERIOR_EPOCHS = 2
_POSTERIOR_RATE, _UNSPLIT_RATE = 1e-3, 5e-3


def fit_and_certify(
    net: keras.Model,
    x: Any,
    y: Any = None,
    prior_source: str | None = None,
    delta: float = 0.05,
    *,
    loss: Any = "zero_one",
    predictor: str = "gibbs",
    prior_data: Any = None,
    prior_fraction: float | None = None,
    attempts: int = 1,
    layers: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    groups: Any = None,
    duplicates: str = "copies",
    from_logits: bool | None = None,
    callbacks: Any = None,
    seed: int = 0,
    verbose: bool = True,
) -> tuple[StochasticModel, Certificate]:
    """Trains a copy of `net` and certifies it, with settings that give a tight bound.

    It splits the rows, trains the prior on one part, puts noise on the last layer, trains the
    posterior on the other part, and certifies that by `method="mixture"`. If `net` is trained
    already, it is also tried as it is, on all rows and with noise on all layers, and the choice is
    paid for. If `net` is compiled, the prior trains with its loss, its `train_step` and a copy of
    its optimizer. Whatever would be refused is refused before any training.

    Args:
        net: a built Keras model or keras-hub Task, which is left as it was. No scaler or
            vocabulary in it, or before it, may have been fitted on `x`.
        x: inputs, or a batched dataset of (inputs, labels). Put any augmentation into `net`, as
            Keras's `Random...` layers.
        y: labels; None with a dataset, or with the texts of a language model.
        prior_source: "untrained" or "pretrained", as for `make_stochastic`.
        delta: the whole probability that the certificate is false.
        loss: a bounded loss, as for `certify`.
        predictor: "gibbs", "draw" (which `export` gives as a plain model) or "vote".
        prior_data: any rows that `net` has seen. They may not be among `x`.
        prior_fraction: the share of the rows for the prior. By default it grows from 0.5 to 0.7
            with their number. With 0, every weight trains on the bound, from `net` as the prior.
        attempts: how many calls, with networks and settings fixed beforehand, you may choose
            among. Each is certified at delta / attempts.
        layers: which layers become stochastic, as for `make_stochastic`.
        epochs: of the prior's training, or without a split, of the posterior's. The default is 30,
            and up to 200 for few rows.
        batch_size: for training on arrays.
        groups: one id per row, where rows share a source.
        duplicates: as for `certify`.
        from_logits: whether the outputs are logits. By default this is read from the model.
        callbacks: for the posterior's `fit`, such as `BoundMonitor`. Keras's
            `LearningRateScheduler` and `ReduceLROnPlateau` also steer the prior's training.
        seed: seeds the split and the posterior's noise.
        verbose: print the progress.

    Returns:
        The stochastic model and its certificate. After a split, `terms` has the "prior_fraction",
        "split_seed" and "split_version" with which `split` gives the certified rows again.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(400, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model, certificate = fit_and_certify(net, x, x[:, 0] > 0, "untrained", verbose=False)
    >>> certificate.n, certificate.bound < 0.15
    (200, True)
    """
    requirements.check_model(net)
    if isinstance(y, str):
        raise ValueError(f"`y` is {y!r}. With a dataset, write `prior_source={y!r}`.")
    requirements.check_declaration(net, prior_data, prior_source)
    if prior_data is None and (adapted := adapted_lookups(net)):
        warnings.warn(
            f"If {some(adapted)} was adapted on any of `x`, the certificate will be void. Adapt it "
            "on other rows, and pass those as `prior_data`.",
            stacklevel=2,
        )
    early_checks.warn_of_idle_scalers(net)
    require_bounded(loss)
    delta = validate.fraction("delta", delta, 0.05)
    validate.choice("predictor", predictor, ("gibbs", "draw", "vote"))
    attempts = validate.integer("attempts", attempts)
    epochs = validate.optional_integer("epochs", epochs)
    batch_size = validate.optional_integer("batch_size", batch_size)
    seed = validate.integer("seed", seed, minimum=0) % 2**53  # Certificates hold floats.
    callbacks = rates.checked_callbacks(callbacks)
    reading = Reading(loss, duplicates, from_logits)

    # Whatever can be refused is refused before any training.
    if prior_fraction != 0:  # Where the conversion would only warn.
        faithful_copy(net, None)
    converted = make_stochastic(
        net, prior_source=prior_source, prior_data=prior_data, layers=layers, seed=seed
    )
    auditor = Auditor(converted, Role.PAC_BAYES)
    rows, scoring = auditor.read_labelled(Given.of(x, y, groups), reading)
    asked = Options(predictor=predictor, method="mixture")
    requested_proof(asked).check_rows(auditor.check(rows, scoring), scoring, asked)
    early_checks.check_scoring(converted, rows, scoring)
    rule = SplitRule(_prior_fraction(prior_fraction, rows.n), seed)
    recipe = Recipe(
        net=net,
        converted=converted,
        prior_source=prior_source,
        prior_data=prior_data,
        reading=reading,
        layers=layers,
        batch_size=batch_size,
        callbacks=callbacks,
        seed=seed,
        verbose=bool(verbose),
    )

    is_split = rule.prior_fraction > 0
    if is_split:
        first, second = split_rows(rows, rule)
        early_checks.check_split(converted, first, second)
        may_be_ready = prior_fraction is None and not recipe.has_new_layers
        model = recipe.learnt(first, epochs, candidates=2 if may_be_ready else 1)
        # Both priors were fixed without their own rows, and each pays for the other.
        if may_be_ready and recipe.held_out(converted, rows, 2) <= recipe.held_out(model, second):
            model, is_split = recipe.unsplit(candidates=2), False
        else:
            rows = second
    else:
        model = recipe.unsplit()

    learns_all = not is_split and (prior_fraction == 0 or recipe.has_new_layers)
    if learns_all and has_own_training(net):
        warnings.warn(
            f"Without a split, {net.name!r} trains on the bound alone, and not by its own "
            "`train_step` or `compute_loss`. With a `prior_fraction`, they train the prior.",
            stacklevel=2,
        )
    training = recipe.training(rows, epochs if learns_all else _POSTERIOR_EPOCHS, callbacks)
    objective = PacBayesLoss(
        model, rows.n, "kl", sampling="local", loss=loss, from_logits=from_logits, delta=delta
    )
    with warnings.catch_warnings():  # This route has its own words for both.
        warnings.filterwarnings("ignore", "The `train_step` and|The posterior has not learnt")
        model.compile(training.adam(_UNSPLIT_RATE if learns_all else _POSTERIOR_RATE), objective)
        training.run(model, verbose)
    found = certify(
        model,
        rows,
        delta=delta,
        method=asked.method,
        predictor=predictor,
        attempts=attempts,
        verbose=verbose,
        **reading._asdict(),
    )
    route = rule._asdict() if is_split else {ONE_CALL: 1}
    return model, dataclasses.replace(found, terms={**found.terms, **route})


def _prior_fraction(wanted: Any, n: int) -> float:
    if wanted is None:
        default = float(np.interp(math.log10(n), (3, 5), (0.5, 0.7)))
        return default if n >= _FEWEST_TO_SPLIT else 0.0
    fraction = validate.probability("prior_fraction", wanted)
    if n - round(fraction * n) < MINIMUM_ROWS:
        raise ValueError(
            f"`prior_fraction={fraction}` leaves fewer than {MINIMUM_ROWS} of the {n:,} "
            "independent examples for the bound. Lower it."
        )
    return fraction
