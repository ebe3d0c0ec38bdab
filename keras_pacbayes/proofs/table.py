"""Every proof that this version issues or verifies, and through them every predictor."""

from keras_pacbayes._support import validate
from keras_pacbayes._support.text import some
from keras_pacbayes.bounds import localized
from keras_pacbayes.bounds.classical import mixture
from keras_pacbayes.bounds.methods import FORMULAS, Formula
from keras_pacbayes.bounds.predictors import single_draw
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.external import EXTERNAL
from keras_pacbayes.predictors.fixed import Mean, OneDraw, PlainNetwork, Prior
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.base import Proof
from keras_pacbayes.proofs.claim import Claim
from keras_pacbayes.proofs.cumulant import CumulantProof
from keras_pacbayes.proofs.draw import DrawProof
from keras_pacbayes.proofs.gibbs import GibbsProof
from keras_pacbayes.proofs.held_out import transfer
from keras_pacbayes.proofs.held_out.direct import ClopperPearsonProof, HoldOutProof
from keras_pacbayes.proofs.localized import LocalizedProof
from keras_pacbayes.proofs.mean import MeanProof
from keras_pacbayes.proofs.options import Options
from keras_pacbayes.proofs.recursive import RecursiveProof
from keras_pacbayes.proofs.vote import VoteProof

_GIBBS = [
    *(GibbsProof(method) for method in FORMULAS),
    LocalizedProof("localized", "Localized PAC-Bayes, Phi form", localized.phi_form),
    LocalizedProof(
        "localized-bernstein", "Localized PAC-Bayes, Bernstein form", localized.bernstein_form
    ),
]

_DRAW_KL = Formula("PAC-Bayes-kl for a single draw", single_draw)
_DRAW_MIXTURE = Formula("Catoni's bound averaged over lambda, for a single draw", mixture)

# Those of `certify`.
PROOFS: list[Proof] = [
    *_GIBBS,
    DrawProof("kl", "single-draw", _DRAW_KL),
    DrawProof("mixture", "single-draw-mixture", _DRAW_MIXTURE),
    *(MeanProof(gibbs) for gibbs in _GIBBS),
    *(VoteProof(gibbs) for gibbs in _GIBBS),
    CumulantProof(Gibbs),
    CumulantProof(OneDraw),
    RecursiveProof("kl", "Recursive PAC-Bayes, split-kl"),
    RecursiveProof("mixture", "Recursive PAC-Bayes, with Catoni's bound averaged over lambda"),
]

_PLAIN: list[type[Predictor]] = [PlainNetwork, *EXTERNAL.values()]
_OF_A_STOCHASTIC_MODEL: list[type[Predictor]] = [Prior, Mean, Gibbs, OneDraw]
_HOLD_OUT: list[Proof] = [
    *(
        kind(predictor)
        for kind in (HoldOutProof, ClopperPearsonProof)
        for predictor in _PLAIN + _OF_A_STOCHASTIC_MODEL
    ),
    *(transfer.TransferProof(name, predictor) for name in transfer.TITLES for predictor in _PLAIN),
]

METHOD_NAMES = tuple(dict.fromkeys(proof.method for proof in PROOFS))
PREDICTOR_NAMES = tuple(dict.fromkeys(proof.predictor.name for proof in PROOFS))
PREDICTORS = {proof.predictor.name: proof.predictor for proof in [*PROOFS, *_HOLD_OUT]}


def requested_proof(options: Options) -> Proof:
    method = validate.choice("method", options.method, METHOD_NAMES)
    predictor = validate.choice("predictor", options.predictor, PREDICTOR_NAMES)
    has_previous = options.previous is not None
    offered = {
        (proof.method, proof.predictor.name): proof
        for proof in PROOFS
        if proof.takes_previous == has_previous
    }
    if (method, predictor) in offered:
        return offered[method, predictor]
    if methods := [name for name, covered in offered if covered == predictor]:
        remedy = f"Use one of the methods {some(methods)}."
    else:
        remedy = f"Use one of the predictors {some(sorted({covered for _, covered in offered}))}."
    together = " and `previous`" if has_previous else ""
    raise ValueError(
        f'`method="{method}"` has no bound for `predictor="{predictor}"`{together}. {remedy}'
    )


def recorded_proof(claim: Claim) -> Proof | None:
    """None for a certificate of a later version, or one that was edited."""
    for proof in [*PROOFS, *_HOLD_OUT]:
        if (proof.name, proof.predictor.name) == (claim.method, claim.predictor):
            return proof
    return None
