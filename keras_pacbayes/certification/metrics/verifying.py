"""For `verify`: counting the rows of certified metrics again."""

from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes.certificates.metrics.arithmetic import theorem_of
from keras_pacbayes.certification.certified_rows import CertifiedRows
from keras_pacbayes.certification.metrics.comparing import Baseline, recorded_baseline
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.data.slices import Slices, read_slices
from keras_pacbayes.data.spelling import position_of
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.measuring.meter import Meter
from keras_pacbayes.models.artefacts.opening import open_model
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.proofs.metrics.claim import MetricsClaim
from keras_pacbayes.proofs.metrics.events import NEED_A_BASELINE
from keras_pacbayes.proofs.metrics.observing import observe

_SAME_BOUND = 1e-4
_SAME_BASELINE_ERROR = 1e-3  # It proves nothing, and other hardware may move a few rows.


class Extras(NamedTuple):
    """What metrics rest on beside the model and the rows. `slices` are those of all rows given."""

    slices: Slices
    kept: np.ndarray
    baseline: Any

    @classmethod
    def of(cls, certified: CertifiedRows, slices: Any, baseline: Any) -> "Extras":
        return cls(read_slices(slices, certified.whole), certified.kept, baseline)


def check_tallies(
    claim: MetricsClaim, meter: Meter, fixed: Fixed, extras: Extras, found: Verification
) -> None:
    columns, rule = _columns(claim, extras, found), DecisionRule.of(meter.loss, "`verify`")
    other = _baseline(claim, meter, extras.baseline, found)
    recorded = [
        tally
        for tally in claim.tallies
        if tally.column in columns and (other is not None or tally.event not in NEED_A_BASELINE)
    ]
    if not recorded:
        return
    theorem, seen = theorem_of(claim), observe(meter, fixed, rule)
    if other is not None:
        seen = seen._replace(baseline=other.predictions())
        error = other.error(seen)
        if abs(claim.terms.get("baseline_error", error) - error) > _SAME_BASELINE_ERROR:
            found.problems.append(f"The baseline's error is {error:.4g}, and not as recorded.")
    rows_apart = dict.fromkeys((tally.column for tally in recorded), 0.0)
    for tally in recorded:
        in_subset = columns[tally.column] == tally.value
        again = theorem.tally(tally.rate, tally.delta, seen, meter.rows, in_subset)
        apart = abs(again.n - tally.n) + abs(again.measured * again.n - tally.measured * tally.n)
        if max(abs(again.bound - tally.bound), abs(again.measured - tally.measured)) > _SAME_BOUND:
            apart = max(apart, abs(again.bound - tally.bound) * max(again.n, 1))
            rows_apart[tally.column] = max(rows_apart[tally.column], apart)
    for column, apart in rows_apart.items():
        counts = f"Measured again {f'by {column!r}' if column else 'on all rows'}, the counts are"
        differ = f"{counts} not those that are recorded."
        if not apart:
            found.checked.append(f"{counts} as recorded.")
        elif apart <= 2 * claim.n * meter.rounding_slack(fixed):
            found.cautions.append(f"{differ} Rounding on other hardware can explain that.")
        else:
            found.problems.append(differ)


def _columns(claim: MetricsClaim, extras: Extras, found: Verification) -> Slices:
    """Each certified row's value in the slices that were given, and in the whole."""
    columns = {"": np.full(extras.kept.sum(), "", object)}
    for name in dict.fromkeys(tally.column for tally in claim.tallies if tally.column):
        if name not in extras.slices:
            found.not_checked.append(f"The counts within the slice {name!r}: it was not given.")
            continue
        recorded = sorted({tally.value for tally in claim.tallies if tally.column == name})
        # Format 1, which has no date, gave no line to a value that only training had.
        lined = np.ones_like(extras.kept) if claim.date else extras.kept
        values, places = np.unique(extras.slices[name][lined], return_inverse=True)
        known = [position_of(value, recorded) for value in values]
        if None in known:
            value = values[known.index(None)]
            found.problems.append(f"The slice {name!r} has no bound for its value {value!r}.")
        else:
            columns[name] = np.array(recorded, object)[np.array(known)][places][extras.kept[lined]]
    return columns


def _baseline(
    claim: MetricsClaim, meter: Meter, baseline: Any, found: Verification
) -> Baseline | None:
    if "baseline" not in claim.digests:
        return None
    if baseline is None:
        found.not_checked.append("The baseline, and the comparison with it: it was not given.")
        return None
    baseline = open_model(baseline, meter.rows.given.x, "baseline")
    other = recorded_baseline(claim, baseline, meter.rows, meter.loss)
    if other.audit.digest != claim.digests["baseline"]:
        found.problems.append("The baseline is not the one that was compared with.")
        return None
    found.checked.append("The baseline is run again, and the comparison with it is counted too.")
    return other
