"""A certificate in words."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from keras_pacbayes._support.text import printable, rounded_up, wrapped
from keras_pacbayes.bounds.inversion import inflate
from keras_pacbayes.bounds.theorem import Wording
from keras_pacbayes.certificates import breakdown, sentences
from keras_pacbayes.certificates.arithmetic import recorded_theorem, unsoundness
from keras_pacbayes.certificates.evidence import Evidence, loss_scale
from keras_pacbayes.certificates.scope import kind_named
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.resolving import BY_NAME

if TYPE_CHECKING:
    from keras_pacbayes.certificates.certificate import Certificate

Table = list[tuple[str, str]]


class Milestone(NamedTuple):
    label: str
    value: float
    text: str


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


def headline(certificate: Certificate) -> str:
    c = certificate
    if reason := unsoundness(c):
        return sentences.unsound(reason)
    predictor = kind_named(c.predictor)
    limit = _risk(c, c.bound)
    if c.loss.endswith("squared_error") and "+" not in c.loss and "custom:" not in c.loss:
        limit += f", and its root (RMSE) at most {rounded_up(inflate(math.sqrt(c.bound)))}"
    data = sentences.data(c.population, sentences.sample_of(c), c.unit)
    claim = f"{predictor.subject} {_quantity(c)} on {data} is at most {limit}"
    earlier = [_SAME_DATA] if "previous" in c.delta_spent else []
    return sentences.whole(c, claim + predictor.when(c.terms), _ranges(c), earlier)


def _quantity(c: Certificate) -> str:
    """`quantity` names a threshold only if it is not the default, and not its class."""
    if not (threshold := sentences.at_threshold(c, sentences.thresholds(c))):
        return c.quantity
    return f"{re.sub(', at a threshold of [^,]+', '', c.quantity).rstrip(',')}, {threshold},"


def _ranges(c: Certificate) -> list[str]:
    """A bounded loss is only so if new data stay within what the user declared."""
    if c.loss.startswith("custom:") and "unbounded" not in c.terms:
        return ["that loss always lies between 0 and 1"]
    ends = [(part["low"], part["high"]) for part in c.loss_config if {"low", "high"} <= set(part)]
    return list(dict.fromkeys(f"all targets lie between {low} and {high}" for low, high in ends))


def warnings(certificate: Certificate) -> list[str]:
    """What a reader should know before relying on the headline."""
    verdict = _verdict(certificate)
    advice = [f"{verdict} {breakdown.for_weak_bound(certificate)}"] if verdict else []
    return [*certificate.cautions, *advice]


def _verdict(c: Certificate) -> str | None:
    """For a bound that a prediction which ignores its input would meet."""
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
    return " ".join(found) or None


def is_rate(certificate: Certificate) -> bool:
    return BY_NAME.get(certificate.loss, BoundedLoss).is_rate


def steps(certificate: Certificate) -> list[Milestone]:
    """From the measured loss, through the bounds on the way, to the certified one."""
    c = certificate
    label = _wording(c).measured
    labels = _labels(c)
    names = [name for name in ("risk_bound", "gibbs_bound") if name in c.terms]
    bounds = [(labels.get(name, name), c.terms[name] * loss_scale(c)) for name in names]
    return [
        Milestone(label, c.empirical_risk, _risk(c, c.empirical_risk, nearest=True)),
        *(
            Milestone(name, value, _risk(c, value))
            for name, value in [*bounds, ("Certified", c.bound)]
        ),
    ]


def sections(certificate: Certificate) -> dict[str, Table]:
    """Labels and values, as plain text."""
    c = certificate
    measured = steps(c)[0]
    terms = [(measured.label, measured.text), ("n", counted(c))]
    if c.kl is not None and "holdout" not in c.delta_spent:
        terms.append(("KL (nats)", f"{c.kl:,.2f}"))
    for name, label in _labels(c).items():
        if value := c.terms.get(name):
            if name == "variance_proxy":
                value *= loss_scale(c) * loss_scale(c)
            is_risk = name.endswith(("_bound", "distance"))
            row = (label, _risk(c, value * loss_scale(c)) if is_risk else f"{value:,.6g}")
            terms.insert(1 if name == "risk_bound" else len(terms), row)
    share_labels = {**SHARE_LABELS, **_wording(c).shares}
    return {
        "What is covered": [
            ("Predictor", kind_named(c.predictor).description),
            ("Loss", f"The {c.quantity.rstrip(',')}. {c.loss_definition}"),
            ("Output", sentences.logit_reading(c)),
            ("Attack", c.attack and f"{c.attack}. It sees the weights and the true label."),
            ("Prior", c.prior),
            ("Method", _wording(c).title),
        ],
        "Terms": terms,
        "Where the bound comes from": [
            *(
                (breakdown.LABELS[name], _risk(c, part, nearest=True))
                for name, part in breakdown.parts(c).items()
                if part > 0
            ),
            ("Most to blame", _blame(c)),
        ],
        f"How the failure probability of {c.delta:g} is spent": [
            (share_labels.get(name, name), f"{part:.4g}") for name, part in c.delta_spent.items()
        ],
    }


def counted(c: Evidence) -> str:
    return f"{c.n:,} {c.unit}s" + (f" in {c.rows:,} rows" if c.rows != c.n else "")


def summary(certificate: Certificate) -> str:
    if unsoundness(certificate):
        return headline(certificate)
    paragraphs = (wrapped(text, "") for text in warnings(certificate))
    return "\n".join([printable(headline(certificate)), *paragraphs])


def stored_verdicts(result: Evidence) -> dict[str, Table]:
    """A section, if there are any."""
    table = [(text, "Met" if is_met else "Not met") for text, is_met in result.requirements.items()]
    return {"Requirements on the bounds above": table} if table else {}


def details(tables: Mapping[str, Table], assumptions: Sequence[str]) -> list[str]:
    """Lines of text."""
    lines = []
    for title, table in tables.items():
        width = max((len(label) for label, _ in table), default=0) + 2
        rows = (wrapped(value, f"  {printable(label):{width}}") for label, value in table if value)
        lines += ["", title, *rows]
    return [*lines, "", "Assumptions", *(wrapped(text, "  - ") for text in assumptions)]


def full_text(certificate: Certificate) -> str:
    if unsoundness(certificate):
        return headline(certificate)
    tables = {**stored_verdicts(certificate), **sections(certificate)}
    rest = details(tables, certificate.assumptions)
    return "\n".join([summary(certificate), *rest])


def _wording(certificate: Certificate) -> Wording:
    theorem = recorded_theorem(certificate)
    return theorem.wording if theorem else Wording(certificate.method)


def _labels(certificate: Certificate) -> dict[str, str]:
    return {**TERM_LABELS, **_wording(certificate).terms}


def _blame(certificate: Certificate) -> str:
    part = breakdown.most_to_blame(certificate)
    return f"{breakdown.LABELS[part]}. {breakdown.for_part(certificate, part)}" if part else ""


def _risk(certificate: Certificate, value: float, nearest: bool = False) -> str:
    """To three digits, and rounded up unless `nearest`."""
    scale, suffix = (100, "%") if is_rate(certificate) else (1, "")
    return rounded_up(float(f"{value:.3g}") if nearest else value, scale) + suffix
