"""Putting a computed bound into a `Certificate`."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import keras
import numpy as np

from keras_pacbayes.certification import assumptions
from keras_pacbayes.certification.certificate import Certificate, software_versions
from keras_pacbayes.certification.exporting import fixed_predictor
from keras_pacbayes.certification.loss_record import loss_config
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.losses import ZeroOne
from keras_pacbayes.models.record import digest
from keras_pacbayes.models.signature import signature


class Finding(NamedTuple):
    """What a method computed: fields of `Certificate`, with a bounded loss scaled to [0, 1]."""

    bound: float
    empirical_risk: float
    kl: float | None
    method: str
    terms: dict[str, float]
    delta_spent: dict[str, float]
    digests: Mapping[str, str] = MappingProxyType({})
    assumptions: Sequence[str] = ()

    def extended(
        self, bound: float, terms: dict[str, float], delta_spent: dict[str, float]
    ) -> "Finding":
        """The finding for another predictor, whose bound follows from this Gibbs one."""
        return self._replace(
            bound=bound,
            terms={**self.terms, "gibbs_bound": self.bound, **terms},
            delta_spent={**self.delta_spent, **delta_spent},
        )


class Context(NamedTuple):
    """What is known of the model. The fields are those of `Certificate`."""

    prior: str
    assumptions: list[str]
    checks: list[str]
    digests: dict[str, str]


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
    model: keras.Model, finding: Finding, request: Request, sample: Sample, context: Context
) -> Certificate:
    loss, shapes = sample.loss
    terms, spent = dict(finding.terms), dict(finding.delta_spent)
    if request.attempts > 1:
        spent["other_attempts"] = request.delta * (1 - 1 / request.attempts)
    unit = loss.unit(shapes)
    if unit != 1 or not loss.is_bounded:
        terms["loss_scale" if loss.is_bounded else "unbounded"] = unit
    if loss.is_zero_or_one(shapes) and loss.name == ZeroOne.name:
        terms["guessing_risk"] = 1 - 1 / max(shapes[0][-1] or 2, 2)
    elif len(parts := loss.parts()) == 1 and (guessing := parts[0].loss.guessing_risk()):
        terms["guessing_risk"] = guessing
    certificate = Certificate(
        bound=float(finding.bound) * unit,
        empirical_risk=float(finding.empirical_risk) * unit,
        kl=finding.kl,
        n=sample.n,
        delta=request.delta,
        method=finding.method,
        loss=loss.name,
        predictor=request.predictor,
        assumptions=[
            *assumptions.about_rows(sample),
            *context.assumptions,
            *finding.assumptions,
            *([assumptions.ONE_ATTACK] if sample.threat else []),
            *assumptions.about_attempts(request.attempts),
        ],
        terms=terms,
        delta_spent=spent,
        quantity=loss.noun + " under attack" * bool(sample.threat),
        loss_definition=loss.definition(shapes),
        loss_config=loss_config(loss),
        attack=str(sample.threat.attack) if sample.threat else "",
        population=assumptions.population(model, sample),
        unit=sample.unit,
        duplicates=sample.duplicates,
        rows=sample.census.rows,
        prior=context.prior,
        checks=context.checks,
        seed=request.seed,
        digests={**context.digests, **finding.digests, "data": sample.census.digest},
        signature=[],
        versions=software_versions(),
    )
    fixed = fixed_predictor(model, request.predictor, certificate)
    return dataclasses.replace(certificate, signature=signature(fixed))
