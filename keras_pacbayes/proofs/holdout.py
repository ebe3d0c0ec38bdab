"""Bounds on a fixed network from rows that it has never seen."""

from collections.abc import Mapping

from keras_pacbayes.bounds import sampling
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.any_model import candidates_of
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.base import Bound, Measurement, Proof, Shares, expect
from keras_pacbayes.proofs.options import Options


class HoldOutProof(Proof):
    """Chernoff's bound, for any loss in [0, 1]."""

    method = name = "holdout-kl"
    title = "Hold-out bound (Chernoff's kl form)"
    share_labels: Mapping[str, str] = {
        "holdout": "The hold-out bound",
        "other_candidates": "The other networks tried",
    }

    def __init__(self, predictor: type[Fixed]) -> None:
        self.predictor = predictor

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        """The rows may have picked the network from several, so each of those gets its share."""
        if (candidates := candidates_of(meter.model)) == 1:
            return {"holdout": delta}
        return {"holdout": delta / candidates, "other_candidates": delta - delta / candidates}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        fixed, candidates = predictor_of(meter.model, self.predictor), candidates_of(meter.model)
        assert isinstance(fixed, Fixed)
        terms: dict[str, float] = {"candidates": candidates} if candidates > 1 else {}
        risk = meter.fixed_risk(fixed)
        return Measurement(risk, None, meter.rows.n, terms, shares, digests=fixed.digests())

    def bound(self, found: Measurement) -> Bound:
        return Bound(sampling.chernoff_kl(found.risk, found.n, found.shares["holdout"]))


class ClopperPearsonProof(HoldOutProof):
    """The exact bound, where each independent example's loss is 0 or 1."""

    method = name = "clopper-pearson"
    title = "Hold-out bound (Clopper-Pearson)"

    def bound(self, found: Measurement) -> Bound:
        errors = round(found.risk * found.n)
        return Bound(sampling.clopper_pearson(errors, found.n, found.shares["holdout"]))

    def check_record(self, found: Measurement) -> None:
        expect("empirical_risk", found.risk, round(found.risk * found.n) / found.n)
