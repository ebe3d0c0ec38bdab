"""Theorems for rows that the predictor has never seen."""

import math

import numpy as np

from keras_pacbayes.bounds import derived, sampling
from keras_pacbayes.bounds.budget import Shares
from keras_pacbayes.bounds.theorem import Bound, Measurement, Theorem, Wording, expect

_SHARE = {"holdout": "The hold-out bound"}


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


class Bets(HeldOut):
    """For a rate that is the ratio of two means over groups.

    Without the groups' own values it gives the lowest bound possible, which equal ones would have.
    """

    name = "bets"
    wording = Wording("Hold-out bound over groups (fixed bets)", shares=_SHARE)

    def bound(self, found: Measurement) -> Bound:
        delta = found.shares["holdout"]
        if found.units is None:
            return Bound(sampling.fixed_bets(np.array([found.risk]), delta, copies=found.n))
        values, exposures = found.units
        return Bound(sampling.fixed_bets(values, delta, exposures))


CHERNOFF, CLOPPER_PEARSON, BETS = HeldOut(), ClopperPearson(), Bets()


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
        shares = self._distance.shares(found.shares["distance"])
        distance = Measurement(found.terms["distance"], None, found.n, {}, shares)
        upper = self._distance.bound(distance).value
        value = derived.transferred(found.terms["previous_bound"], upper, self.power)
        return Bound(value, {"distance_bound": upper})

    def check(self, found: Measurement) -> None:
        before, distance = found.terms["previous_risk"], found.terms["distance"]
        expect("empirical_risk", found.risk, derived.transferred(before, distance, self.power))


EXACT_TRANSFER = Transfer("transfer", "disagreement (Clopper-Pearson)", CLOPPER_PEARSON)
BOUNDED_TRANSFER = Transfer("transfer-kl", "disagreement (Chernoff's kl form)", CHERNOFF)
SQUARED_TRANSFER = Transfer(
    "transfer-squared", "the root mean squared distance (Chernoff's kl form)", CHERNOFF, power=2
)
TRANSFERS = {each.name: each for each in (EXACT_TRANSFER, BOUNDED_TRANSFER, SQUARED_TRANSFER)}
