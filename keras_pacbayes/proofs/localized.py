"""The localized bound, which also bounds log Z from draws of the prior."""

import math
from collections.abc import Mapping

from keras_pacbayes.bounds import localized, methods
from keras_pacbayes.bounds.classical import TEMPERATURES
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.proofs.base import TOLERANCE, Bound, InconsistentError, Measurement, Shares
from keras_pacbayes.proofs.gibbs import GibbsProof
from keras_pacbayes.proofs.options import Options

_POINT = ("lambda", "tilt", "log_partition")


class LocalizedProof(GibbsProof):
    term_labels: Mapping[str, str] = {
        "lambda": "Lambda",
        "tilt": "Xi times lambda",
        "log_partition": "Upper bound on log Z",
        "prior_draws": "Prior draws for log Z",
    }
    share_labels: Mapping[str, str] = {"partition": "The bound on log Z"}

    def __init__(self, method: str, title: str, form: localized.Form) -> None:
        self.method, self.name, self.title, self.form = method, method, title, form

    def split_delta(self, delta: float, meter: Meter, options: Options) -> Shares:
        return methods.split_delta(delta, partition=localized.PARTITION_SHARE)

    def readings(self, meter: Meter, shares: Shares) -> list[Measurement]:
        found = super().readings(meter, shares)
        wanted = localized.affordable_prior_draws(meter.stochastic.stochastic_size())
        # The draws bound Z only if all of a group's rows share them.
        draws = meter.monte_carlo(prior_noise=1.0, whole_weights=True, groups=wanted)
        for each, risk in zip(found, meter.risks(draws, "Localizing"), strict=True):
            logs = localized.log_partition_bounds(risk.scale * risk.values, shares["partition"])
            _, point = localized.best_on_grid(self.form, each.pac_bayes_terms(), logs)
            each.terms["prior_draws"] = len(risk.values)
            each.terms.update(zip(_POINT, point, strict=True))
        return found

    def bound(self, found: Measurement) -> Bound:
        return Bound(self.form(found.pac_bayes_terms(), _point(found), localized.GRID_SIZE))

    def check_record(self, found: Measurement) -> None:
        found.check_monte_carlo()
        lam, tilt, log_partition = _point(found)
        on_grid = any(math.isclose(lam, t * found.n) for t in TEMPERATURES)
        if not on_grid or tilt not in (0, *localized.TILTS) or tilt >= lam:
            raise InconsistentError("`lambda` and `tilt` are not a point of the grid")
        cap = localized.localization_cap(found.count("prior_draws"), found.shares["partition"])
        if log_partition < (-cap - TOLERANCE if tilt else 0):
            raise InconsistentError("`log_partition` is lower than the prior's draws can prove")


def _point(found: Measurement) -> localized.GridPoint:
    return localized.GridPoint(*(found.terms[name] for name in _POINT))
