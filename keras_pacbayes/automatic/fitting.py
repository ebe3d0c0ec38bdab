"""`fit_and_certify`."""

import dataclasses
from typing import Any

import keras

from keras_pacbayes._support import validate
from keras_pacbayes.automatic import adapting, early_checks, on_all_rows, routes, shares
from keras_pacbayes.automatic.recipe import Recipe
from keras_pacbayes.automatic.watching import Watchers
from keras_pacbayes.certificates.breakdown import ONE_CALL
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.scope import KINDS
from keras_pacbayes.conversion import requirements, selection
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.splitting import SplitRule, split_digest, split_rows, split_size
from keras_pacbayes.guarantees.auditing import check
from keras_pacbayes.guarantees.classes import declared_names, names_to_learn
from keras_pacbayes.guarantees.predictor import Role
from keras_pacbayes.guarantees.reading import read_sample
from keras_pacbayes.losses.unbounded import require_bounded
from keras_pacbayes.models.any_model import form_of
from keras_pacbayes.models.options import Options
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.copying import faithful_copy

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
        epochs: of the prior's training, or without a split, of the posterior's. The default is 30,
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
    validate.choice("predictor", predictor, _PREDICTORS)
    fresh = None if unlabelled is None else Given(Given.of(unlabelled).x, None, unlabelled_groups)
    options = Options(
        delta=delta,
        method="mixture",
        loss=loss,
        predictor=_predictor_to_certify(predictor, fresh, unlabelled_groups),
        attempts=attempts,
        duplicates=duplicates,
        prevalence=prevalence,
        from_logits=from_logits,
        verbose=verbose,
    ).checked()
    epochs = validate.optional_integer("epochs", epochs)
    seed = validate.integer("seed", seed, minimum=0) % 2**53  # Certificates hold floats.
    batch_size = validate.optional_integer("batch_size", batch_size)
    watchers = Watchers(callbacks)
    declared = early_checks.check_network(net, prior_data, prior_source, held_out)
    given = Given.of(x, y, groups)
    names = declared_names(form_of(net), class_names)
    if not names and prior_data is None:
        names = names_to_learn(given)
    reading = options.reading._replace(class_names=names)

    def rule_for(n: int) -> SplitRule:
        is_from_scratch = prior_source == "untrained"
        return SplitRule(
            shares.prior_fraction(prior_fraction, n, is_from_scratch, bool(fresh)), seed
        )

    # Whatever can be refused is refused before any training.
    is_new = selection.newness(prior_source, prior_data is not None)
    start, adapted_on = adapting.adapted_for(net, is_new, given, reading, rule_for)
    recipe = Recipe(
        net=start,
        original=net,
        adapted_on=adapted_on,
        prior_source=prior_source,
        prior_data=prior_data,
        adapted_elsewhere=declared,
        reading=reading,
        layers=adapting.same_layers(layers, net, start),
        batch_size=batch_size,
        watchers=watchers,
        seed=seed,
        verbose=bool(verbose),
    )
    requirements.check_model(start)
    if prior_fraction != 0:  # Where the conversion would only warn.
        faithful_copy(start, None)
    converted = Posterior(recipe.converted)
    sample = read_sample(converted, given, reading, options.declared, Role.PAC_BAYES)
    audit, rows = check(converted, sample, options.declared, Role.PAC_BAYES), sample.rows
    rule = rule_for(split_size(rows))
    learns_all = not rule.prior_fraction and (prior_fraction == 0 or recipe.has_new_layers)
    early_checks.check_predictor(audit, recipe.converted, options, learns_all)
    watchers.check(bool(rule.prior_fraction), learns_all)
    early_checks.check_scoring(audit)
    if rule.prior_fraction and start is net:
        early_checks.check_compiled_loss(net, rows, options)
    if fresh:
        on_all_rows.check_early(audit, fresh, rule)

    # The audit has asked about the class frequencies, and our split changes them only by chance.
    # The record pays for the attempts from here on.
    attempts, options = (
        options.attempts,
        dataclasses.replace(options, attempts=1, prevalence="rows"),
    )
    if rule.prior_fraction:
        may_be_ready = prior_fraction is None and not fresh and recipe.is_ready
        model, certified = _after_a_split(recipe, rows, rule, epochs, may_be_ready, options)
    else:
        model, certified = recipe.unsplit() if learns_all else recipe.as_it_is(rows), rows
    route = {ONE_CALL: 1} if certified is rows else rule._asdict()
    facts = model.record.facts
    facts.class_names, facts.predictor = list(rows.source.form.classes), options.predictor
    facts.attempts, facts.duplicates = attempts, duplicates
    if certified is not rows:
        facts.split, facts.split_rows = rule._asdict(), split_digest(rows)

    if fresh:
        first = routes.by_holding_out(model, certified, on_all_rows.first_options(options), {})
        plain, found = on_all_rows.retrained(recipe, model, first, rows, fresh, options, epochs)
        watchers.show(found)
        return plain, found
    if not learns_all and Posterior(model).route(KINDS[options.predictor]).is_held_out:
        found = routes.by_holding_out(model, certified, options, route)
        model.record.facts.draw_seed = found.digests.get("draw_seed", "")
    else:
        found = routes.by_training(recipe, model, certified, options, learns_all, epochs, route)
    watchers.show(found)
    return model, found


def _predictor_to_certify(predictor: str, unlabelled: Given | None, unlabelled_groups: Any) -> str:
    if unlabelled is None:
        if unlabelled_groups is not None:
            raise ValueError("`unlabelled_groups` needs `unlabelled`.")
        return predictor
    if predictor in ("draw", "vote"):
        raise ValueError("With `unlabelled` the result is a plain model. Leave `predictor` out.")
    return "mean"


def _after_a_split(
    recipe: Recipe,
    rows: Rows,
    rule: SplitRule,
    epochs: int | None,
    may_be_ready: bool,
    options: Options,
) -> tuple[StochasticModel, Rows]:
    """The model to certify, and the rows that are held out from it."""
    first, second = split_rows(rows, rule)
    early_checks.check_split(recipe.converted, first, second, recipe.adapted_on)
    model = recipe.learnt(first, epochs, candidates=2 if may_be_ready else 1)
    # Both networks were fixed without their own rows, and each pays for the other.
    if may_be_ready:
        as_it_is = routes.bound_on_the_prior(recipe.converted, rows, options, tried=2)
        if as_it_is <= routes.bound_on_the_prior(model, second, options, tried=1):
            return recipe.as_it_is(rows, candidates=2), rows
    return model, second
