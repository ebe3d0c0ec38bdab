"""From a model at its prior to a certificate: by holding the rows out, or by training on them."""

import warnings

import keras

from keras_pacbayes.auditing.auditor import Auditor
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.automatic.recipe import Recipe
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certification.issuing import prove
from keras_pacbayes.certification.meters import shared_meter
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.models.any_model import is_at_its_prior
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.graph import has_own_training
from keras_pacbayes.predictors.fixed import Mean, OneDraw
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.base import Proof
from keras_pacbayes.proofs.held_out.direct import holdout_proof
from keras_pacbayes.proofs.options import Options
from keras_pacbayes.proofs.table import PREDICTORS, requested_proof
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_POSTERIOR_EPOCHS = 2
_POSTERIOR_RATE, _UNSPLIT_RATE = 1e-3, 5e-3


def can_hold_out(model: StochasticModel, predictor: str) -> bool:
    """From a good prior, a posterior gains less than PAC-Bayes costs. A vote has no other bound."""
    return PREDICTORS[predictor] in (Gibbs, OneDraw, Mean) and is_at_its_prior(model)


def by_holding_out(model: StochasticModel, rows: Rows, options: Options) -> Certificate:
    """The posterior stays at the prior, for which the rows are held out."""
    _compile(model, rows, options, keras.optimizers.Adam(_POSTERIOR_RATE))
    return _certify(model, rows, options, None)


def by_training(
    recipe: Recipe,
    model: StochasticModel,
    rows: Rows,
    options: Options,
    learns_all: bool,
    epochs: int | None,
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
    return _certify(model, rows, options, requested_proof(options))


def _compile(
    model: StochasticModel, rows: Rows, options: Options, optimizer: keras.Optimizer
) -> None:
    scoring = {"loss": options.loss, "from_logits": options.from_logits, "delta": options.delta}
    objective = PacBayesLoss(model, rows.n, "kl", sampling="local", **scoring)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `train_step` and")
        model.compile(optimizer, objective)


def _certify(
    model: StochasticModel, rows: Rows, options: Options, proof: Proof | None
) -> Certificate:
    """Without a `proof`, by the hold-out bound that suits the rows and the loss."""
    auditor = Auditor(model, Role.PAC_BAYES, options.declared)
    rows, loss = auditor.read_labelled(Given(rows), options.reading)
    audit = auditor.check(rows, loss)
    proof = proof or holdout_proof(PREDICTORS[options.predictor], audit.rows, loss)
    return prove(proof, audit, shared_meter(audit, loss, options), options)
