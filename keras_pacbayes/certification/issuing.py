"""Putting a computed bound into a `Certificate`."""

from typing import NamedTuple

import numpy as np

from keras_pacbayes.certification import assumptions
from keras_pacbayes.certification.certificate import Certificate, software_versions
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.models.record import digest


class Finding(NamedTuple):
    """What a method computed. The fields are those of `Certificate`."""

    bound: float
    empirical_risk: float
    kl: float | None
    method: str
    terms: dict[str, float]
    delta_spent: dict[str, float]


class Request(NamedTuple):
    """What was asked for."""

    predictor: str
    delta: float
    attempts: int
    seed: int | None


def noise_for(model_digest: str, sample: Sample, seed: int | None) -> np.random.Generator:
    """The same for the same model and rows, and unrelated to any noise that shaped the model."""
    inputs = np.sort(sample.census.inputs).view(np.int64)
    return np.random.default_rng(int(digest([model_digest, inputs, repr(seed)]), 16))


def issue(
    finding: Finding,
    request: Request,
    sample: Sample,
    prior: str,
    assumed: list[str],
    digests: dict[str, str],
) -> Certificate:
    loss, shapes = sample.loss
    terms, spent = dict(finding.terms), dict(finding.delta_spent)
    if request.attempts > 1:
        spent["other_attempts"] = request.delta * (1 - 1 / request.attempts)
    if loss.is_zero_or_one(shapes):
        terms["guessing_risk"] = 1 - 1 / max(shapes[0][-1] or 2, 2)
    return Certificate(
        bound=float(finding.bound),
        empirical_risk=float(finding.empirical_risk),
        kl=finding.kl,
        n=sample.n,
        delta=request.delta,
        method=finding.method,
        loss=loss.name,
        predictor=request.predictor,
        assumptions=[
            *assumptions.about_rows(sample),
            *assumed,
            *assumptions.about_attempts(request.attempts),
        ],
        terms=terms,
        delta_spent=spent,
        quantity=loss.noun,
        loss_definition=loss.definition(shapes),
        unit=sample.unit,
        rows=sample.census.rows,
        prior=prior,
        seed=request.seed,
        digests={**digests, "data": sample.census.digest},
        versions=software_versions(),
    )
