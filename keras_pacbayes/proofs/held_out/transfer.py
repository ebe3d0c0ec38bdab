"""Carrying a certificate over to another model, through their distance on unlabelled rows."""

from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np

from keras_pacbayes.bounds import predictors, sampling
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.forward.evaluator import Outputs
from keras_pacbayes.losses import AbsoluteError, SquaredError, ZeroOne
from keras_pacbayes.losses.binding.decisions import NO_CLASS, DecisionRule
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.any_model import candidates_of
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.base import Bound, InconsistentError, Measurement, Proof, Shares, expect
from keras_pacbayes.proofs.claim import Claim, claim_digest, loss_scale
from keras_pacbayes.proofs.options import Options

LOSSES = (ZeroOne, AbsoluteError, SquaredError)
"""Those that are a distance between a prediction and a label, or its square."""

EXACT, BOUNDED, SQUARED = "transfer", "transfer-kl", "transfer-squared"

TITLES = {
    EXACT: "Transfer by disagreement (Clopper-Pearson)",
    BOUNDED: "Transfer by disagreement (Chernoff's kl form)",
    SQUARED: "Transfer by the root mean squared distance (Chernoff's kl form)",
}

_SAME_DATA = "The unlabelled rows come from the same distribution as the first certificate's rows."


class FirstModel(NamedTuple):
    """The predictor that has a certificate, and its own meter on the unlabelled rows."""

    certificate: Claim
    predictor: Predictor
    meter: Meter


class TransferProof(Proof):
    """Its delta includes that of the first certificate. Only `measure` needs `first`."""

    measured_label = "First model's loss plus distance"
    term_labels: Mapping[str, str] = {
        "previous_bound": "The first model's certificate",
        "distance": "Measured distance between the models",
        "distance_bound": "Bound on that distance",
    }
    share_labels: Mapping[str, str] = {
        "previous": "The first model's certificate",
        "distance": "The bound on the distance",
        "other_candidates": "The other networks tried",
    }

    def __init__(
        self, name: str, predictor: type[Predictor], first: FirstModel | None = None
    ) -> None:
        self.method = self.name = name
        self.title, self.predictor, self._first = TITLES[name], predictor, first
        self._power = 2 if name == SQUARED else 1

    def spent_before(self, options: Options) -> Shares:
        assert self._first is not None
        return {"previous": self._first.certificate.delta}

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        """These may be the very inputs whose labels picked either network from several."""
        assert self._first is not None
        tried = max(candidates_of(meter.model), candidates_of(self._first.meter.model))
        others = {"other_candidates": delta - delta / tried} if tried > 1 else {}
        return {"distance": delta / tried, **others}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        assert self._first is not None
        previous, other = self._first.certificate, predictor_of(meter.model)
        assert isinstance(other, Fixed)
        distances = _distances(meter, other, _predictions(self._first))
        readings = (*self._first.meter.rows.readings, *meter.rows.readings)
        distance, n = max(
            ((min(each.weights @ distances / each.n, 1.0), each.n) for each in readings),
            key=lambda pair: self._distance_bound(pair[0], pair[1], shares["distance"]),
        )
        terms = {
            "previous_bound": previous.bound / loss_scale(previous),
            "previous_risk": previous.empirical_risk / loss_scale(previous),
            "distance": float(distance),
            **{k: v for k, v in previous.terms.items() if k in ("guessing_risk", "constant_risk")},
        }
        return Measurement(
            risk=predictors.transferred(terms["previous_risk"], distance, self._power),
            kl=None,
            n=n,
            terms=terms,
            shares=shares,
            digests={
                **other.digests(),
                "previous": claim_digest(previous),
            },
            assumptions=[
                _SAME_DATA,
                *(f"For the first certificate: {text}" for text in previous.assumptions),
            ],
        )

    def bound(self, found: Measurement) -> Bound:
        upper = self._distance_bound(found.terms["distance"], found.n, found.shares["distance"])
        value = predictors.transferred(found.terms["previous_bound"], upper, self._power)
        return Bound(value, {"distance_bound": upper})

    def _distance_bound(self, distance: float, n: int, delta: float) -> float:
        if self.name == EXACT:
            return sampling.clopper_pearson(round(distance * n), n, delta)
        return sampling.chernoff_kl(distance, n, delta)

    def check_record(self, found: Measurement) -> None:
        if "previous" not in found.shares:
            raise InconsistentError("the first certificate's delta is not counted")
        before, distance = found.terms["previous_risk"], found.terms["distance"]
        expect("empirical_risk", found.risk, predictors.transferred(before, distance, self._power))

    def unverified(self, terms: Mapping[str, float]) -> list[str]:
        return ["The first certificate, and the distance from its model."]


def transfer_method(loss: ModelLoss, are_examples: bool) -> str:
    """`are_examples`: whether each row is independent, and not a copy or one of a group."""
    if loss.name == SquaredError.name:
        return SQUARED
    return EXACT if loss.is_zero_or_one() and are_examples else BOUNDED


def _predictions(first: FirstModel) -> np.ndarray:
    """Each row's, as a label would be given, or NaN. A vote has new draws for each row."""
    votes = int(first.certificate.terms.get("votes", 1))
    found: np.ndarray | None = None
    for number, positions, outputs in first.meter.outputs_by_row(first.predictor, votes):
        values = _as_labels(first.meter.loss, outputs)
        if found is None:
            found = np.empty((votes, first.meter.rows.census.rows, *values.shape[1:]))
        found[number, positions] = values
    assert found is not None
    if votes == 1:
        return found[0]
    # The vote's certificate holds however ties are broken.
    support = np.stack([(found == each).sum(axis=0) for each in found])
    return np.take_along_axis(found, support.argmax(axis=0)[None], axis=0)[0]


def _as_labels(loss: ModelLoss, outputs: Outputs) -> np.ndarray:
    (part,) = loss.parts()
    _reject_masks(outputs, part.position)
    if isinstance(part.loss, ZeroOne):
        classes = DecisionRule.of(loss, "`transfer`").read(*outputs).classes
        return np.where(classes == NO_CLASS, np.nan, classes)
    scores = np.asarray(keras.tree.flatten(outputs.values)[part.position], np.float64)
    limits = part.loss.get_config()
    return np.clip(scores.reshape(with_class_axis(scores.shape)), limits["low"], limits["high"])


def _distances(meter: Meter, other: Fixed, labels: np.ndarray) -> np.ndarray:
    """Each row's loss against the first model's prediction, and 1 where that is NaN."""
    (part,), found = meter.loss.parts(), np.empty(len(labels))
    for _, positions, outputs in meter.outputs_by_row(other):
        _reject_masks(outputs, part.position)
        y = [np.nan_to_num(labels[positions])] * len(meter.loss.shapes)
        found[positions] = meter.loss.measure(y, *outputs)
    return np.where(np.isnan(labels).reshape(len(labels), -1).any(axis=1), 1.0, found)


def _reject_masks(outputs: Outputs, position: int) -> None:
    if position in outputs.masks:
        raise CertificationError(
            "An output is masked, so the two models need not be scored at the same positions. "
            "Use `holdout_bound` on labelled rows."
        )
