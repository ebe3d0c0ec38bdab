"""A vote of fresh draws, and its bound."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from keras_pacbayes.bounds import methods, predictors
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.measuring.monte_carlo import highest
from keras_pacbayes.predictors.gibbs import Gibbs
from keras_pacbayes.proofs.base import Bound, Measurement, Shares
from keras_pacbayes.proofs.gibbs import ThroughGibbs
from keras_pacbayes.proofs.options import Options


class Vote(Gibbs):
    name = "vote"
    description = (
        "The class that most of several draws predict, with new draws for each prediction. One "
        "frozen ensemble is not covered."
    )
    can_be_attacked = False

    @classmethod
    def condition(cls, terms: Mapping[str, float]) -> str:
        votes = terms.get("votes", 1)
        return f", when each prediction is a vote of at least {votes:g} new draws of its weights"


class VoteProof(ThroughGibbs):
    """The better of twice the Gibbs bound and the tandem bound, each at half of delta."""

    predictor = Vote
    term_labels: Mapping[str, str] = {
        "votes": "Draws per vote, at least",
        "tandem_bound": "Bound on two draws both erring",
    }
    share_labels: Mapping[str, str] = {
        "tandem_pac_bayes": "The inequality for pairs of draws",
        "tandem_monte_carlo": "The Monte Carlo step for pairs",
    }

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        tandem = {f"tandem_{name}": part for name, part in methods.split_delta(delta / 2).items()}
        return self.gibbs.split_delta(delta / 2, meter, options) | tandem

    def measure(self, meter: Meter, shares: Shares, options: Options) -> Measurement:
        found, draws = self.gibbs.measure(meter, shares, options), meter.monte_carlo()

        def both_err(batch: Batch, noise: np.random.Generator) -> np.ndarray:
            # For pixels or tokens, the smaller error rate is at least the share at which both err.
            return np.minimum(meter.losses(draws, batch, noise), meter.losses(draws, batch, noise))

        readings = draws.measure("Certifying pairs of draws", both_err)[0]
        upper, pairs = highest(readings, shares["tandem_monte_carlo"])
        terms = {
            "votes": options.votes,
            "tandem_risk": pairs.mean,
            **pairs.record(upper, "tandem_"),
        }
        return replace(found, terms=found.terms | terms)

    def bound(self, found: Measurement) -> Bound:
        gibbs = self.gibbs.bound(found).value
        tandem = predictors.tandem(found.pac_bayes_terms("tandem_"))
        value = predictors.vote(gibbs, tandem, found.count("votes"))
        return Bound(value, {"gibbs_bound": gibbs, "tandem_bound": tandem})

    def check_record(self, found: Measurement) -> None:
        super().check_record(found)
        found.check_monte_carlo("tandem_")
