"""A PAC-Bayes bound on the predictor that draws new weights for each prediction."""

from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.bounds import methods
from keras_pacbayes.bounds.methods import FORMULAS
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.base import Bound, Measurement, Proof, Shares
from keras_pacbayes.proofs.options import Options


class GibbsProof(Proof):
    """Monte Carlo bounds the empirical risk, and one of `FORMULAS` carries that to new data."""

    predictor = Gibbs

    def __init__(self, method: str) -> None:
        self.method = self.name = method
        self.title = FORMULAS[method].title

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        return methods.split_delta(delta)

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        return max(self.readings(meter, shares), key=lambda found: self.bound(found).value)

    def readings(self, meter: Meter, shares: Shares) -> list[Measurement]:
        """One for each way of counting identical inputs."""
        draws, kl = meter.monte_carlo(), meter.stochastic.kl()
        common = {**draws.terms(), "log_priors": meter.stochastic.log_priors()}
        found = []
        for risk in meter.risks(draws, "Certifying"):
            terms = risk.record(risk.upper_bound(shares["monte_carlo"])) | common
            found.append(Measurement(risk.mean, kl, meter.rows.n, terms, shares))
        return found

    def bound(self, found: Measurement) -> Bound:
        return Bound(FORMULAS[self.method].bound(found.pac_bayes_terms()))

    def check_record(self, found: Measurement) -> None:
        found.check_monte_carlo()


class ThroughGibbs(Proof):
    """A proof for another predictor that starts from the bound of `gibbs`."""

    measured_label = "Measured for new draws"

    def __init__(self, gibbs: GibbsProof) -> None:
        self.gibbs = gibbs
        self.method, self.name, self.title = gibbs.method, gibbs.name, gibbs.title
        self.term_labels = {
            **gibbs.term_labels,
            "gibbs_bound": "Bound for a new draw",
            **self.term_labels,
        }
        self.share_labels = {**gibbs.share_labels, **self.share_labels}

    def check_rows(self, audit: Audit, loss: ModelLoss, options: Options) -> None:
        DecisionRule.of(loss, f'`predictor="{self.predictor.name}"`')

    def check_record(self, found: Measurement) -> None:
        self.gibbs.check_record(found)
