"""Checking the arguments of `certify`."""

from collections.abc import Mapping
from typing import Any

from keras_pacbayes import _arguments, _files
from keras_pacbayes.bounds.methods import METHODS
from keras_pacbayes.certification import chernoff, draw, recursive
from keras_pacbayes.certification.certificate import require_certificate
from keras_pacbayes.certification.issuing import Request
from keras_pacbayes.certification.recomputing import InconsistentError, check_arithmetic
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.cumulants import check_cumulant
from keras_pacbayes.losses.unbounded import Unbounded, require_bounded
from keras_pacbayes.models.attack import check_attack

ALL_METHODS = (*METHODS, chernoff.METHOD)
PREDICTORS = ("gibbs", "draw", "mean", "vote")


def check_options(options: Mapping[str, Any]) -> Request:
    """Checks those of `certify`'s arguments that need neither the model nor the rows."""
    method = _arguments.choice("method", options["method"], ALL_METHODS)
    _arguments.optional_integer("passes", options["passes"])
    _arguments.optional_integer("batch_size", options["batch_size"])
    _arguments.integer("votes", options["votes"])
    if options["checkpoint"] is not None:
        _files.check_folder(options["checkpoint"], "checkpoint")
    predictor = _arguments.choice("predictor", options["predictor"], PREDICTORS)
    cumulant = check_cumulant(options["cumulant"])
    if method != chernoff.METHOD or cumulant is None:
        require_bounded(options["loss"])
    if method == chernoff.METHOD:
        chernoff.check_request(cumulant, predictor, not isinstance(options["loss"], Unbounded))
    elif cumulant:
        raise ValueError('`cumulant` needs `method="chernoff"`.')
    elif predictor == "draw" and method not in draw.METHODS:
        raise ValueError(
            '`predictor="draw"` has its own bound. Leave `method` out, or use "mixture".'
        )
    if (predictor == "mean") != (options["unlabelled"] is not None):
        raise ValueError(
            '`predictor="mean"` and `unlabelled=` go together: the mean is compared with draws on '
            'inputs that nothing was trained on. `predictor="draw"` needs none.'
        )
    if check_attack(options["attack"]) and predictor in ("mean", "vote"):
        raise ValueError(
            f"An attack on the {predictor} depends on the posterior, which no PAC-Bayes bound "
            'allows. Use `predictor="draw"`, or `holdout_bound(..., attack=...)`.'
        )
    delta = _arguments.fraction("delta", options["delta"], 0.05)
    if options["previous"] is not None:
        _check_previous(options["previous"], method, predictor, delta)
    return Request(
        predictor,
        delta,
        _arguments.integer("attempts", options["attempts"]),
        _arguments.optional_integer("seed", options["seed"], minimum=0),
    )


def _check_previous(previous: Any, method: str, predictor: str, delta: float) -> None:
    if predictor != "gibbs" or method not in recursive.METHODS:
        raise ValueError('`previous` needs `predictor="gibbs"`, and `method="kl"` or "mixture".')
    try:
        check_arithmetic(require_certificate(previous, "previous"))
    except InconsistentError as error:
        raise CertificationError(f"`previous` is inconsistent: {error}. Issue it again.") from None
    if delta <= previous.delta:
        raise CertificationError(
            f"`delta={delta:g}` is the total, and `previous` has spent {previous.delta:g} already. "
            "Raise `delta`. To leave room for updates, give each stage a share of the total."
        )
