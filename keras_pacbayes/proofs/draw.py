"""The bound for one fixed draw of the weights."""

from keras_pacbayes.bounds import predictors
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.fixed import OneDraw
from keras_pacbayes.proofs.base import Bound, Measurement, Proof, Shares
from keras_pacbayes.proofs.options import Options


class DrawProof(Proof):
    """The draw's own log ratio takes the KL's place, and its risk needs no Monte Carlo step."""

    predictor = OneDraw

    def __init__(self, method: str, name: str, title: str) -> None:
        self.method, self.name, self.title = method, name, title

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        return {"pac_bayes": delta}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        draw = meter.one_draw()
        terms = {"log_ratio": draw.drawn.log_ratio, "log_priors": meter.stochastic.log_priors()}
        risk = meter.fixed_risk(draw)
        return Measurement(risk, None, meter.rows.n, terms, shares, digests=draw.digests())

    def bound(self, found: Measurement) -> Bound:
        value = predictors.single_draw(
            found.risk,
            found.terms["log_ratio"],
            found.n,
            found.shares["pac_bayes"],
            found.terms["log_priors"],
            mixed=self.method == "mixture",
        )
        return Bound(value)
