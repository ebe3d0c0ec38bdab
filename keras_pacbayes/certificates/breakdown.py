"""Which term a certificate owes how much of its bound to. It explains, and proves nothing."""

import math

from keras_pacbayes.bounds.inversion import kl_inverse
from keras_pacbayes.proofs.claim import Claim, loss_scale

LABELS = {
    "measured": "The measured loss",
    "monte_carlo": "Monte Carlo error",
    "rows": "The number of rows",
    "kl": "The KL",
    "predictor": "The choice of predictor",
}


def parts(c: Claim) -> dict[str, float]:
    """In the loss's own units. They add up to the bound."""
    scale = loss_scale(c)
    measured = min(c.empirical_risk, c.bound)
    sampled = min(max(scale * c.terms.get("risk_bound", 0), measured), c.bound)
    gibbs = min(max(scale * c.terms.get("gibbs_bound", math.inf), sampled), c.bound)
    for_rows = (gibbs - sampled) * _share_without_kl(c, sampled / scale if scale > 0 else 0)
    values = (measured, sampled - measured, for_rows, gibbs - sampled - for_rows, c.bound - gibbs)
    return dict(zip(LABELS, values, strict=True))


def most_to_blame(c: Claim) -> str | None:
    """For a bound that is more than a quarter above the measured loss, its largest other part."""
    found = parts(c)
    if c.bound <= 1.25 * found.pop("measured"):
        return None
    return max(found, key=found.__getitem__)


def _share_without_kl(c: Claim, risk: float) -> float:
    """The share of the gap above `risk` that PAC-Bayes-kl would leave at a KL of 0."""
    if "holdout" in c.delta_spent:
        return 1.0
    kl = max(c.kl or c.terms.get("log_ratio", 0), 0) + max(c.terms.get("log_priors", 0), 0)
    risk = risk if risk < 1 and "unbounded" not in c.terms else 0.5
    entry = math.log(2 * math.sqrt(c.n)) - math.log(c.delta)
    without, whole = (kl_inverse(risk, (entry + more) / c.n) - risk for more in (0, kl))
    return without / whole
