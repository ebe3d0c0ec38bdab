"""What results share: their fields, what they speak of, and the parts of their statements."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from keras_pacbayes import _files as files
from keras_pacbayes._files import Count, FilePath, Finite, Fraction, NotNegative, digest
from keras_pacbayes._text import confidence, printable, wrapped
from keras_pacbayes.bounds.classical import TOLERANCE
from keras_pacbayes.data.classes import positive_class
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.losses.resolving import LossConfig

# What a stored statement may leave out, as its file names it, and how it says so.
SEEN_BY_PRIOR, SEEN_BY_MODEL, KEPT_BY_SPLIT = "seen_by_prior", "seen_by_model", "kept_by_split"
LEFT_OUT = {
    SEEN_BY_PRIOR: "with no input that the prior saw in training",
    SEEN_BY_MODEL: "with no input that the model saw in training",
    KEPT_BY_SPLIT: "(but for a frequent input that the split left out)",
}
COPIES = "the repeated inputs in its data are copies, not chance repeats"
OF_THE_MEAN = "taking the mean that it outputs as its prediction"
EVENLY_COPIED = "no kind of row was copied more often than others"
DECLARED_TAILS = "the user's unproved assumption about the loss's tails holds"
OWN_PREVALENCE = "its classes are as frequent as in these rows, and not as in training"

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
    "earlier_tries": "Earlier tries on these rows",
}

MISCOUNTED_ERRORS = 999
"""At this count, stored exact bounds may lie below the measured rate, or be needlessly high."""

_BESIDE_THE_CLAIM = ("requirements", "date", "files", "checksum")
Table = list[tuple[str, str]]
Paths = Mapping[str, FilePath | None]
"""By what each file is for, such as "model" or "data"."""


def declared_unseen(subject: str = "the model", rows: str = "these rows") -> str:
    return f"{subject} has seen none of {rows}, nor a copy of one (declared, not checked)"


def carried_over(provisos: Sequence[str], model: str, rows: str) -> list[str]:
    """An earlier certificate's provisos, with the names that its model and its rows now have."""
    named = (text.replace("the model has seen", f"{model} has seen") for text in provisos)
    return [text.replace("these rows", rows) for text in named]


@dataclass(frozen=True)
class Scope:
    """Its fields are those of `Certificate`. Only a stored one brings `leaves_out`."""

    leaves_out: Sequence[str] = ()
    provisos: Sequence[str] = ()
    cautions: Sequence[str] = ()

    def joined(self, other: "Scope") -> "Scope":
        """For a statement that rests on both."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Scope(*(tuple(dict.fromkeys([*ours, *theirs])) for ours, theirs in pairs))

    def population(self, label: int | str | None = None) -> str:
        """In words, within one true class if `label` is given."""
        data = "new data" if label is None else f"new data whose true class is {label!r}"
        return " ".join([data, *(LEFT_OUT[reason] for reason in self.leaves_out)])


def omits_common_input(prior_rows: Footprint, leaves_out: Sequence[str]) -> bool:
    """Whether a stored statement leaves out an input that is too frequent to be a copy."""
    if not (leaves_out and prior_rows.rows):
        return KEPT_BY_SPLIT in leaves_out
    counts = prior_rows.counts
    is_common = counts.max() >= max(10, 5 * np.median(counts), counts.sum() / 200)
    return bool(is_common) or KEPT_BY_SPLIT in leaves_out


class Kind(NamedTuple):
    """A way of predicting that a statement can cover.

    Attributes:
        name: as a result records it.
        description: what is covered and what is not, for a reader.
        subject: whose loss a statement speaks of.
        condition: for a random one, what a statement would be false without.
    """

    name: str
    description: str
    subject: str = "the model's"
    condition: str = ""

    @property
    def is_random(self) -> bool:
        return bool(self.condition)

    def when(self, terms: Mapping[str, float]) -> str:
        return self.condition.format(votes=terms.get("votes", 1))


GIBBS = Kind(
    "gibbs",
    "A new draw of the weights for each prediction, as `sample_predictions` makes. "
    "`model.predict` uses the posterior mean, which this certificate does not cover.",
    condition=", when its weights are drawn anew for each prediction",
)
VOTE = Kind(
    "vote",
    "The class that most of several draws predict, with new draws for each prediction. One frozen "
    "ensemble is not covered.",
    condition=", when each prediction is a vote of at least {votes:g} new draws of its weights",
)
DRAW = Kind(
    "draw",
    "One fixed draw of the weights, which `export` gives. `model.predict` is not covered.",
    "the exported model's",
)
MEAN = Kind("mean", "The network that `model.predict` runs and `export` gives, with no noise.")
PRIOR = Kind(
    "prior",
    "The prior network, without noise. The trained posterior is not covered.",
    "the prior network's",
)
NETWORK = Kind("network", "The network as it is, in inference mode.")
FILE = Kind("file", "The .tflite file that has the recorded SHA-256.", "the .tflite model's")
FUNCTION = Kind("function", "The function that was given, as it was then.")
PREDICTIONS = Kind("predictions", "The model that made the given predictions.")

IN_KERAS = {kind.name: kind for kind in (GIBBS, VOTE, DRAW, MEAN, PRIOR, NETWORK)}
KINDS = IN_KERAS | {kind.name: kind for kind in (FILE, FUNCTION, PREDICTIONS)}


def kind_named(name: str) -> Kind:
    """A later release may know more kinds. Its results still print."""
    return KINDS.get(name, Kind(name, name))


@dataclass(frozen=True, kw_only=True, repr=False)
class Statement:
    """What every result says of itself. `Certificate` documents these."""

    delta: Fraction
    n: Count
    unit: str
    method: str
    population: str
    provisos: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    assumptions: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Evidence(Statement):
    """One that also records which predictor was measured on which rows, for `verify`."""

    kl: NotNegative | None
    predictor: str
    terms: dict[str, Finite]
    delta_spent: dict[str, Finite]
    loss_definition: str
    loss_config: LossConfig
    class_names: list[str] = field(default_factory=list)
    leaves_out: list[str] = field(default_factory=list)
    duplicates: str
    seen_inputs: str = ""
    rows: Count
    prior: str
    checks: list[str]
    seed: int | None
    digests: dict[str, str]
    input_dtypes: list[str] = field(default_factory=list)
    signature: list[Finite]
    versions: dict[str, str]
    requirements: dict[str, bool] = field(default_factory=dict)
    # Two results are equal whenever, and from whichever files, they were issued.
    date: str = field(default="", compare=False)
    files: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    checksum: str = field(default="", compare=False)


def claim_digest(claim: Evidence) -> str:
    """By which a later certificate names one that it builds on."""
    content = {name: value for name, value in vars(claim).items() if name not in _BESIDE_THE_CLAIM}
    return digest([json.dumps(content, sort_keys=True)])


def loss_scale(claim: Evidence) -> float:
    """What the risks among its terms are divided by."""
    return claim.terms.get("loss_scale", 1.0)


def is_on_unlabelled(result: Evidence) -> bool:
    """Whether its rows had no labels, as for a transfer or a plan."""
    return "distance" in result.delta_spent or "labels" in result.terms


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def describe_files(paths: Paths) -> dict[str, dict[str, str]]:
    """A folder or a pipe has no bytes to read again, and so only a name."""
    found = {}
    for role, path in ((role, Path(path)) for role, path in paths.items() if path):
        found[role] = {"name": path.absolute().name}
        if path.is_file():
            with path.open("rb") as file:
                found[role]["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def checksum_of(result: Evidence) -> str:
    """It shows a slip of the hand. It is no signature, since anyone can work it out again."""
    content = {**dataclasses.asdict(result), "checksum": ""}
    # Other programs may write 1.0 back as 1.
    plain = json.loads(
        json.dumps(content),
        parse_int=lambda digits: repr(float(digits)),
        parse_float=lambda digits: repr(float(digits)),
    )
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def content_of(result: Evidence, first: str) -> dict[str, Any]:
    """What is saved, with the field `first` on top for a human reader.

    A checksum that was read is kept, so that saving again does not hide an edit.
    """
    content = {**dataclasses.asdict(result), "checksum": result.checksum or checksum_of(result)}
    return {first: content[first], "requirements": content["requirements"], **content}


Issued = TypeVar("Issued", bound=Evidence)


def loaded(kind: type[Issued], content: Any, path: FilePath, has_checksum: bool = True) -> Issued:
    """From what `content_of` gave. This checks its form, not its truth."""
    result = files.checked_record(kind, content, path)
    if has_checksum and not result.checksum:
        raise files.invalid_entry(path, "checksum")
    return result


def whole_sentence(
    result: Statement, claim: str, first: Sequence[str] = (), last: Sequence[str] = ()
) -> str:
    """`claim`, between its confidence and its conditions. `first` and `last` are more provisos.

    People quote one sentence alone, so it names all that it would be false without.
    """
    provisos = [*first, *result.provisos, *last]
    conditions = f", provided that {', and that '.join(provisos)}" if provisos else ""
    # No check can see noisy copies, or rows from one source.
    if result.unit == "group":
        independence = "the groups are taken to be independent, and a single group may do worse"
    else:
        independence = "the rows are taken to be independent"
    opening = f"With probability at least {confidence(result.delta)}"
    return f"{opening}, {claim.rstrip(',')}{conditions}; {independence}."


def unsound_notice(reason: str) -> str:
    """What stands in place of a statement that its own numbers refute."""
    return f"This result is unsound, and certifies nothing: {reason}. Certify again."


def is_below(bound: float, measured: float) -> bool:
    return bound < measured * (1 - TOLERANCE)


def by_scipy(reason: str, errors: float) -> str:
    """Adds the known cause, where it applies."""
    if round(errors) != MISCOUNTED_ERRORS:
        return reason
    return f"{reason} (earlier releases relied on a SciPy function that is wrong at 999 errors)"


def data_in_words(population: str, sample: str, unit: str, is_within_class: bool = False) -> str:
    """What a bound speaks of. `sample` is what it was measured on, such as "200 rows"."""
    clauses = [f"drawn like these {sample}"]
    if unit == "group" and is_within_class:  # A group counts by its share of rows in the class.
        clauses.append("with each example drawn at random from a random new group")
    elif unit == "group":
        clauses.append("averaged over new groups that count equally")
    if population != "new data":
        return f"{population}, {', '.join(clauses)},"
    return f"{population} {', '.join(clauses)}" + "," * (len(clauses) > 1)


def sample_of(c: Evidence) -> str:
    return f"{c.rows:,} rows" + (f" in {c.n:,} groups" if c.unit == "group" else "")


def n_in_words(c: Evidence) -> str:
    return f"{c.n:,} {c.unit}s" + (f" in {c.rows:,} rows" if c.rows != c.n else "")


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
