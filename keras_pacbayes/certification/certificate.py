"""`Certificate` and its file format."""

import dataclasses
import math
import os
import typing
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import keras

from keras_pacbayes import _files
from keras_pacbayes._text import printable
from keras_pacbayes._version import __version__
from keras_pacbayes.certification import statement

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate:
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
        terms: the other numbers that `bound` follows from.
        delta_spent: the parts of `delta`, by what they pay for.
        quantity: the loss in words.
        loss_definition: what the loss counts.
        unit: what `n` counts.
        rows: the number of rows given.
        prior: where the prior was declared to come from.
        seed: the seed given, if any.
        digests: SHA-256 of the model's weights and of the rows' fingerprints.
        versions: the software that issued it.
    """

    bound: float
    empirical_risk: float
    kl: float | None
    n: int
    delta: float
    method: str
    loss: str
    predictor: str
    assumptions: list[str]
    terms: dict[str, float]
    delta_spent: dict[str, float]
    quantity: str
    loss_definition: str
    unit: str
    rows: int
    prior: str
    seed: int | None
    digests: dict[str, str]
    versions: dict[str, str]

    def __str__(self) -> str:
        return statement.full_text(self)

    def __repr__(self) -> str:
        shown = ("bound", "empirical_risk", "kl", "n", "delta", "method", "loss", "predictor")
        return f"Certificate({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def save(self, path: _files.FilePath) -> None:
        """Writes JSON, atomically."""
        _files.write_json(path, "certificate", FORMAT_VERSION, dataclasses.asdict(self))

    @classmethod
    def load(cls, path: _files.FilePath) -> "Certificate":
        """Reads a file written by `save`. This checks its form, not its truth."""
        content = _files.read_json(path, "certificate", FORMAT_VERSION)
        types = typing.get_type_hints(cls)
        faults = [name for name in types if not _is_a(content.get(name, ...), types[name])]
        faults = faults or [name for name in content if name not in types] or _out_of_range(content)
        if faults:
            raise ValueError(
                f"{printable(os.fspath(path))} has a missing, unknown or invalid entry, "
                f"{faults[0][:40]!r}. Issue the certificate again."
            )
        return cls(**content)


def software_versions() -> dict[str, str]:
    return {
        "keras-pacbayes": __version__,
        "keras": keras.__version__,
        "backend": keras.backend.backend(),
        "numpy": metadata.version("numpy"),
        "scipy": metadata.version("scipy"),
    }


def _is_a(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return isinstance(value, list) and all(_is_a(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(item, parts[1]) for item in value.values())
    if parts:
        return any(_is_a(value, part) for part in parts)
    if kind is float:
        return type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)
    return type(value) is kind


def _out_of_range(content: dict[str, Any]) -> list[str]:
    in_range = {
        "bound": content["bound"] >= 0,
        "empirical_risk": content["empirical_risk"] >= 0,
        "kl": (content["kl"] or 0) >= 0,
        "n": 0 < content["n"] <= content["rows"] < 2**63,
        "delta": 0 < content["delta"] < 1,
    }
    return [name for name, holds in in_range.items() if not holds]
