"""The fields that results share, and how a file holds them."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from keras_pacbayes._files import Count, FilePath, Finite, Fraction, NotNegative, digest
from keras_pacbayes.losses.resolving import LossConfig

_BESIDE_THE_CLAIM = ("requirements", "date", "files", "checksum")
Paths = Mapping[str, FilePath | None]
"""By what each file is for, such as "model" or "data"."""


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


Stored = TypeVar("Stored", bound=Evidence)


def claim_digest(claim: Evidence) -> str:
    """By which a later certificate names one that it builds on."""
    content = {name: value for name, value in vars(claim).items() if name not in _BESIDE_THE_CLAIM}
    return digest([json.dumps(content, sort_keys=True)])


def loss_scale(claim: Evidence) -> float:
    """What the risks among its terms are divided by."""
    return claim.terms.get("loss_scale", 1.0)


def with_files(result: Stored, paths: Paths) -> Stored:
    """A copy that names the files. Call it before saving."""
    return dataclasses.replace(result, files={**result.files, **describe_files(paths)})


def describe_files(paths: Paths) -> dict[str, dict[str, str]]:
    return {role: _described(Path(path)) for role, path in paths.items() if path}


def _described(path: Path) -> dict[str, str]:
    """A folder or a pipe has no bytes to read again, and so only a name."""
    name = path.absolute().name
    if not path.is_file():
        return {"name": name}
    with path.open("rb") as file:
        return {"name": name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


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
