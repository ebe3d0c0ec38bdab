"""`fit_and_certify`: its checks before any training, and its routes to a certificate."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes.backend import graph
from keras_pacbayes.backend.copying import faithful_copy
from keras_pacbayes.bounds.budget import Budget, divided
from keras_pacbayes.certificates.certificate import ONE_CALL, Certificate
from keras_pacbayes.certificates.evidence import KINDS, MEAN, PRIOR
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given
from keras_pacbayes.data.splitting import SplitRule, split_digest, split_rows, split_size
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import auditing, planning, reading, transferring
from keras_pacbayes.guarantees.classes import declared_names, names_to_learn
from keras_pacbayes.guarantees.holdout import held_out_method
from keras_pacbayes.guarantees.issuing import issue
from keras_pacbayes.guarantees.predictor import Role
from keras_pacbayes.losses.regression import require_bounded
from keras_pacbayes.losses.resolving import loss_config
from keras_pacbayes.models import declarations, selection
from keras_pacbayes.models.certifying import Options, chosen_method
from keras_pacbayes.models.exported import note_export
from keras_pacbayes.models.exporting import export
from keras_pacbayes.models.history import form_of
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.predictors import Fixed, Posterior
from keras_pacbayes.models.record import Record
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.training import prior
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss
from keras_pacbayes.training.recipe import Recipe, Watchers

_POSTERIOR_EPOCHS = 2
_POSTERIOR_RATE, _UNSPLIT_RATE = 1e-3, 5e-3

_PREDICTORS = ("gibbs", "draw", "mean", "vote")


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
    held_out: bool = False,
    prior_fraction: float | None = None,
    attempts: int = 1,
    layers: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    groups: Any = None,
    duplicates: str | None = None,
    prevalence: str | None = None,
    from_logits: bool | None = None,
    callbacks: Any = None,
    seed: int = 0,
    verbose: bool = True,
    class_names: Any = None,
    unlabelled: Any = None,
    unlabelled_groups: Any = None,
) -> tuple[Any, Certificate]:
    """Trains a copy of `net`, and certifies it by the route that gives the tightest bound.

    It splits the rows, adapts and trains the network on one part, and gives the exact hold-out
    bound from the other. If `net` is trained already, it is also tried as it is on all rows, and
    the choice is paid for. If `net` is compiled, it trains with its loss, its `train_step` and a
    copy of its optimizer. Whatever would be refused is refused before any training.

    Args:
        net: a Keras model or keras-hub Task, which is left as it was. Leave its `Normalization`,
            lookups, `TextVectorization` and `FeatureSpace` unadapted: nothing in it, or before it,
            may have been fitted on `x`.
        x: inputs, or a batched dataset of (inputs, labels). Put any augmentation into `net`, as
            Keras's `Random...` layers.
        y: labels or the names of classes; None with a dataset, or a language model's texts.
        prior_source: "untrained" or "pretrained", as for `make_stochastic`.
        delta: the whole probability that the certificate is false.
        loss: a bounded loss, as for `certify`.
        predictor: "mean" is what `model.predict` computes and `export` gives. "gibbs", "draw"
            and "vote" are as for `certify`, with a little noise on the last layer.
        prior_data: any rows that `net` has seen. They may not be among `x`.
        held_out: declares that a vocabulary or scaler which is adapted already comes from other
            data than `x`, as for `make_stochastic`.
        prior_fraction: the share of the rows that train. By default it is 0.6 to 0.85, and
            highest from scratch on many rows. With 0, every weight trains on a PAC-Bayes bound on
            all rows, from `net` as the prior.
        attempts: how many calls, with networks and settings fixed beforehand, you may choose
            among. Each is certified at delta / attempts.
        layers: which layers become stochastic, as for `make_stochastic`.
        epochs: of training. The default is 30,
            and up to 200 for few rows.
        batch_size: for training on arrays.
        groups: one id per row, where rows share a source.
        duplicates: as for `certify`.
        prevalence: as for `certify`, where `prior_data` has other class frequencies than `x`.
        from_logits: whether the outputs are logits. By default this is read from the model.
        callbacks: they follow the network's training, or without a split, the posterior's. If one
            monitors a `val_` value, 15% of the training part is set aside for it. They are given
            no held-out row, and by passing them you declare that they read none themselves.
        seed: seeds the split and the posterior's noise.
        verbose: print the progress.
        class_names: in the order of the outputs. By default, the names in `y` are sorted.
        unlabelled: further inputs from the same distribution. The network then goes on to train on
            all labelled rows, and the bound is carried over to it, as by `transfer`.
        unlabelled_groups: their group ids, where `groups` is given.

    Returns:
        The stochastic model and its certificate, or with `unlabelled`, a plain model. After a
        split, `terms` has the "prior_fraction", "split_seed" and "split_version" with which
        `split` gives the certified rows again.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(400, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> model, certificate = fit_and_certify(net, x, x[:, 0] > 0, "untrained", verbose=False)
    >>> certificate.n, certificate.bound < 0.15
    (149, True)
    """
    if isinstance(y, str):
        raise ValueError(f"`y` is {y!r}. With a dataset, write `prior_source={y!r}`.")
    require_bounded(loss)
    checks.choice("predictor", predictor, _PREDICTORS)
    fresh = None
    if unlabelled is not None:
        fresh = Given.of(Given.of(unlabelled).x, None, unlabelled_groups)
        if predictor in ("draw", "vote"):
            raise ValueError(
                "With `unlabelled` the result is a plain model. Leave `predictor` out."
            )
    elif unlabelled_groups is not None:
        raise ValueError("`unlabelled_groups` needs `unlabelled`.")
    options = Options(
        delta=delta,
        method="mixture",
        loss=loss,
        predictor=MEAN.name if fresh else predictor,
        attempts=attempts,
        duplicates=duplicates,
        prevalence=prevalence,
        from_logits=from_logits,
        verbose=verbose,
    ).checked()
    epochs = checks.optional_integer("epochs", epochs)
    seed = checks.integer("seed", seed, minimum=0) % 2**53  # Certificates hold floats.
    batch_size = checks.optional_integer("batch_size", batch_size)
    watchers = Watchers(callbacks)
    if not isinstance(net, keras.Model):  # Its other checks wait until it is adapted.
        declarations.check_model(net)
    adapted_elsewhere = declarations.checked_declaration(net, prior_data, prior_source, held_out)
    given = Given.of(x, y, groups)
    names = declared_names(form_of(net), class_names)
    if not names and prior_data is None:
        names = names_to_learn(given)
    how = options.reading._replace(class_names=names)

    def rule_for(rows: Rows) -> SplitRule:
        n, is_from_scratch = split_size(rows), prior_source == "untrained"
        share = planning.default_prior_fraction(prior_fraction, n, is_from_scratch, bool(fresh))
        return SplitRule(share, seed)

    # Adapt the network, and audit all rows with it.
    is_new = selection.newness(prior_source)
    start, adapted_on = prior.adapted_for(net, is_new, given, how, rule_for)
    recipe = Recipe(
        net=start,
        original=net,
        prior_source=prior_source,
        prior_data=prior_data,
        adapted_elsewhere=adapted_elsewhere,
        options=options,
        layers=prior.same_layers(layers, net, start),
        epochs=epochs,
        batch_size=batch_size,
        watchers=watchers,
        seed=seed,
    )
    declarations.check_model(start)
    if prior_fraction != 0:  # Where the conversion would only warn.
        faithful_copy(start, None)
    converted = Posterior(recipe.converted)
    sample = reading.read_sample(converted, given, how, options.declared, Role.PAC_BAYES)
    audit = auditing.check(converted, sample, options.declared, Role.PAC_BAYES)
    rows, rule = sample.rows, rule_for(sample.rows)
    # Whether the posterior has everything still to learn.
    learns_all = not rule.prior_fraction and (prior_fraction == 0 or any(recipe.newness))
    _check_before_training(recipe, audit, bool(rule.prior_fraction), learns_all, fresh)

    # The audit has asked about the class frequencies, and our split changes them only by chance.
    # The record pays for the attempts from here on.
    attempts, options = options.attempts, replace(options, attempts=1, prevalence="rows")

    # Choose the prior, and the rows that are held out from it.
    if rule.prior_fraction:
        first, certified = split_rows(rows, rule)
        _check_split(recipe.converted, first, certified, adapted_on)
        # A trained network that owes nothing to these rows might do well as it is.
        is_rival = prior_fraction is None and not fresh and start is net and not any(recipe.newness)
        model = recipe.learnt(first, candidates=2 if is_rival else 1)
        if (
            is_rival
        ):  # Both networks were fixed without their own rows, and each pays for the other.
            as_it_is = _bound_on_the_prior(recipe.converted, rows, options, tried=2)
            if as_it_is <= _bound_on_the_prior(model, certified, options, tried=1):
                model, certified = recipe.as_it_is(rows, candidates=2), rows
    else:
        model, certified = recipe.unsplit() if learns_all else recipe.as_it_is(rows), rows
    route = {ONE_CALL: 1} if certified is rows else rule._asdict()
    facts = model.record.facts
    facts.class_names, facts.predictor = list(rows.source.form.classes), options.predictor
    facts.attempts, facts.duplicates = attempts, duplicates
    if certified is not rows:
        facts.split, facts.split_rows = rule._asdict(), split_digest(rows)

    # Certify it by one of three routes.
    if fresh:
        model, found = _by_transfer(recipe, model, rows, certified, fresh, options)
    elif not learns_all and Posterior(model).route(KINDS[options.predictor]).is_held_out:
        found = _by_holding_out(model, certified, options, route)
        model.record.facts.draw_seed = found.digests.get("draw_seed", "")
    else:
        found = _by_training(recipe, model, certified, options, learns_all, route)
    for monitor in watchers.having("write_certificate"):
        monitor.write_certificate(found)
    return model, found


def _check_before_training(
    recipe: Recipe, audit: auditing.Audit, has_split: bool, learns_all: bool, fresh: Given | None
) -> None:
    """Refuses what would be refused later. `audit` is of all labelled rows."""
    options, net, rows, loss = recipe.options, recipe.net, audit.rows, audit.loss
    fewest = planning.FEWEST_TO_SPLIT
    if options.predictor != MEAN.name:
        chosen_method(options.theorem(), audit, options)
    elif learns_all or graph.layers_in(recipe.converted, Stochastic):
        raise ValueError(
            '`predictor="mean"` and `unlabelled` need a split, and a network without `kpb.layers`. '
            f"Give at least {fewest} rows and a `prior_fraction` above 0, or use "
            '`predictor="draw"`.'
        )
    recipe.watchers.check(has_split, learns_all)
    # A user's loss can leave its range on any row, and a row can have nothing to score.
    ignores = any(part.loss.ignore_label is not None for part in loss.parts())
    if ignores or not loss.parts() or any(len(shape) > 2 for shape in loss.shapes):
        meter = audit.meter()
        meter.risks(meter.covered(PRIOR))
    # The prior will train on its compiled loss, which settles what a linear output means.
    if has_split and net is recipe.original and getattr(net, "loss", None) is not None:
        reading.bound_loss(Fixed(net), options.loss, options.from_logits, rows.probe.x)
    if fresh:
        if not has_split:
            raise ValueError(f"`unlabelled` needs at least {fewest} labelled rows to split.")
        transferring.transferable_loss(loss_config(loss))
        transferring.check_groups(rows.unit == "group", fresh.groups, "unlabelled_groups")
        how, nothing = reading.Reading(duplicates=rows.duplicates), reading.Declared()
        found = auditing.audit_unlabelled(audit.predictor, fresh, how, nothing, rows.census)
        found.rows.census.require_one_order("The two models are compared row by row")


def _check_split(
    model: StochasticModel, first: Rows, second: Rows, adapted_on: Census | None
) -> None:
    """Audits the bound's rows against those that the prior is about to see."""
    if adapted_on and not np.array_equal(np.sort(adapted_on.inputs), np.sort(first.census.inputs)):
        raise CertificationError(
            "Once it is built, `net` reads other columns of `x` than it was adapted with, so the "
            "split would differ. Pass only the columns that it takes."
        )
    footprint = Footprint.of(first.census).merged(model.record.prior_rows, other_rows=True)
    seen = auditing.Seen(footprint, "the prior would see", "Give related rows one id in `groups`.")
    second = auditing.with_seen(second, [seen])
    overlaps = auditing.overlap_problems(second, None, [seen], True)
    if problems := overlaps or auditing.too_few_problems(second):
        raise CertificationError(problems)


def _bound_on_the_prior(model: StochasticModel, rows: Rows, options: Options, tried: int) -> float:
    """To choose between two networks. `tried` are those that its own record does not count."""
    audit = _audit(model, rows, options, Role.HELD_FROM_PRIOR)
    budget = Budget.of(0.05).among(attempts=tried, candidates=audit.candidates)
    return issue(held_out_method(PRIOR, audit), audit, audit.meter(), budget).bound


def _by_holding_out(
    model: StochasticModel, rows: Rows, options: Options, terms: Mapping[str, float]
) -> Certificate:
    """The posterior stays at the prior, for which the rows are held out."""
    _compile(model, rows, options, keras.optimizers.Adam(_POSTERIOR_RATE))
    audit = _audit(model, rows, options, Role.PAC_BAYES)
    budget = Budget.of(options.delta).among(attempts=audit.attempts, candidates=audit.candidates)
    method = held_out_method(KINDS[options.predictor], audit)
    return issue(method, audit, audit.meter(options.effort), budget, terms)


def _by_training(
    recipe: Recipe,
    model: StochasticModel,
    rows: Rows,
    options: Options,
    learns_all: bool,
    terms: Mapping[str, float],
) -> Certificate:
    if learns_all and graph.has_own_training(recipe.net):
        warnings.warn(
            f"Without a split, {recipe.net.name!r} trains on the bound alone, and not by its own "
            "`train_step` or `compute_loss`. With a `prior_fraction`, they train the prior.",
            stacklevel=3,
        )
    epochs, rate = (None, _UNSPLIT_RATE) if learns_all else (_POSTERIOR_EPOCHS, _POSTERIOR_RATE)
    training = recipe.training(rows, recipe.watchers.for_the_posterior(learns_all), epochs)
    with warnings.catch_warnings():  # The certificate has its own words for that.
        warnings.filterwarnings("ignore", "The posterior has not learnt")
        _compile(model, rows, options, training.adam(rate))
        training.with_decay().run(model, options.verbose)
    audit = _audit(model, rows, options, Role.PAC_BAYES)
    method = chosen_method(options.theorem(), audit, options)
    budget = Budget.of(options.delta).among(attempts=audit.attempts)
    return issue(method, audit, audit.meter(options.effort), budget, terms)


def _by_transfer(
    recipe: Recipe, first: StochasticModel, rows: Rows, held: Rows, fresh: Given, options: Options
) -> tuple[keras.Model, Certificate]:
    """Certifies `first` on `held`, and carries that over to a network trained on all `rows`."""
    # Labelled rows are the scarce ones, so their bound gets most of delta.
    share = divided(options.delta, labelled=0.8, unlabelled=0.2)["labelled"]
    certificate = _by_holding_out(first, held, replace(options, delta=share), {})
    # It goes on from the first model's weights, which keeps the two close, and trains as long.
    training = recipe.training(rows, recipe.watchers.schedulers, recipe.watchers.epochs_run)
    network = recipe.trained(training, rows, first.network)
    record, earlier = Record(), recipe.converted.record
    record.prior_rows = Footprint.of(rows.census).merged(earlier.prior_rows, other_rows=True)
    record.facts.candidates, record.facts.source = earlier.facts.candidates, recipe.prior_source
    record.facts.adapted_elsewhere = recipe.adapted_elsewhere
    record.facts.class_names = first.record.facts.class_names
    note_export(network, record)
    declared = {"groups": fresh.groups, "from_logits": options.from_logits}
    found = transferring.transfer(certificate, first, network, fresh.x, options.delta, **declared)
    record.facts.attempts = first.record.facts.attempts
    return export(network, found), found


def _compile(
    model: StochasticModel, rows: Rows, options: Options, optimizer: keras.Optimizer
) -> None:
    scoring = {"loss": options.loss, "from_logits": options.from_logits, "delta": options.delta}
    objective = PacBayesLoss(model, rows.n, "kl", sampling="local", **scoring)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `train_step` and")
        model.compile(optimizer, objective)


def _audit(model: StochasticModel, rows: Rows, options: Options, role: Role) -> auditing.Audit:
    posterior = Posterior(model)
    loss = reading.checked_loss(posterior, options.loss, options.from_logits, rows.probe)
    return auditing.check(posterior, reading.Sample(rows, loss), options.declared, role)
