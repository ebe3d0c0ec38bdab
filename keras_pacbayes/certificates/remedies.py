"""What to try for a better bound, with only the settings of the route that was taken."""

from keras_pacbayes.certificates import breakdown
from keras_pacbayes.proofs.claim import Claim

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


def for_part(certificate: Claim, part: str) -> str:
    """`part` is one of `Certificate.breakdown`."""
    own: dict[str, str] = {}
    if "distance" in certificate.delta_spent:
        own = _TRANSFER
    elif ONE_CALL in certificate.terms or "prior_fraction" in certificate.terms:
        own = _ONE_CALL
    elif "holdout" in certificate.delta_spent:
        own = _HOLD_OUT
    return own.get(part, _ANY_ROUTE[part])


def for_weak_bound(certificate: Claim) -> str:
    """For one that is no better than ignoring the input."""
    c = certificate
    if (c.kl or c.terms.get("log_ratio", 0)) > c.n / 10:
        return f"The KL is too large for n. {for_part(c, 'kl')}"
    trivial = min(c.terms.get(name, c.bound) for name in ("guessing_risk", "constant_risk"))
    if c.empirical_risk >= trivial / 2:
        return f"The measured loss is high. {for_part(c, 'measured')}"
    parts = breakdown.parts(c)
    largest = max(("rows", "monte_carlo", "kl", "predictor"), key=parts.__getitem__)
    return f"The measured loss is low, but the margin above it is wide. {for_part(c, largest)}"
