"""Theorems for rows that the predictor has never seen."""

import math
from dataclasses import replace

import numpy as np

from keras_pacbayes.bounds import derived, gaffke, sampling
from keras_pacbayes.bounds.budget import Shares
from keras_pacbayes.bounds.classical import TOLERANCE, round_up
from keras_pacbayes.bounds.theorem import (
    Bound,
    InconsistentError,
    Measurement,
    Theorem,
    Wording,
    expect,
)

GAFFKE_CITED = "Gaffke's, as proved by Vlassis and Thomas, arXiv:2607.08415"

_SHARE = {"holdout": "The hold-out bound"}
_PLAN_TERMS = {"labels": "Rows labelled", "cap": "Largest weighted score"}


class HeldOut(Theorem):
    """Chernoff's bound, for any loss in [0, 1]."""

    name = "holdout-kl"
    wording = Wording("Hold-out bound (Chernoff's kl form)", shares=_SHARE)

    def shares(self, delta: float) -> Shares:
        return {"holdout": delta}

    def bound(self, found: Measurement) -> Bound:
        return Bound(sampling.chernoff_kl(found.risk, found.n, found.shares["holdout"]))


class ClopperPearson(HeldOut):
    """The exact bound, where each independent example's loss is 0 or 1."""

    name = "clopper-pearson"
    wording = Wording("Hold-out bound (Clopper-Pearson)", shares=_SHARE)

    def bound(self, found: Measurement) -> Bound:
        errors = math.ceil(found.risk * found.n - 1e-6)
        return Bound(sampling.clopper_pearson(errors, found.n, found.shares["holdout"]))

    def check(self, found: Measurement) -> None:
        expect("empirical_risk", found.risk, round(found.risk * found.n) / found.n)


class Gaffke(HeldOut):
    """For any other loss, and for a rate that is the ratio of two means over groups.

    Without the units' own values it gives a bound below any that they could.
    """

    name = "gaffke"
    wording = Wording(f"Hold-out bound ({GAFFKE_CITED})", shares=_SHARE)

    def bound(self, found: Measurement) -> Bound:
        delta = found.shares["holdout"]
        if found.units is not None:
            return Bound(gaffke.upper_bound(gaffke.Units.of(*found.units), delta))
        if not found.histogram:
            return Bound(gaffke.lowest_bound(found.risk, found.n, delta))
        # Neither lies below Gaffke's bound on the unrounded values, so the lower one is free.
        rounded = gaffke.upper_bound(gaffke.Units.counted_in(found.histogram), delta)
        return Bound(min(rounded, super().bound(found).value))

    def check(self, found: Measurement) -> None:
        _check_histogram(found, found.n, found.risk)


class StoredBets(HeldOut):
    """Metrics of format 1 have it for groups. It gives the bound of groups that are all alike."""

    name = "bets"
    wording = Wording("Hold-out bound over groups (fixed bets)", shares=_SHARE)

    def bound(self, found: Measurement) -> Bound:
        delta = found.shares["holdout"]
        if found.units is None:
            return Bound(sampling.fixed_bets(np.array([found.risk]), delta, copies=found.n))
        return Bound(sampling.bets_on(*gaffke.Units.of(*found.units), delta))


class Planned(HeldOut):
    """For the scores of the rows that a plan drew. The histogram has them divided by their cap."""

    name = "planned"
    wording = Wording(
        f"Bound from chosen labels ({GAFFKE_CITED})",
        _PLAN_TERMS,
        _SHARE,
        measured="Estimated from the labels",
        unverified="The labels, and that the plan was made before them.",
    )

    def bound(self, found: Measurement) -> Bound:
        scores = gaffke.Units.counted_in(found.histogram)
        scaled = self._of_scores(scores, found.shares["holdout"])
        return Bound(round_up(found.terms.get("cap", 1.0) * scaled))

    def check(self, found: Measurement) -> None:
        if found.terms["cap"] < 1:
            raise InconsistentError("`cap` is below 1")
        _check_histogram(found, found.terms["labels"], found.risk / found.terms["cap"])

    def _of_scores(self, scores: gaffke.Units, delta: float) -> float:
        return gaffke.upper_bound(scores, delta)


class PlannedInRounds(Planned):
    """It holds after any number of labels, so the bound itself may decide when to stop."""

    name = "planned-in-rounds"
    wording = Planned.wording._replace(title="Bound from chosen labels, at any stop (fixed bets)")

    def _of_scores(self, scores: gaffke.Units, delta: float) -> float:
        return sampling.bets_on(*scores, delta)


CHERNOFF, CLOPPER_PEARSON, GAFFKE, BETS = HeldOut(), ClopperPearson(), Gaffke(), StoredBets()
PLANNED, IN_ROUNDS = Planned(), PlannedInRounds()


def _check_histogram(found: Measurement, count: float, mean: float) -> None:
    if not count or sum(found.histogram.values()) != count:
        raise InconsistentError("`loss_counts` do not add up to the number of values")
    if max(gaffke.Units.counted_in(found.histogram).rate, 0) < mean * (1 - TOLERANCE):
        raise InconsistentError("`loss_counts` contradict the measured loss")


class Transfer(Theorem):
    """A first model's bound, plus one on its distance from another. `power` 2 is for squares."""

    def __init__(self, name: str, by: str, distance: HeldOut, power: int = 1) -> None:
        self.name, self.power, self._distance = name, power, distance
        self.wording = Wording(
            f"Transfer by {by}",
            terms={
                "previous_bound": "The first model's certificate",
                "distance": "Measured distance between the models",
                "distance_bound": "Bound on that distance",
            },
            shares={
                "previous": "The first model's certificate",
                "distance": "The bound on the distance",
            },
            measured="First model's loss plus distance",
            unverified="The first certificate, and the distance from its model.",
        )

    def shares(self, delta: float) -> Shares:
        return {"distance": delta}

    def bound(self, found: Measurement) -> Bound:
        upper = self._distance.bound(self._of_the_distance(found)).value
        value = derived.transferred(found.terms["previous_bound"], upper, self.power)
        return Bound(value, {"distance_bound": upper})

    def check(self, found: Measurement) -> None:
        before, distance = found.terms["previous_risk"], found.terms["distance"]
        expect("empirical_risk", found.risk, derived.transferred(before, distance, self.power))
        self._distance.check(self._of_the_distance(found))

    def _of_the_distance(self, found: Measurement) -> Measurement:
        shares = self._distance.shares(found.shares["distance"])
        return replace(found, risk=found.terms["distance"], shares=shares)


EXACT_TRANSFER = Transfer("transfer", "disagreement (Clopper-Pearson)", CLOPPER_PEARSON)
BOUNDED_TRANSFER = Transfer("transfer-gaffke", f"disagreement ({GAFFKE_CITED})", GAFFKE)
SQUARED_TRANSFER = Transfer(
    "transfer-squared-gaffke", f"the root mean squared distance ({GAFFKE_CITED})", GAFFKE, power=2
)
_STORED_TRANSFERS = (
    Transfer("transfer-kl", "disagreement (Chernoff's kl form)", CHERNOFF),
    Transfer(
        "transfer-squared", "the root mean squared distance (Chernoff's kl form)", CHERNOFF, 2
    ),
)
TRANSFERS = {
    each.name: each
    for each in (EXACT_TRANSFER, BOUNDED_TRANSFER, SQUARED_TRANSFER, *_STORED_TRANSFERS)
}
