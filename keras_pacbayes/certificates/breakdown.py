"""Which term a certificate owes how much of its bound to, and what to try for a better one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from keras_pacbayes.bounds.inversion import kl_inverse
from keras_pacbayes.certificates.evidence import loss_scale

if TYPE_CHECKING:
    from keras_pacbayes.certificates.certificate import Certificate

LABELS = {
    "measured": "The measured loss",
    "monte_carlo": "Monte Carlo error",
    "rows": "The number of rows",
    "kl": "The KL",
    "predictor": "The choice of predictor",
}


def parts(c: Certificate) -> dict[str, float]:
    """In the loss's own units. They add up to the bound."""
    scale = loss_scale(c)
    measured = min(c.empirical_risk, c.bound)
    sampled = min(max(scale * c.terms.get("risk_bound", 0), measured), c.bound)
    gibbs = min(max(scale * c.terms.get("gibbs_bound", math.inf), sampled), c.bound)
    for_rows = (gibbs - sampled) * _share_without_kl(c, sampled / scale if scale > 0 else 0)
    values = (measured, sampled - measured, for_rows, gibbs - sampled - for_rows, c.bound - gibbs)
    return dict(zip(LABELS, values, strict=True))


def most_to_blame(c: Certificate) -> str | None:
    """For a bound that is more than a quarter above the measured loss, its largest other part."""
    found = parts(c)
    if c.bound <= 1.25 * found.pop("measured"):
        return None
    return max(found, key=found.__getitem__)


def _share_without_kl(c: Certificate, risk: float) -> float:
    """The share of the gap above `risk` that PAC-Bayes-kl would leave at a KL of 0."""
    if "holdout" in c.delta_spent:
        return 1.0
    kl = max(c.kl or c.terms.get("log_ratio", 0), 0) + max(c.terms.get("log_priors", 0), 0)
    risk = risk if risk < 1 and "unbounded" not in c.terms else 0.5
    entry = math.log(2 * math.sqrt(c.n)) - math.log(c.delta)
    without, whole = (kl_inverse(risk, (entry + more) / c.n) - risk for more in (0, kl))
    return without / whole


ONE_CALL = "fit_and_certify"
"""The term that marks a certificate of `fit_and_certify` where it made no split."""
_ANY_ROUTE = {
    "monte_carlo": 'Raise `passes`, or use `predictor="draw"`, which has no such term.',
    "rows": "Add rows: `rows_needed` estimates how many.",
    "kl": (
        "Learn the prior on part of the data, as `fit_and_certify` does, start from a pretrained "
        "network, or make fewer weights stochastic."
    ),
    "predictor": '`predictor="draw"` is one fixed network, and has no such term.',
    "measured": (
        "If the prior network is poor, learn a better one on part of the data (`split`), train for "
        "longer, or raise `prior_scale`. If it is good, lower `prior_scale`."
    ),
}
_HOLD_OUT = {
    "rows": "Hold out more rows.",
    "measured": "Improve the model, and then bound it on rows that are still unused.",
}
_TRANSFER = {
    "rows": "Add unlabelled rows, or labelled ones to the first certificate.",
    "measured": "Improve the first model, or keep this one closer to it.",
}
_ONE_CALL = {
    "monte_carlo": '`predictor="draw"` has no such term.',
    "kl": "Give the prior a share of the rows with `prior_fraction`, or name fewer `layers`.",
    "measured": "Improve the network, scale its inputs, or raise `epochs`.",
}


def for_part(certificate: Certificate, part: str) -> str:
    """`part` is one of `Certificate.breakdown`."""
    own: dict[str, str] = {}
    if "distance" in certificate.delta_spent:
        own = _TRANSFER
    elif ONE_CALL in certificate.terms or "prior_fraction" in certificate.terms:
        own = _ONE_CALL
    elif "holdout" in certificate.delta_spent:
        own = _HOLD_OUT
    return own.get(part, _ANY_ROUTE[part])


def for_weak_bound(certificate: Certificate) -> str:
    """For one that is no better than ignoring the input."""
    c = certificate
    if (c.kl or c.terms.get("log_ratio", 0)) > c.n / 10:
        return f"The KL is too large for n. {for_part(c, 'kl')}"
    trivial = min(c.terms.get(name, c.bound) for name in ("guessing_risk", "constant_risk"))
    if c.empirical_risk >= trivial / 2:
        return f"The measured loss is high. {for_part(c, 'measured')}"
    found = parts(c)
    largest = max(("rows", "monte_carlo", "kl", "predictor"), key=found.__getitem__)
    return f"The measured loss is low, but the margin above it is wide. {for_part(c, largest)}"
