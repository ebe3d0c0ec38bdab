"""From a model at its prior to a certificate: by holding the rows out, or by training on them."""

import warnings
from collections.abc import Mapping

import keras

from keras_pacbayes.automatic.recipe import Recipe
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.scope import KINDS, PRIOR
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.auditing import Audit, check
from keras_pacbayes.guarantees.holdout import held_out_method
from keras_pacbayes.guarantees.issuing import issue
from keras_pacbayes.guarantees.predictor import Role
from keras_pacbayes.guarantees.reading import Sample
from keras_pacbayes.guarantees.scoring import checked_loss
from keras_pacbayes.models.certifying import chosen_method
from keras_pacbayes.models.options import Options
from keras_pacbayes.models.predictors import Posterior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.graph import has_own_training
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_POSTERIOR_EPOCHS = 2
_POSTERIOR_RATE, _UNSPLIT_RATE = 1e-3, 5e-3


def by_holding_out(
    model: StochasticModel, rows: Rows, options: Options, terms: Mapping[str, float]
) -> Certificate:
    """The posterior stays at the prior, for which the rows are held out."""
    _compile(model, rows, options, keras.optimizers.Adam(_POSTERIOR_RATE))
    audit = _audit(model, rows, options, Role.PAC_BAYES)
    budget = Budget.of(options.delta).among(attempts=audit.attempts, candidates=audit.candidates)
    method = held_out_method(KINDS[options.predictor], audit)
    return issue(method, audit, audit.meter(options.effort), budget, terms)


def bound_on_the_prior(model: StochasticModel, rows: Rows, options: Options, tried: int) -> float:
    """To choose between two networks. `tried` are those that its own record does not count."""
    audit = _audit(model, rows, options, Role.HELD_FROM_PRIOR)
    budget = Budget.of(0.05).among(attempts=tried, candidates=audit.candidates)
    return issue(held_out_method(PRIOR, audit), audit, audit.meter(), budget).bound


def by_training(
    recipe: Recipe,
    model: StochasticModel,
    rows: Rows,
    options: Options,
    learns_all: bool,
    epochs: int | None,
    terms: Mapping[str, float],
) -> Certificate:
    """`learns_all`: whether the posterior has everything still to learn."""
    if learns_all and has_own_training(recipe.net):
        warnings.warn(
            f"Without a split, {recipe.net.name!r} trains on the bound alone, and not by its own "
            "`train_step` or `compute_loss`. With a `prior_fraction`, they train the prior.",
            stacklevel=3,
        )
    epochs, rate = (epochs, _UNSPLIT_RATE) if learns_all else (_POSTERIOR_EPOCHS, _POSTERIOR_RATE)
    training = recipe.training(rows, epochs, recipe.watchers.for_the_posterior(learns_all))
    with warnings.catch_warnings():  # The certificate has its own words for that.
        warnings.filterwarnings("ignore", "The posterior has not learnt")
        _compile(model, rows, options, training.adam(rate))
        training.with_decay().run(model, recipe.verbose)
    audit = _audit(model, rows, options, Role.PAC_BAYES)
    method = chosen_method(options.theorem(), audit, options)
    budget = Budget.of(options.delta).among(attempts=audit.attempts)
    return issue(method, audit, audit.meter(options.effort), budget, terms)


def _compile(
    model: StochasticModel, rows: Rows, options: Options, optimizer: keras.Optimizer
) -> None:
    scoring = {"loss": options.loss, "from_logits": options.from_logits, "delta": options.delta}
    objective = PacBayesLoss(model, rows.n, "kl", sampling="local", **scoring)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `train_step` and")
        model.compile(optimizer, objective)


def _audit(model: StochasticModel, rows: Rows, options: Options, role: Role) -> Audit:
    posterior = Posterior(model)
    loss = checked_loss(posterior, options.loss, options.from_logits, rows.probe)
    return check(posterior, Sample(rows, loss), options.declared, role)
