"""The parts of a sentence that certificates, metrics, verdicts and guarantees share.

People quote such a sentence alone, so it names all that it would be false without.
"""

import math
from collections.abc import Sequence

from keras_pacbayes._support.text import confidence
from keras_pacbayes.certificates.evidence import Evidence, Statement
from keras_pacbayes.data.reading.class_names import positive_class

NEW_DATA = "new data"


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


def data(population: str, sample: str, unit: str, is_within_class: bool = False) -> str:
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
