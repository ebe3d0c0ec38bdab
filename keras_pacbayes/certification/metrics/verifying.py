"""For `verify`: counting the rows of certified metrics again."""

import numpy as np

from keras_pacbayes.certificates.metrics.arithmetic import theorem_of
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.proofs.metrics.claim import MetricsClaim
from keras_pacbayes.proofs.metrics.events import NEED_A_BASELINE
from keras_pacbayes.proofs.metrics.observing import observe

_SAME_BOUND = 1e-4


def metrics_not_measured_again(claim: MetricsClaim) -> list[str]:
    found = []
    if any(tally.column for tally in claim.tallies):
        found.append("The counts within slices.")
    if "baseline" in claim.digests:
        found.append("The baseline, and the comparison with it.")
    return found


def check_tallies(claim: MetricsClaim, meter: Meter, fixed: Fixed, found: Verification) -> None:
    recorded = [t for t in claim.tallies if not t.column and t.event not in NEED_A_BASELINE]
    if not recorded:
        return
    theorem, seen = (
        theorem_of(claim),
        observe(meter, fixed, DecisionRule.of(meter.loss, "`verify`")),
    )
    all_rows = np.ones(len(seen.labels), bool)
    rows_apart = 0.0
    for tally in recorded:
        again = theorem.tally(tally.rate, tally.delta, seen, meter.rows, all_rows)
        if (difference := abs(again.bound - tally.bound)) > _SAME_BOUND:
            rows_apart = max(rows_apart, difference * max(again.n, 1))
    differ = "Measured again on all rows, the counts are not those that are recorded."
    if not rows_apart:
        found.checked.append("Measured again on all rows, the counts are as recorded.")
    elif rows_apart <= claim.n * meter.rounding_slack(fixed):
        found.cautions.append(f"{differ} Rounding on other hardware can explain that.")
    else:
        found.problems.append(differ)
