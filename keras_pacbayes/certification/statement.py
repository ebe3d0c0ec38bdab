"""A certificate in words."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from keras_pacbayes._text import confidence, printable, rounded_up, wrapped
from keras_pacbayes.bounds.inversion import inflate
from keras_pacbayes.certification import breakdown, remedies

if TYPE_CHECKING:
    from keras_pacbayes.certification.certificate import Certificate

Table = list[tuple[str, str]]


class Step(NamedTuple):
    label: str
    value: float
    text: str


_SUBJECTS = {"draw": "the exported model's", "prior": "the prior network's"}

_PREDICTORS = {
    "gibbs": (
        "A new draw of the weights for each prediction, as `sample_predictions` makes. "
        "`model.predict` uses the posterior mean, which this certificate does not cover."
    ),
    "prior": "The prior network, without noise. The trained posterior is not covered.",
    "network": "The network as it is, in inference mode.",
    "mean": "The posterior mean, as `model.predict` uses and `export` gives.",
    "draw": "One fixed draw of the weights, which `export` gives. `model.predict` is not covered.",
    "vote": (
        "The class that most of several draws predict, with new draws for each prediction. One "
        "frozen ensemble is not covered."
    ),
}

_METHODS = {
    "kl": "PAC-Bayes-kl",
    "mixture": "Catoni's bound, averaged over lambda",
    "recursive-kl": "Recursive PAC-Bayes, split-kl",
    "recursive-mixture": "Recursive PAC-Bayes, with Catoni's bound averaged over lambda",
    "single-draw-mixture": "Catoni's bound averaged over lambda, for a single draw",
    "catoni": "Catoni's bound, on a fixed grid",
    "mcallester": "McAllester's bound",
    "localized": "Localized PAC-Bayes, Phi form",
    "localized-bernstein": "Localized PAC-Bayes, Bernstein form",
    "single-draw": "PAC-Bayes-kl for a single draw",
    "chernoff": "PAC-Bayes-Chernoff",
    "clopper-pearson": "Hold-out bound (Clopper-Pearson)",
    "holdout-kl": "Hold-out bound (Chernoff's kl form)",
}

_TERMS = {
    "risk_bound": "With Monte Carlo error",
    "draws": "Independent draws",
    "rows_per_draw": "Rows per draw",
    "log_priors": "Price of choosing the prior (nats)",
    "candidates": "Networks tried, at most",
    "lambda": "Lambda",
    "tilt": "Xi times lambda",
    "log_partition": "Upper bound on log Z",
    "prior_draws": "Prior draws for log Z",
    "log_ratio": "Log posterior / prior (nats)",
    "loss_scale": "Largest possible loss",
    "clip": "Monte Carlo step clipped at",
    "variance_proxy": "Variance proxy",
    "psi": "Psi at the best lambda",
    "previous_bound": "The earlier certificate",
    "excess_bound": "That, with the excess loss",
    "direct_bound": "From these rows alone",
    "gibbs_bound": "Bound for a new draw",
    "votes": "Draws per vote, at least",
    "tandem_bound": "Bound on two draws both erring",
    "unlabelled_n": "Unlabelled examples or groups",
    "disagreement_bound": "Bound on disagreement with a draw",
}

_DELTA_PARTS = {
    "pac_bayes": "The PAC-Bayes inequality",
    "monte_carlo": "The Monte Carlo step",
    "partition": "The bound on log Z",
    "tandem_pac_bayes": "The inequality for pairs of draws",
    "tandem_monte_carlo": "The Monte Carlo step for pairs",
    "disagreement": "The bound on disagreement",
    "square_pac_bayes": "The inequality for the squared loss",
    "square_monte_carlo": "The Monte Carlo step for its square",
    "gradient_monte_carlo": "The Monte Carlo step for gradients",
    "previous": "The earlier certificate",
    "worse_pac_bayes": "The inequality for added loss",
    "worse_monte_carlo": "The Monte Carlo step for it",
    "not_better_pac_bayes": "The inequality for saved loss",
    "not_better_monte_carlo": "The Monte Carlo step for that",
    "other_classes": "The other classes",
    "holdout": "The hold-out bound",
    "other_candidates": "The other networks tried",
    "other_attempts": "The other attempts",
}

_RATES = ("zero_one", "multi_label", "expected_error", "outside_tolerance")


def headline(certificate: "Certificate") -> str:
    """People quote this alone, so it names all that it would be false without."""
    c = certificate
    subject = _SUBJECTS.get(c.predictor, "the model's")
    limit = _risk(c, c.bound)
    if c.loss.endswith("squared_error") and "+" not in c.loss and "custom:" not in c.loss:
        limit += f", and its root (RMSE) at most {rounded_up(inflate(math.sqrt(c.bound)))}"
    if c.predictor == "gibbs":
        limit += ", when its weights are drawn anew for each prediction"
    if c.predictor == "vote":
        votes = c.terms.get("votes", 1)
        limit += f", when each prediction is a vote of at least {votes:g} new draws of its weights"
    provisos = [*_ranges(c), *c.provisos]
    return (
        f"With probability at least {confidence(c.delta)}, {subject} {c.quantity} on "
        f"{data_in_words(c.population, c.unit)} is at most {limit}{ending(provisos, c.unit)}"
    )


def _ranges(c: "Certificate") -> list[str]:
    """A bounded loss is only so if new data stay within what the user declared."""
    if c.loss.startswith("custom:") and "unbounded" not in c.terms:
        return ["that loss always lies between 0 and 1"]
    ends = [(part["low"], part["high"]) for part in c.loss_config if {"low", "high"} <= set(part)]
    return list(dict.fromkeys(f"all targets lie between {low} and {high}" for low, high in ends))


def data_in_words(population: str, unit: str) -> str:
    if unit == "group":
        return f"{population}, averaged over new groups that count equally,"
    return population


def ending(provisos: Sequence[str], unit: str) -> str:
    """Closes a statement."""
    conditions = f", provided that {', and that '.join(provisos)}" if provisos else ""
    return conditions + ("; a single group may do worse." if unit == "group" else ".")


def covered(certificate: "Certificate") -> str:
    return _PREDICTORS.get(certificate.predictor, certificate.predictor)


def warnings(certificate: "Certificate") -> list[str]:
    """What a reader should know before relying on the headline."""
    verdict = _verdict(certificate)
    advice = [f"{verdict} {remedies.for_weak_bound(certificate)}"] if verdict else []
    return [*certificate.cautions, *advice]


def _verdict(c: "Certificate") -> str | None:
    """For a bound that a prediction which ignores its input would meet."""
    largest = math.inf if "unbounded" in c.terms else loss_scale(c)
    sentences = []
    if c.bound >= largest:
        sentences.append("This bound is vacuous: no loss can exceed it.")
    elif c.bound >= c.terms.get("guessing_risk", largest):
        sentences.append("This bound is vacuous: guessing does as well.")
    if c.bound >= (constant := c.terms.get("constant_risk", math.inf)):
        sentences.append(
            f"{'It' if sentences else 'This bound'} is no better than always predicting the "
            f"{'cheapest' if c.loss == 'cost' else 'commonest'} class, a constant prediction that "
            f"gives {_risk(c, constant, nearest=True)} on these rows."
        )
    return " ".join(sentences) or None


def loss_scale(certificate: "Certificate") -> float:
    return certificate.terms.get("loss_scale", 1.0)


def is_rate(certificate: "Certificate") -> bool:
    return certificate.loss in _RATES


def steps(certificate: "Certificate") -> list[Step]:
    """From the measured loss, through the bounds on the way, to the certified one."""
    c = certificate
    label = "Measured for new draws" if "gibbs_bound" in c.terms else "Measured on the rows"
    names = [name for name in ("risk_bound", "gibbs_bound") if name in c.terms]
    bounds = [(_TERMS[name], c.terms[name] * loss_scale(c)) for name in names]
    return [
        Step(label, c.empirical_risk, _risk(c, c.empirical_risk, nearest=True)),
        *(Step(name, value, _risk(c, value)) for name, value in [*bounds, ("Certified", c.bound)]),
    ]


def sections(certificate: "Certificate") -> dict[str, Table]:
    """Labels and values, as plain text."""
    c = certificate
    counted = f"{c.n:,} {c.unit}s" + (f" in {c.rows:,} rows" if c.rows != c.n else "")
    measured = steps(c)[0]
    terms = [(measured.label, measured.text), ("n", counted)]
    if c.kl is not None:
        terms.append(("KL (nats)", f"{c.kl:,.2f}"))
    for name, label in _TERMS.items():
        if value := c.terms.get(name):
            if name == "variance_proxy":
                value *= loss_scale(c) * loss_scale(c)
            is_risk = name.endswith("_bound")
            row = (label, _risk(c, value * loss_scale(c)) if is_risk else f"{value:,.6g}")
            terms.insert(1 if name == "risk_bound" else len(terms), row)
    return {
        "What is covered": [
            ("Predictor", covered(c)),
            ("Loss", f"{c.loss}. {c.loss_definition}"),
            ("Attack", c.attack and f"{c.attack}. It sees the weights and the true label."),
            ("Prior", c.prior),
            ("Method", _METHODS.get(c.method, c.method)),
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
            (_DELTA_PARTS.get(name, name), f"{part:.4g}") for name, part in c.delta_spent.items()
        ],
    }


def full_text(certificate: "Certificate") -> str:
    lines = [printable(headline(certificate))]
    lines += [wrapped(text, "") for text in warnings(certificate)]
    for title, table in sections(certificate).items():
        width = max((len(label) for label, _ in table), default=0) + 2
        rows = (wrapped(value, f"  {printable(label):{width}}") for label, value in table if value)
        lines += ["", title, *rows]
    lines += ["", "Assumptions", *(wrapped(text, "  - ") for text in certificate.assumptions)]
    return "\n".join(lines)


def _blame(certificate: "Certificate") -> str:
    part = breakdown.most_to_blame(certificate)
    return f"{breakdown.LABELS[part]}. {remedies.for_part(certificate, part)}" if part else ""


def _risk(certificate: "Certificate", value: float, nearest: bool = False) -> str:
    """To three digits, and rounded up unless `nearest`."""
    scale, suffix = (100, "%") if is_rate(certificate) else (1, "")
    return rounded_up(float(f"{value:.3g}") if nearest else value, scale) + suffix
