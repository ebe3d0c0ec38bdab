"""What a certificate implies for abstention: the paper's Eq. 4, in the form that holds."""

from typing import Any

from keras_pacbayes.bounds import predictors
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certificates.migrations import ONLY_LABELLED
from keras_pacbayes.certificates.scope import GIBBS, omits_common_input
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.verifying import verify
from keras_pacbayes.losses import ExpectedError, ZeroOne
from keras_pacbayes.losses.binding.loss_record import recorded_loss
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.prediction.guarantee import Guarantee, counting

METHOD = "markov"

_NEW_DRAWS = "Both bounds average over new draws. They do not cover one frozen set of draws."


def read_certificate(
    model: StochasticModel, certificate: Certificate, rate: float
) -> tuple[float, dict[str, Any]]:
    """The bound for a new draw, and the classifier's options that it speaks for."""
    model, c = require_stochastic(model, "from_certificate"), require_certificate(certificate)
    bounds_new_draws = c.predictor == GIBBS.name or "risk_bound" in c.terms
    if not bounds_new_draws or c.attack or "class" in c.terms:
        raise CertificationError(
            'Eq. 4 needs a certificate on all classes with `predictor="gibbs"` and no attack. For '
            "a fixed network, use `for_error` or `for_rejection_rate`."
        )
    if problems := verify(c, model).problems:
        raise CertificationError(problems)
    losses, from_logits = recorded_loss(c.loss_config)
    if len(losses) != 1 or c.loss not in (ZeroOne.name, ExpectedError.name):
        raise CertificationError(
            'Eq. 4 needs a certificate on "zero_one" or "expected_error" for one output, and this '
            f"one is on {c.loss!r}."
        )
    bound = c.terms.get("gibbs_bound", c.bound)
    if rate <= bound:
        raise CertificationError(
            f"Eq. 4 cannot promise a rejection rate below the certificate's {bound:.4g}. Raise "
            "`rejection_rate`, or use `for_rejection_rate` with unlabelled rows."
        )
    if c.loss == ExpectedError.name:
        losses = {name: ZeroOne(ignore_label=loss.ignore_label) for name, loss in losses.items()}
    score = "vote" if c.loss == ZeroOne.name else "confidence"
    return bound, {"score": score, "loss": losses, "from_logits": from_logits}


def guarantee(
    model: StochasticModel, certificate: Certificate, bound: float, threshold: float, rate: float
) -> Guarantee:
    ignores = certificate.loss_config[0].get("ignore_label") is not None
    return Guarantee(
        rejection_rate=rate,
        error=predictors.selective_error(bound, threshold),
        delta=certificate.delta,
        method=METHOD,
        n=certificate.n,
        population=certificate.population,
        provisos=certificate.provisos,
        cautions=certificate.cautions,
        omits_common_input=omits_common_input(model.record.prior_rows, certificate.leaves_out),
        only_labelled=ignores,
        counting=counting(model, certificate.loss_config, only_labelled=True),
        unit=certificate.unit,
        assumptions=[*certificate.assumptions, _NEW_DRAWS, *([ONLY_LABELLED] if ignores else [])],
    )
