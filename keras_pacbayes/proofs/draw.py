"""The bound for one fixed draw of the weights."""

from keras_pacbayes.bounds.methods import Formula
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.fixed import OneDraw
from keras_pacbayes.proofs.base import Bound, Measurement, Proof, Shares
from keras_pacbayes.proofs.options import Options


class DrawProof(Proof):
    """The draw's own log ratio takes the KL's place, and its risk needs no Monte Carlo step.

    `formula` must be proved for a single draw, whose log ratio can be negative.
    """

    predictor = OneDraw

    def __init__(self, method: str, name: str, formula: Formula) -> None:
        self.method, self.name = method, name
        self.title, self._formula = formula

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        return {"pac_bayes": delta}

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        draw = meter.one_draw()
        terms = {"log_ratio": draw.drawn.log_ratio, "log_priors": meter.stochastic.log_priors()}
        risk = meter.fixed_risk(draw)
        return Measurement(risk, None, meter.rows.n, terms, shares, digests=draw.digests())

    def bound(self, found: Measurement) -> Bound:
        return Bound(self._formula(found.draw_terms(found.risk)))
