"""Bounds on a predictor's loss from labelled rows that it has never seen.

It may be random, as a prior is. Then each row meets a draw of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.auditing.freshness import Role
from keras_pacbayes.bounds import sampling
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.any_model import candidates_of, is_at_its_prior
from keras_pacbayes.predictors.base import Predictor
from keras_pacbayes.predictors.fixed import Fixed, OneDraw
from keras_pacbayes.predictors.gibbs import Gibbs, predictor_of
from keras_pacbayes.proofs.base import Bound, InconsistentError, Measurement, Proof, Shares, expect
from keras_pacbayes.proofs.options import Options


class HoldOutProof(Proof):
    """Chernoff's bound, for any loss in [0, 1]."""

    method = name = "holdout-kl"
    title = "Hold-out bound (Chernoff's kl form)"
    share_labels: Mapping[str, str] = {
        "holdout": "The hold-out bound",
        "other_candidates": "The other networks tried",
    }

    def __init__(self, predictor: type[Predictor]) -> None:
        self.predictor = predictor

    def check_rows(self, audit: Audit, loss: ModelLoss, options: Options) -> None:
        if audit.role is Role.PAC_BAYES and not is_at_its_prior(audit.model):
            raise CertificationError(
                "The posterior has left the prior, so these rows are not held out from it. Use "
                "`certify`."
            )

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        """The rows may have picked the network from several, so each of those gets its share."""
        if (candidates := candidates_of(meter.model)) == 1:
            return {"holdout": delta}
        return {"holdout": delta / candidates, "other_candidates": delta - delta / candidates}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        model, n, candidates = meter.model, meter.rows.n, candidates_of(meter.model)
        terms: dict[str, float] = {"candidates": candidates} if candidates > 1 else {}
        if self.predictor in (Gibbs, OneDraw):  # Their certificates always have this term.
            terms["log_priors"] = model.log_priors()
        if self.predictor is Gibbs:
            risks = meter.risks_of_one_pass()
            return self._worst(Measurement(0, model.kl(), n, terms, shares), risks, meter.rows)
        fixed = (
            meter.one_draw() if self.predictor is OneDraw else predictor_of(model, self.predictor)
        )
        assert isinstance(fixed, Fixed)
        if isinstance(fixed, OneDraw):
            terms["log_ratio"] = fixed.drawn.log_ratio
        found = Measurement(0, None, n, terms, shares, digests=fixed.digests())
        return self._worst(found, meter.fixed_risks(fixed), meter.rows)

    def _worst(self, found: Measurement, risks: Sequence[float], rows: Rows) -> Measurement:
        """Each reading of the rows has its own risk and n."""
        pairs = zip(risks, rows.readings, strict=True)
        readings = (replace(found, risk=risk, n=each.n) for risk, each in pairs)
        return max(readings, key=lambda each: self.bound(each).value)

    def bound(self, found: Measurement) -> Bound:
        return Bound(sampling.chernoff_kl(found.risk, found.n, found.shares["holdout"]))

    def check_record(self, found: Measurement) -> None:
        has_its_kl = found.kl == (0 if self.predictor is Gibbs else None)
        if not has_its_kl or ("log_ratio" in found.terms) != (self.predictor is OneDraw):
            raise InconsistentError("its terms are not those of a hold-out bound on its predictor")


class ClopperPearsonProof(HoldOutProof):
    """The exact bound, where each independent example's loss is 0 or 1."""

    method = name = "clopper-pearson"
    title = "Hold-out bound (Clopper-Pearson)"

    def bound(self, found: Measurement) -> Bound:
        errors = round(found.risk * found.n)
        return Bound(sampling.clopper_pearson(errors, found.n, found.shares["holdout"]))

    def check_record(self, found: Measurement) -> None:
        super().check_record(found)
        expect("empirical_risk", found.risk, round(found.risk * found.n) / found.n)


def holdout_proof(predictor: type[Predictor], rows: Rows, loss: ModelLoss) -> HoldOutProof:
    is_binomial = loss.is_zero_or_one() and rows.are_whole
    return ClopperPearsonProof(predictor) if is_binomial else HoldOutProof(predictor)
