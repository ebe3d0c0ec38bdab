"""`Certificate`, its file format and its words."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from keras_pacbayes import _files as files
from keras_pacbayes._files import Count, NotNegative
from keras_pacbayes._text import printable, rounded_up, wrapped
from keras_pacbayes.bounds.classical import inflate, kl_inverse
from keras_pacbayes.bounds.held_out import (
    CHERNOFF,
    CLOPPER_PEARSON,
    GAFFKE,
    IN_ROUNDS,
    PLANNED,
    TRANSFERS,
)
from keras_pacbayes.bounds.pac_bayes import THEOREMS, THEOREMS_AFTER_PREVIOUS
from keras_pacbayes.bounds.theorem import Theorem, Wording
from keras_pacbayes.certificates import evidence, migrations
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.resolving import BY_NAME

FORMAT_VERSION = 3

_PARTS = {
    "measured": "The measured loss",
    "monte_carlo": "Monte Carlo error",
    "rows": "The number of rows",
    "kl": "The KL",
    "predictor": "The choice of predictor",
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


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(evidence.Evidence):
    """With probability 1 - `delta`, the predictor's mean loss on new data is at most `bound`.

    Printing it gives that statement, its terms and its assumptions.

    Attributes:
        bound: the proved upper bound.
        empirical_risk: the mean loss measured on the rows.
        kl: KL(posterior || prior) in nats, or None where the method has none.
        n: the number of independent examples or groups.
        delta: the whole probability that the statement is false.
        method: the theorem used.
        loss: the loss's name.
        predictor: which way of predicting is covered.
        assumptions: what must be true and could not be checked.
        terms: the other numbers that `bound` follows from. Risks among them are divided by
            `terms["loss_scale"]`, where that is given.
        loss_counts: where the bound needs more than the mean loss, how often each value of it
            occurs, rounded up and on a scale that ends at 1.
        delta_spent: the parts of `delta`, by what they pay for.
        quantity: the loss in words.
        loss_definition: what the loss counts.
        loss_config: a built-in loss's settings, for each output that it scores.
        class_names: those of the model's classes, in order, if they have names.
        attack: the attack that the loss was measured under, if any.
        population: the data that the bound speaks of.
        leaves_out: why that is not all new data, as names that programs can compare.
        provisos: the conditions that the statement itself names.
        cautions: signs that it may say less than it seems to.
        unit: what `n` counts.
        duplicates: what identical inputs were declared to be, or "unknown".
        seen_inputs: for `verify`, which of the distinct inputs training saw too, as packed bits.
        rows: the number of rows given.
        prior: where the prior was declared to come from.
        checks: what the audit checked.
        seed: the seed given, if any.
        digests: those of the stochastic "model", of the fixed "network" that is covered, of a
            Task's "preprocessor" and of the "data", however they are stored, and the SHA-256 of a
            .tflite "file".
        input_dtypes: those of a subclassed model's inputs, which `export` cannot read from it.
        signature: a few outputs on made-up inputs, which identify the layers.
        versions: the software that issued it.
        requirements: those made when it was issued, and whether each is met.
        date: the day of issue, in UTC.
        files: the "name" and "sha256" of each file that the command read.
        checksum: that of the file that it was loaded from, by which `verify` notices an edit.
    """

    bound: NotNegative
    empirical_risk: NotNegative
    loss: str
    quantity: str
    attack: str
    loss_counts: dict[str, Count] = field(default_factory=dict)

    def __str__(self) -> str:
        if unsoundness(self):
            return headline(self)
        return evidence.with_details(self, summary(self), sections(self))

    def __repr__(self) -> str:
        shown = ("bound", "empirical_risk", "kl", "n", "delta", "method", "loss", "predictor")
        return f"Certificate({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def breakdown(self) -> dict[str, float]:
        """The bound's parts: "measured", "monte_carlo", "rows", "kl" and "predictor".

        They add up to the bound. How the gap is divided between "rows" and "kl" is approximate.
        """
        scale = evidence.loss_scale(self)
        measured = min(self.empirical_risk, self.bound)
        sampled = min(max(scale * self.terms.get("risk_bound", 0), measured), self.bound)
        gibbs = min(max(scale * self.terms.get("gibbs_bound", math.inf), sampled), self.bound)
        rows = (gibbs - sampled) * _share_without_kl(self, sampled / scale if scale > 0 else 0)
        values = (measured, sampled - measured, rows, gibbs - sampled - rows, self.bound - gibbs)
        return dict(zip(_PARTS, values, strict=True))

    def save(self, path: files.FilePath) -> None:
        """Writes JSON, atomically.

        Args:
            path: the file.
        """
        files.write_json(path, "certificate", FORMAT_VERSION, evidence.content_of(self, "bound"))

    @classmethod
    def load(cls, path: files.FilePath) -> "Certificate":
        """Reads a file written by `save`. This checks its form, not its truth.

        Args:
            path: the file.
        """
        content, version = files.read_json(path, "certificate", FORMAT_VERSION)
        certificate = evidence.loaded(
            cls, migrations.certificate(content, version), path, version >= 3
        )
        if certificate.n > certificate.rows:
            raise files.invalid_entry(path, "n")
        return certificate


def require_certificate(certificate: Any, argument: str = "certificate") -> Certificate:
    if not isinstance(certificate, Certificate):
        raise ValueError(
            f"`{argument}` must be the result of `certify` or of `Certificate.load`. "
            f"Received: an object of type {type(certificate).__name__}"
        )
    return certificate


def recorded_theorem(c: Certificate) -> Theorem | None:
    """None for a certificate of a later version, or one that was edited."""
    offered = [
        *THEOREMS.get(c.predictor, {}).values(),
        *THEOREMS_AFTER_PREVIOUS.get(c.predictor, {}).values(),
    ]
    if c.predictor in evidence.KINDS and c.predictor != evidence.VOTE.name:
        offered += [CHERNOFF, CLOPPER_PEARSON, GAFFKE, PLANNED, IN_ROUNDS]
        if c.predictor == evidence.NETWORK.name or c.predictor not in evidence.IN_KERAS:
            offered += TRANSFERS.values()
    return next((each for each in offered if each.name == c.method), None)


def unsoundness(c: Certificate) -> str | None:
    """Why its bound is on the wrong side of what was measured, if it is."""
    errors = exact_errors(c)
    if evidence.is_below(c.bound, c.empirical_risk):
        return evidence.by_scipy("its bound lies below its measured loss", errors)
    if evidence.is_below(c.terms.get("distance_bound", 0), c.terms.get("distance", 0)):
        return evidence.by_scipy("its bound on the distance lies below the measured one", errors)
    if evidence.is_below(c.terms.get("previous_bound", 0), c.terms.get("previous_risk", 0)):
        return "the earlier certificate's bound lies below its measured loss"
    return None


def exact_errors(c: Certificate) -> float:
    """The count behind a Clopper-Pearson bound, or 0 for any other."""
    rates = {"clopper-pearson": c.empirical_risk, "transfer": c.terms.get("distance", 0)}
    return min(rates.get(c.method, 0), 1) * c.n


def headline(c: Certificate) -> str:
    if reason := unsoundness(c):
        return evidence.unsound_notice(reason)
    predictor = evidence.kind_named(c.predictor)
    limit = _risk(c, c.bound)
    if c.loss.endswith("squared_error") and "+" not in c.loss and "custom:" not in c.loss:
        limit += f", and its root (RMSE) at most {rounded_up(inflate(math.sqrt(c.bound)))}"
    data = evidence.data_in_words(c.population, evidence.sample_of(c), c.unit)
    claim = f"{predictor.subject} {_quantity(c)} on {data} is at most {limit}"
    earlier = [_SAME_DATA] if "previous" in c.delta_spent else []
    return evidence.whole_sentence(c, claim + predictor.when(c.terms), _ranges(c), earlier)


def warnings(c: Certificate) -> list[str]:
    """Its cautions, and whether a prediction that ignores its input would meet the bound."""
    largest = math.inf if "unbounded" in c.terms else evidence.loss_scale(c)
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


def summary(c: Certificate) -> str:
    if unsoundness(c):
        return headline(c)
    paragraphs = (wrapped(text, "") for text in warnings(c))
    return "\n".join([printable(headline(c)), *paragraphs])


def sections(c: Certificate) -> dict[str, evidence.Table]:
    """Labels and values, as plain text."""
    wording, scale = _wording(c), evidence.loss_scale(c)
    measured = _risk(c, c.empirical_risk, nearest=True)
    terms = [(wording.measured, measured), ("n", evidence.n_in_words(c))]
    if c.kl is not None and "holdout" not in c.delta_spent:
        terms.append(("KL (nats)", f"{c.kl:,.2f}"))
    for name, label in {**evidence.TERM_LABELS, **wording.terms}.items():
        if value := c.terms.get(name):
            if name == "variance_proxy":
                value *= scale * scale
            is_risk = name.endswith(("_bound", "distance"))
            row = (label, _risk(c, value * scale) if is_risk else f"{value:,.6g}")
            terms.insert(1 if name == "risk_bound" else len(terms), row)
    shown = [(_PARTS[k], _risk(c, v, nearest=True)) for k, v in c.breakdown().items() if v > 0]
    return {
        "What is covered": [
            ("Predictor", evidence.kind_named(c.predictor).description),
            ("Loss", f"The {c.quantity.rstrip(',')}. {c.loss_definition}"),
            ("Output", evidence.logit_reading(c)),
            ("Attack", c.attack and f"{c.attack}. It sees the weights and the true label."),
            ("Network" if "holdout" in c.delta_spent else "Prior", c.prior),
            ("Method", wording.title),
        ],
        "Terms": terms,
        "Where the bound comes from": [*shown, ("To tighten it", _blame(c))],
        **evidence.spending(c, {**evidence.SHARE_LABELS, **wording.shares}),
    }


def steps(c: Certificate) -> list[tuple[str, float, str]]:
    """The label, value and text of the measured loss, each bound on the way, and the last."""
    labels = {**evidence.TERM_LABELS, **_wording(c).terms}
    names = [name for name in ("risk_bound", "gibbs_bound") if name in c.terms]
    bounds = [(labels.get(name, name), c.terms[name] * evidence.loss_scale(c)) for name in names]
    bounds.append(("Certified", c.bound))
    measured = (_wording(c).measured, c.empirical_risk, _risk(c, c.empirical_risk, True))
    return [measured, *((name, value, _risk(c, value)) for name, value in bounds)]


def is_rate(c: Certificate) -> bool:
    return BY_NAME.get(c.loss, BoundedLoss).is_rate


def _quantity(c: Certificate) -> str:
    """`quantity` names a threshold only if it is not the default, and not its class."""
    if not (threshold := evidence.at_threshold(c, evidence.thresholds(c))):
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
    elif "labels" in c.terms:
        own = {**_HOLD_OUT, "rows": "Label more rows, or give a better `guess`."}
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
    found = c.breakdown()
    largest = max(("rows", "monte_carlo", "kl", "predictor"), key=found.__getitem__)
    return f"The measured loss is low, but the margin above it is wide. {_advice(c, largest)}"


def _wording(c: Certificate) -> Wording:
    theorem = recorded_theorem(c)
    return theorem.wording if theorem else Wording(c.method)


def _blame(c: Certificate) -> str:
    """For a bound that is more than a quarter above the measured loss, its largest other part."""
    found = c.breakdown()
    if c.bound <= 1.25 * found.pop("measured"):
        return ""
    part = max(found, key=found.__getitem__)
    return f"{_PARTS[part]} adds the most. {_advice(c, part)}"


def _risk(c: Certificate, value: float, nearest: bool = False) -> str:
    """To three digits, and rounded up unless `nearest`."""
    scale, suffix = (100, "%") if is_rate(c) else (1, "")
    return rounded_up(float(f"{value:.3g}") if nearest else value, scale) + suffix
