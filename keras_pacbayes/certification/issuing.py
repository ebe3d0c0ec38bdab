"""Putting a computed bound into a `Certificate`."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import keras
import numpy as np

from keras_pacbayes import _backend, _internals
from keras_pacbayes.certification import assumptions
from keras_pacbayes.certification.auditing import Audit
from keras_pacbayes.certification.baseline import baseline_terms
from keras_pacbayes.certification.certificate import Certificate, software_versions
from keras_pacbayes.certification.exporting import fixed_predictor
from keras_pacbayes.certification.loss_record import loss_config
from keras_pacbayes.certification.sample import Sample
from keras_pacbayes.losses import Dice
from keras_pacbayes.models.adapted import base_of
from keras_pacbayes.models.record import digest
from keras_pacbayes.models.signature import signature
from keras_pacbayes.models.stochastic_model import network_of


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
    provisos: Sequence[str] = ()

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
    """What is known of the model. All but `audit` are fields of `Certificate`."""

    audit: Audit
    prior: str
    assumptions: list[str]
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
    terms |= baseline_terms(sample)
    if sample.unseen_shares is not None:
        terms["once_weight"] = sample.once_weight
    scope = context.audit.scope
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
        quantity=_quantity(sample),
        loss_definition=loss.definition(shapes),
        loss_config=loss_config(loss),
        attack=str(sample.threat.attack) if sample.threat else "",
        population=scope.population,
        provisos=list(dict.fromkeys([*scope.provisos, *finding.provisos])),
        cautions=list(scope.cautions),
        unit=sample.unit,
        duplicates=sample.duplicates,
        rows=sample.census.rows,
        prior=context.prior,
        checks=context.audit.checks,
        seed=request.seed,
        digests={**context.digests, **finding.digests, "data": sample.census.digest},
        input_dtypes=_input_dtypes(model, sample),
        signature=[],
        versions=software_versions(),
    )
    fixed = fixed_predictor(model, request.predictor, certificate)
    return dataclasses.replace(certificate, signature=signature(fixed))


def _input_dtypes(model: keras.Model, sample: Sample) -> list[str]:
    if _internals.graph_inputs(base_of(network_of(model))) is not None:
        return []
    tensors = keras.tree.flatten(_backend.to_tensors(sample.probe.x))
    return [keras.backend.standardize_dtype(tensor.dtype) for tensor in tensors]


def _quantity(sample: Sample) -> str:
    """The loss in words, with every setting that the statement would be false without."""
    (loss, shapes), settings = sample.loss, []
    for part in loss.parts():
        if getattr(part.loss, "threshold", 0.5) != 0.5:
            settings.append(f"at a threshold of {vars(part.loss)['threshold']:g}")
        if part.loss.ignore_label is not None:
            settings.append(f"not counting the label {part.loss.ignore_label}")
        if len(shapes[part.position]) > 2 and not isinstance(part.loss, Dice):
            settings.append("averaged within each example")
    quantity = loss.noun
    if sample.threat:
        quantity += f" under attack ({sample.threat.attack})"
    if not settings:
        return quantity
    return f"{quantity.rstrip(',')}, {', '.join(dict.fromkeys(settings))},"
