"""The fields of a certificate, which proofs and wording read."""

import json
from dataclasses import dataclass, field

from keras_pacbayes._support.documents import Count, Finite, Fraction, NotNegative
from keras_pacbayes.losses.binding.loss_record import LossConfig
from keras_pacbayes.models.digests import digest

_BESIDE_THE_CLAIM = ("requirements", "date", "files", "checksum")


@dataclass(frozen=True, kw_only=True, repr=False)
class Evidence:
    """Which predictor was measured on which rows. `Certificate` documents these."""

    kl: NotNegative | None
    n: Count
    delta: Fraction
    method: str
    predictor: str
    assumptions: list[str]
    terms: dict[str, Finite]
    delta_spent: dict[str, Finite]
    loss_definition: str
    loss_config: LossConfig
    class_names: list[str] = field(default_factory=list)
    population: str
    leaves_out: list[str] = field(default_factory=list)
    provisos: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    unit: str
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


@dataclass(frozen=True, kw_only=True, repr=False)
class Claim(Evidence):
    """A bound on one loss. `Certificate` adds its words and its file."""

    bound: NotNegative
    empirical_risk: NotNegative
    loss: str
    quantity: str
    attack: str


def claim_digest(claim: Claim) -> str:
    """By which a later certificate names one that it builds on."""
    content = {name: value for name, value in vars(claim).items() if name not in _BESIDE_THE_CLAIM}
    return digest([json.dumps(content, sort_keys=True)])


def loss_scale(claim: Evidence) -> float:
    """What the risks among its terms are divided by."""
    return claim.terms.get("loss_scale", 1.0)
