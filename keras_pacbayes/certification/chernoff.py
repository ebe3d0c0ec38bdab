"""PAC-Bayes-Chernoff certificates, for the Gibbs predictor and for one draw."""

import math
from typing import Any

import numpy as np

from keras_pacbayes.bounds import chernoff, classical, predictors
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.bounds.inversion import inflate, round_up
from keras_pacbayes.certification.gibbs import Job
from keras_pacbayes.certification.issuing import Finding
from keras_pacbayes.certification.moments import DrawMoments, GibbsMoments, Moments
from keras_pacbayes.certification.scope import DECLARED_TAILS
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.cumulants import (
    Cumulant,
    Custom,
    EmpiricalInputGradient,
    Evidence,
    Quadratic,
    SecondMoment,
)

METHOD = "chernoff"

# A declared second moment is refused if the rows show this many times more.
_CONTRADICTION = 3


def chernoff_finding(job: Job, predictor: str, delta: float, cumulant: Cumulant | None) -> Finding:
    """Without `cumulant`, a bounded loss's second moment is itself bounded from the rows."""
    loss, shapes = job.sample.loss
    unit, is_bounded = loss.unit(shapes), loss.is_bounded
    two_moments = cumulant is None and not loss.is_zero_or_one(shapes)
    spent = _split_delta(delta, predictor, two_moments, cumulant)
    moments: Moments = DrawMoments(job) if predictor == "draw" else GibbsMoments(job, spent)
    declared = cumulant.value if isinstance(cumulant, SecondMoment) else None
    claims = [f"{cumulant.claim()} The user declares this."] if cumulant else []
    if not is_bounded and predictor == "gibbs" and declared is None and cumulant:
        declared = cumulant.second_moment
        claims.append(
            "Over posterior draws and these rows, the mean of the squared loss is at most "
            f"{declared:g}. The user declares this."
        )
    numbers = moments.losses(None if is_bounded else declared, two_moments)
    if declared and (seen := numbers["square_risk"] * unit**2) > _CONTRADICTION * declared:
        raise CertificationError(
            f"The second moment was declared to be at most {declared:g}, but on these rows it is "
            f"{seen:.3g}. Declare a true one, from knowledge other than these rows."
        )

    model, risk = job.model, numbers.pop("risk")
    numbers["log_priors"] = model.log_priors()
    if cumulant:
        numbers["chernoff_events"] = cumulant.events
        budget = budget_of(numbers, moments.kl, job.sample.n, spent)
        evidence = Evidence(moments.weights, lambda: moments.gradient(cumulant), budget, np)
        numbers |= _declared_terms(cumulant, evidence, unit)
    elif two_moments:
        numbers["variance_proxy"] = second_moment_bound(numbers, moments.kl, job.sample.n, spent)
    bound = bound_of(risk, numbers, moments.kl, job.sample.n, spent)
    bound = round_up(bound) if is_bounded else inflate(bound)
    provisos = [DECLARED_TAILS] if cumulant else []
    if cumulant and job.sample.unit == "group":
        provisos = [f"{DECLARED_TAILS} for a group's mean loss"]
        claims.append(
            "What the user declares is of a group's mean loss, with all groups counting equally. A "
            "constant that holds for a random row need not hold for a random group."
        )
    return Finding(
        bound, risk, moments.kl, METHOD, numbers, spent, moments.digests, claims, provisos
    )


def budget_of(terms: dict[str, float], kl: float | None, n: int, spent: dict[str, float]) -> float:
    divergence = terms["log_ratio"] if kl is None else kl
    given = Terms(0.0, divergence, n, spent["pac_bayes"], terms["log_priors"])
    return max(0.0, chernoff.complexity(given, int(terms.get("chernoff_events", 1))))


def second_moment_bound(
    terms: dict[str, float], kl: float | None, n: int, spent: dict[str, float]
) -> float:
    delta, log_priors = spent["square_pac_bayes"], terms["log_priors"]
    if kl is None:
        return predictors.single_draw(
            terms["square_risk"], terms["log_ratio"], n, delta, log_priors
        )
    return classical.pac_bayes_kl(Terms(terms["square_risk_bound"], kl, n, delta, log_priors))


def bound_of(
    risk: float, terms: dict[str, float], kl: float | None, n: int, spent: dict[str, float]
) -> float:
    """The bound from a certificate's own terms. `kl` is None for a draw."""
    risk, budget = risk if kl is None else terms["risk_bound"], budget_of(terms, kl, n, spent)
    if "psi" in terms:
        return risk + chernoff.parametric_gap(terms["psi"], terms["psi_lambda"], budget)
    if "variance_proxy" in terms:
        tail = terms.get("sub_gamma_scale", 0.0)
        return risk + float(chernoff.sub_gamma_gap(terms["variance_proxy"], tail, budget, math))
    return chernoff.langford_seeger(risk, budget)


def check_request(cumulant: Cumulant | None, predictor: str, is_bounded: bool) -> None:
    if predictor not in ("gibbs", "draw"):
        raise ValueError('`method="chernoff"` covers the predictors "gibbs" and "draw".')
    if predictor == "draw" or cumulant is None:
        return
    if not (is_bounded or isinstance(cumulant, SecondMoment) or cumulant.second_moment):
        raise CertificationError(
            "Rare draws could have any loss, so the Monte Carlo step needs its own assumption. "
            'Give the cumulant a `second_moment=`, or use `predictor="draw"`, which needs none.'
        )
    if isinstance(cumulant, EmpiricalInputGradient) and cumulant.largest is None:
        raise CertificationError(
            "Rare draws could have any gradient, so the Monte Carlo step needs its own assumption. "
            'Give the cumulant `largest=`, or use `predictor="draw"`, which needs none.'
        )


def _split_delta(
    delta: float, predictor: str, two_moments: bool, cumulant: Cumulant | None
) -> dict[str, float]:
    shares = {"pac_bayes": 4.0}
    if two_moments:
        shares["square_pac_bayes"] = 2
    if predictor == "gibbs":
        shares["monte_carlo"] = 1
        if two_moments:
            shares["square_monte_carlo"] = 1
        if isinstance(cumulant, EmpiricalInputGradient):
            shares["gradient_monte_carlo"] = 1
    return {name: delta * share / sum(shares.values()) for name, share in shares.items()}


def _declared_terms(cumulant: Cumulant, evidence: Evidence, unit: float) -> dict[str, float]:
    if isinstance(cumulant, Quadratic):
        variance = _checked(cumulant.variance_proxy(evidence))
        if not math.isfinite(variance):
            raise CertificationError("The cumulant's variance is infinite, so it bounds nothing.")
        return {"variance_proxy": variance / unit**2, "sub_gamma_scale": cumulant.tail / unit}
    assert isinstance(cumulant, Custom)
    weights = evidence.weights()

    def psi(lam: float) -> float:
        return _checked(cumulant.expected_psi(weights, lam))

    gap, lam = chernoff.inverse_cramer(psi, evidence.budget, cumulant.limit or math.inf)
    if gap >= 1e300:
        raise CertificationError("`expected_psi` is infinite for every lambda tried.")
    return {"psi": psi(lam), "psi_lambda": lam * unit}


def _checked(value: Any) -> float:
    number = float(np.asarray(value).item())
    if number < -1e-4:  # Anything less is rounding in a function written for float32.
        raise ValueError(
            f"The cumulant's function gave {number:g}, but a bound on a cumulant is never negative."
        )
    return math.inf if math.isnan(number) else max(number, 0.0)
