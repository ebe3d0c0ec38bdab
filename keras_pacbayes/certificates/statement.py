"""A certificate in words.

People quote one sentence alone, so it names all that it would be false without. Metrics,
verdicts and guarantees share its parts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from keras_pacbayes._text import confidence, printable, rounded_up, wrapped
from keras_pacbayes.bounds.classical import inflate, kl_inverse
from keras_pacbayes.bounds.theorem import Wording
from keras_pacbayes.certificates.arithmetic import recorded_theorem, unsoundness
from keras_pacbayes.certificates.evidence import Evidence, Statement, kind_named, loss_scale
from keras_pacbayes.data.classes import positive_class
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.resolving import BY_NAME

if TYPE_CHECKING:
    from keras_pacbayes.certificates.certificate import Certificate


NEW_DATA = "new data"

LABELS = {
    "measured": "The measured loss",
    "monte_carlo": "Monte Carlo error",
    "rows": "The number of rows",
    "kl": "The KL",
    "predictor": "The choice of predictor",
}

# A theorem adds the words for what is its own.
TERM_LABELS = {
    "risk_bound": "With Monte Carlo error",
    "draws": "Independent draws",
    "rows_per_draw": "Rows per draw",
    "log_priors": "Price of choosing the prior (nats)",
    "candidates": "Networks tried, at most",
    "log_ratio": "Log posterior / prior (nats)",
    "loss_scale": "Largest possible loss",
}
SHARE_LABELS = {
    "pac_bayes": "The PAC-Bayes inequality",
    "monte_carlo": "The Monte Carlo step",
    "other_candidates": "The other networks tried",
    "other_classes": "The other classes",
    "other_attempts": "The other attempts",
}
_SAME_DATA = "the earlier certificate's rows were drawn alike"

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

Table = list[tuple[str, str]]


def whole(
    result: Statement, claim: str, first: Sequence[str] = (), last: Sequence[str] = ()
) -> str:
    """`claim`, between its confidence and its conditions. `first` and `last` are more provisos."""
    provisos = [*first, *result.provisos, *last]
    conditions = f", provided that {', and that '.join(provisos)}" if provisos else ""
    # No check can see noisy copies, or rows from one source.
    if result.unit == "group":
        independence = "the groups are taken to be independent, and a single group may do worse"
    else:
        independence = "the rows are taken to be independent"
    opening = f"With probability at least {confidence(result.delta)}"
    return f"{opening}, {claim.rstrip(',')}{conditions}; {independence}."


def unsound(reason: str) -> str:
    """What stands in place of a statement that its own numbers refute."""
    return f"This result is unsound, and certifies nothing: {reason}. Certify again."


def data_in_words(population: str, sample: str, unit: str, is_within_class: bool = False) -> str:
    """What a bound speaks of. `sample` is what it was measured on, such as "200 rows"."""
    clauses = [f"drawn like these {sample}"]
    if unit == "group" and is_within_class:  # A group counts by its share of rows in the class.
        clauses.append("with each example drawn at random from a random new group")
    elif unit == "group":
        clauses.append("averaged over new groups that count equally")
    start = f"{population} " if population == NEW_DATA else f"{population}, "
    needs_comma = population != NEW_DATA or len(clauses) > 1
    return start + ", ".join(clauses) + "," * needs_comma


def sample_of(c: Evidence) -> str:
    return f"{c.rows:,} rows" + (f" in {c.n:,} groups" if c.unit == "group" else "")


def thresholds(c: Evidence) -> list[float]:
    """Those that decide a prediction. The default decides nothing among several columns."""
    given = (part["threshold"] for part in c.loss_config if "threshold" in part)
    return list(dict.fromkeys(t for t in given if t != 0.5 or "exceeds 0.5" in c.loss_definition))


def at_threshold(c: Evidence, values: Sequence[float]) -> str:
    """Empty without values."""
    if not values:
        return ""
    is_named = len(c.class_names) == 2 and positive_class(c.class_names, 2) != 1
    scored = f" on the probability of {c.class_names[1]!r}" if is_named else ""
    return f"at a threshold of {' and '.join(map(str, values))}{scored}"


def logit_reading(c: Evidence) -> str:
    """For one output that is read as a logit. Its user may think of it as the score itself."""
    values = thresholds(c)
    if len(c.loss_config) != 1 or not values or "Outputs are logits" not in c.loss_definition:
        return ""
    return (
        "An output is read as a logit: its sigmoid is the probability, and so the threshold lies "
        f"at {math.log(values[0] / (1 - values[0])):.4g} on the output itself."
    )


def parts(c: Certificate) -> dict[str, float]:
    """In the loss's own units. They add up to the bound."""
    scale = loss_scale(c)
    measured = min(c.empirical_risk, c.bound)
    sampled = min(max(scale * c.terms.get("risk_bound", 0), measured), c.bound)
    gibbs = min(max(scale * c.terms.get("gibbs_bound", math.inf), sampled), c.bound)
    for_rows = (gibbs - sampled) * _share_without_kl(c, sampled / scale if scale > 0 else 0)
    values = (measured, sampled - measured, for_rows, gibbs - sampled - for_rows, c.bound - gibbs)
    return dict(zip(LABELS, values, strict=True))


def headline(c: Certificate) -> str:
    if reason := unsoundness(c):
        return unsound(reason)
    predictor = kind_named(c.predictor)
    limit = _risk(c, c.bound)
    if c.loss.endswith("squared_error") and "+" not in c.loss and "custom:" not in c.loss:
        limit += f", and its root (RMSE) at most {rounded_up(inflate(math.sqrt(c.bound)))}"
    data = data_in_words(c.population, sample_of(c), c.unit)
    claim = f"{predictor.subject} {_quantity(c)} on {data} is at most {limit}"
    earlier = [_SAME_DATA] if "previous" in c.delta_spent else []
    return whole(c, claim + predictor.when(c.terms), _ranges(c), earlier)


def warnings(c: Certificate) -> list[str]:
    """Its cautions, and whether a prediction that ignores its input would meet the bound."""
    largest = math.inf if "unbounded" in c.terms else loss_scale(c)
    found = []
    if c.bound >= largest:
        found.append("This bound is vacuous: no loss can exceed it.")
    elif c.bound >= c.terms.get("guessing_risk", largest):
        found.append("This bound is vacuous: guessing does as well.")
    if c.bound >= (constant := c.terms.get("constant_risk", math.inf)):
        found.append(
            f"{'It' if found else 'This bound'} is no better than always predicting the "
            f"{'cheapest' if c.loss == 'cost' else 'commonest'} class, a constant prediction that "
            f"gives {_risk(c, constant, nearest=True)} on these rows."
        )
    return [*c.cautions, " ".join([*found, _for_a_weak_bound(c)])] if found else [*c.cautions]


def is_rate(c: Certificate) -> bool:
    return BY_NAME.get(c.loss, BoundedLoss).is_rate


def steps(c: Certificate) -> list[tuple[str, float, str]]:
    """The label, value and text of the measured loss, each bound on the way, and the last."""
    labels, names = _labels(c), [name for name in ("risk_bound", "gibbs_bound") if name in c.terms]
    bounds = [(labels.get(name, name), c.terms[name] * loss_scale(c)) for name in names]
    bounds.append(("Certified", c.bound))
    measured = (_wording(c).measured, c.empirical_risk, _risk(c, c.empirical_risk, True))
    return [measured, *((name, value, _risk(c, value)) for name, value in bounds)]


def sections(c: Certificate) -> dict[str, Table]:
    """Labels and values, as plain text."""
    terms = [(_wording(c).measured, _risk(c, c.empirical_risk, nearest=True)), ("n", counted(c))]
    if c.kl is not None and "holdout" not in c.delta_spent:
        terms.append(("KL (nats)", f"{c.kl:,.2f}"))
    for name, label in _labels(c).items():
        if value := c.terms.get(name):
            if name == "variance_proxy":
                value *= loss_scale(c) * loss_scale(c)
            is_risk = name.endswith(("_bound", "distance"))
            row = (label, _risk(c, value * loss_scale(c)) if is_risk else f"{value:,.6g}")
            terms.insert(1 if name == "risk_bound" else len(terms), row)
    shown = [(LABELS[k], _risk(c, part, nearest=True)) for k, part in parts(c).items() if part > 0]
    return {
        "What is covered": [
            ("Predictor", kind_named(c.predictor).description),
            ("Loss", f"The {c.quantity.rstrip(',')}. {c.loss_definition}"),
            ("Output", logit_reading(c)),
            ("Attack", c.attack and f"{c.attack}. It sees the weights and the true label."),
            ("Prior", c.prior),
            ("Method", _wording(c).title),
        ],
        "Terms": terms,
        "Where the bound comes from": [*shown, ("Most to blame", _blame(c))],
        **spending(c, {**SHARE_LABELS, **_wording(c).shares}),
    }


def counted(c: Evidence) -> str:
    return f"{c.n:,} {c.unit}s" + (f" in {c.rows:,} rows" if c.rows != c.n else "")


def summary(c: Certificate) -> str:
    if unsoundness(c):
        return headline(c)
    paragraphs = (wrapped(text, "") for text in warnings(c))
    return "\n".join([printable(headline(c)), *paragraphs])


def spending(result: Evidence, labels: Mapping[str, str]) -> dict[str, Table]:
    shares = [(labels.get(name, name), f"{part:.4g}") for name, part in result.delta_spent.items()]
    return {f"How the failure probability of {result.delta:g} is spent": shares}


def with_details(result: Evidence, summary: str, tables: Mapping[str, Table]) -> str:
    """The whole text of a result, with any stored verdicts before its `tables`."""
    if verdicts := [(k, "Met" if met else "Not met") for k, met in result.requirements.items()]:
        tables = {"Requirements on the bounds above": verdicts, **tables}
    lines = [summary]
    for title, table in tables.items():
        width = max((len(label) for label, _ in table), default=0) + 2
        rows = (wrapped(value, f"  {printable(label):{width}}") for label, value in table if value)
        lines += ["", title, *rows]
    return "\n".join([*lines, "", "Assumptions", *(wrapped(a, "  - ") for a in result.assumptions)])


def full_text(c: Certificate) -> str:
    return headline(c) if unsoundness(c) else with_details(c, summary(c), sections(c))


def _quantity(c: Certificate) -> str:
    """`quantity` names a threshold only if it is not the default, and not its class."""
    if not (threshold := at_threshold(c, thresholds(c))):
        return c.quantity
    return f"{re.sub(', at a threshold of [^,]+', '', c.quantity).rstrip(',')}, {threshold},"


def _ranges(c: Certificate) -> list[str]:
    """A bounded loss is only so if new data stay within what the user declared."""
    if c.loss.startswith("custom:") and "unbounded" not in c.terms:
        return ["that loss always lies between 0 and 1"]
    ends = [(part["low"], part["high"]) for part in c.loss_config if {"low", "high"} <= set(part)]
    return list(dict.fromkeys(f"all targets lie between {low} and {high}" for low, high in ends))


def _share_without_kl(c: Certificate, risk: float) -> float:
    """The share of the gap above `risk` that PAC-Bayes-kl would leave at a KL of 0."""
    if "holdout" in c.delta_spent:
        return 1.0
    kl = max(c.kl or c.terms.get("log_ratio", 0), 0) + max(c.terms.get("log_priors", 0), 0)
    risk = risk if risk < 1 and "unbounded" not in c.terms else 0.5
    entry = math.log(2 * math.sqrt(c.n)) - math.log(c.delta)
    without, whole = (kl_inverse(risk, (entry + more) / c.n) - risk for more in (0, kl))
    return without / whole


def _advice(c: Certificate, part: str) -> str:
    """`part` is one of `Certificate.breakdown`."""
    own: dict[str, str] = {}
    if "distance" in c.delta_spent:
        own = _TRANSFER
    elif ONE_CALL in c.terms or "prior_fraction" in c.terms:
        own = _ONE_CALL
    elif "holdout" in c.delta_spent:
        own = _HOLD_OUT
    return own.get(part, _ANY_ROUTE[part])


def _for_a_weak_bound(c: Certificate) -> str:
    """For one that is no better than ignoring the input."""
    if (c.kl or c.terms.get("log_ratio", 0)) > c.n / 10:
        return f"The KL is too large for n. {_advice(c, 'kl')}"
    trivial = min(c.terms.get(name, c.bound) for name in ("guessing_risk", "constant_risk"))
    if c.empirical_risk >= trivial / 2:
        return f"The measured loss is high. {_advice(c, 'measured')}"
    found = parts(c)
    largest = max(("rows", "monte_carlo", "kl", "predictor"), key=found.__getitem__)
    return f"The measured loss is low, but the margin above it is wide. {_advice(c, largest)}"


def _wording(c: Certificate) -> Wording:
    theorem = recorded_theorem(c)
    return theorem.wording if theorem else Wording(c.method)


def _labels(c: Certificate) -> dict[str, str]:
    return {**TERM_LABELS, **_wording(c).terms}


def _blame(c: Certificate) -> str:
    """For a bound that is more than a quarter above the measured loss, its largest other part."""
    found = parts(c)
    if c.bound <= 1.25 * found.pop("measured"):
        return ""
    part = max(found, key=found.__getitem__)
    return f"{LABELS[part]}. {_advice(c, part)}"


def _risk(c: Certificate, value: float, nearest: bool = False) -> str:
    """To three digits, and rounded up unless `nearest`."""
    scale, suffix = (100, "%") if is_rate(c) else (1, "")
    return rounded_up(float(f"{value:.3g}") if nearest else value, scale) + suffix
