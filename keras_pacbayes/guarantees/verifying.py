"""`verify`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes.bounds.held_out import GAFFKE
from keras_pacbayes.bounds.theorem import InconsistentError, Measurement
from keras_pacbayes.certificates import evidence
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.certificates.metrics.table import NEED_A_BASELINE, RateBound
from keras_pacbayes.certificates.results import Result, require_result
from keras_pacbayes.certificates.rules import INTERVALS, CertifiedRule
from keras_pacbayes.certificates.sealed import SealedVerdict
from keras_pacbayes.certificates.verification import Verification, check_consistency
from keras_pacbayes.data.classes import position_of
from keras_pacbayes.data.columns import Slices, read_slices
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given, open_source
from keras_pacbayes.data.splitting import SplitRule, divide
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees import cutting
from keras_pacbayes.guarantees.auditing import class_shift
from keras_pacbayes.guarantees.counting import Baseline, Comparison, observe, tally
from keras_pacbayes.guarantees.holdout import counted_by
from keras_pacbayes.guarantees.outside import open_predictor
from keras_pacbayes.guarantees.predictor import Effort, Meter, Predictor
from keras_pacbayes.guarantees.reading import Reading, Sample, read_labelled
from keras_pacbayes.losses.resolving import loss_config, recorded_loss

# As a share of the loss. A larger difference must be one that rounding can explain.
_SAME_RISK = 1e-4
_SAME_BOUND = 1e-4
_SAME_THRESHOLD = _SAME_COUNTS = 1e-3
_SAME_BASELINE_ERROR = 1e-3  # It proves nothing, and other hardware may move a few rows.

_UNFAIR_SPLIT = (
    "The label frequencies differ far beyond chance between the two sides of the split, so it was "
    "not random, and the certificate may be false. Train and certify again."
)


def verify(
    certificate: Result,
    model: Any = None,
    x: Any = None,
    y: Any = None,
    *,
    groups: Any = None,
    loss: Any = None,
    slices: Any = None,
    baseline: Any = None,
) -> Verification:
    """Recomputes a certificate's bound from its terms, and compares it with a model and rows.

    Args:
        certificate: a `Certificate`, `CertifiedMetrics`, or the `guarantee` of a threshold or sets.
        model: the stochastic model that was certified, the exported network, or a file or function.
        x: the rows that were certified, as for `certify`, or all that `fit_and_certify` had. For
            `transfer` or a plan, the unlabelled ones. They need `model`.
        y: their labels.
        groups: their group ids.
        loss: the function, or the `Unbounded`, if the certificate is for one of those.
        slices: for metrics, as they were given to `certify_metrics`, to count within them again.
        baseline: likewise the model that was compared with.

    Example:

    >>> x = np.random.default_rng(0).normal(size=(100, 4))
    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> bool(verify(kpb.holdout_bound(net, x, x[:, 0] > 0), net, x, x[:, 0] > 0))
    True
    """
    found, given = Verification(require_result(certificate)), Given.of(x, y, groups)
    if x is not None and model is None:
        raise ValueError("The rows can only be checked with the model. Pass that too.")
    if x is None and (slices is not None or baseline is not None):
        raise ValueError("`slices` and `baseline` are checked on the rows. Pass those too.")
    if x is None and any(each is not None for each in (y, groups, loss)):
        raise ValueError("`y`, `groups` and `loss` belong to the rows. Pass those too, as `x`.")
    predictor = None if model is None else open_predictor(model, given.x)
    try:
        unverified = check_consistency(certificate, found)
    except InconsistentError as error:
        found.problems.append(f"The certificate is inconsistent: {error}.")
        return found
    _refuse_what_does_not_apply(certificate, slices, baseline)
    if predictor is None:
        is_stochastic = certificate.kl or "log_ratio" in certificate.terms
        what = "The model, and so the KL or the log ratio" if is_stochastic else "The model"
        found.not_checked.append(f"{what}: no model was given.")
    else:
        predictor = predictor.check_identity(certificate, found)
        if not found:
            return found
    if x is None or predictor is None:
        found.not_checked.append("The rows, n and the measured loss: no data were given.")
    elif isinstance(certificate, SealedVerdict):
        found.not_checked.append("The rows: they are sealed. Run the same try again to check it.")
    elif evidence.is_on_unlabelled(certificate):
        _check_unlabelled(certificate, predictor, given, found)
    elif certificate.loss_config or loss is not None or isinstance(certificate, CertifiedRule):
        whole, kept = _read_again(certificate, predictor, given, loss)
        again, columns = Comparison(given, whole.part(kept), kept), read_slices(slices, whole.rows)
        others = [] if kept.all() else [Footprint.of(whole.rows.census.subset(~kept))]
        if others and class_shift(again.model.rows, others):
            found.cautions.append(_UNFAIR_SPLIT)
        meter = _check_rows(certificate, predictor, again.model, found)
        if meter and isinstance(certificate, Certificate):
            _check_risk(certificate, meter, found)
        elif meter and isinstance(certificate, CertifiedMetrics):
            columns = _columns(certificate, columns, kept, found)
            other = _baseline(certificate, again, baseline, found)
            _check_tallies(certificate, meter, columns, other, found)
        elif meter and isinstance(certificate, CertifiedRule):
            _check_cuts(
                certificate, predictor, meter, {k: v[kept] for k, v in columns.items()}, found
            )
    else:
        raise ValueError(
            "The certificate is for a user's own loss or an unbounded one, which the rows need. "
            "Leave the data out, or in Python pass it to `verify` as `loss=`."
        )
    found.not_checked += [
        *unverified,
        "The assumptions that the certificate lists.",
        "Who issued it, and when. The file is not signed.",
    ]
    return found


def check_files(found: Verification, paths: evidence.Paths) -> None:
    """Notes whether these are, byte for byte, the files that the result was issued on."""
    for role, now in evidence.describe_files(paths).items():
        then = found.certificate.files.get(role, {})
        if "sha256" not in now:
            continue
        fact = f"The {role} file {now['name']!r} has the SHA-256 {now['sha256']}"
        if "sha256" not in then:
            found.not_checked.append(f"{fact}. The result records none to compare it with.")
        elif now["sha256"] == then["sha256"]:
            found.checked.append(f"{fact}, as recorded.")
        else:  # Saving the same model or rows again changes the bytes.
            found.cautions.append(f"{fact}, which is not that of {then.get('name')!r} at issue.")


def slices_of(c: Result) -> list[str]:
    if isinstance(c, CertifiedMetrics):
        return [*dict.fromkeys(each.column for each in c.tallies if each.column)]
    return [c.column] if isinstance(c, CertifiedRule) and c.column else []


def _refuse_what_does_not_apply(c: Result, slices: Any, baseline: Any) -> None:
    if slices is not None and not slices_of(c):
        raise ValueError("The certificate has no bounds within slices. Leave `slices` out.")
    if baseline is not None and "baseline" not in c.digests:
        raise ValueError("The certificate compares with no other model. Leave `baseline` out.")


def _check_unlabelled(c: Result, predictor: Predictor, given: Given, found: Verification) -> None:
    if given.y is not None:
        raise ValueError(
            "The certificate was issued on unlabelled rows. Pass those, without labels."
        )
    source = open_source(given.x, None, predictor.form, needs_labels=False)
    found.note(
        Rows.read(given, source, c.duplicates).census.digest == c.digests.get("data"),
        "The unlabelled rows have the recorded digest.",
        "The unlabelled rows are not those of the certificate: their digest differs.",
    )


def _read_again(
    c: Result, predictor: Predictor, given: Given, loss: Any
) -> tuple[Sample, np.ndarray]:
    """All rows, and which of them were certified. `fit_and_certify` had more."""
    is_given = loss is not None
    loss, from_logits = (loss, None) if is_given else recorded_loss(c.loss_config)
    if isinstance(c, CertifiedRule) and c.metric == INTERVALS:
        loss = cutting.ANY_NUMBER
    reading = Reading(loss, c.duplicates, from_logits)
    forms = [replace(predictor.form, classes=(*c.class_names,))]
    if isinstance(given.x, dict) and "class" not in c.terms:
        # Format 1 also fingerprinted the entries of a dict that the model does not take.
        forms.append(replace(forms[0], names=()))
    for form in forms:
        rows, scoring = read_labelled(predictor, given, reading, form)
        if is_given and c.loss_config and scoring and loss_config(scoring) != c.loss_config:
            raise ValueError("The certificate records another loss. Leave `loss` out.")
        kept = np.ones(rows.census.rows, bool)
        if "prior_fraction" in c.terms and rows.census.rows != c.rows:
            seed, version = c.terms.get("split_seed", 0), c.terms.get("split_version", 1)
            kept = ~divide(rows, SplitRule(c.terms["prior_fraction"], int(seed), int(version)))
        if rows.census.subset(kept).digest == c.digests.get("data"):
            break
    return Sample(rows, scoring), kept


def _check_rows(c: Result, predictor: Predictor, read: Sample, found: Verification) -> Meter | None:
    """Returns a meter of the covered predictor, where its loss on these rows can be repeated."""
    whole, loss = read.rows, read.loss
    predictor.check_on_rows(c, whole, found)
    rows = (whole.of_class(int(c.terms["class"])) if "class" in c.terms else None) or whole
    rows = rows.with_seen_from(c.seen_inputs)
    if not _has_n(rows, c.n):  # Formats 1 and 2 told texts apart that have the same tokens.
        rows = replace(rows, census=replace(rows.census, taken=rows.census.inputs))
    if isinstance(c, Certificate) and not math.isclose(loss.unit, evidence.loss_scale(c)):
        found.problems.append("The recorded `loss_scale` is not that of the loss.")
    is_same = rows.census.digest == c.digests.get("data")
    if is_same and rows.census.rows != c.rows:
        found.problems.append("The recorded number of rows is not that of the data.")
    if not found.note(
        is_same and _has_n(rows, c.n) and rows.unit_of(c.n) == c.unit,
        "The rows, labels and groups have the recorded digest, and give the recorded n.",
        "The data are not those that were certified: their digest or their n differs.",
    ):
        return None
    if predictor.history.is_stochastic:
        seen = predictor.history.prior_rows
        overlap = seen.problems(whole.census, c.duplicates, "the prior saw", "Certify again.")
        found.note(not overlap, "The model's record shows no leak.", " ".join(overlap))

    meter = predictor.meter(rows, loss, Effort())
    covered = predictor.of_kind(evidence.kind_named(c.predictor), c.digests)
    is_attacked = isinstance(c, Certificate) and c.attack
    if "risk_bound" in c.terms or is_attacked or meter.is_random() or covered.kind.is_random:
        found.not_checked.append("The measured loss: its random draws were not repeated.")
        return None
    return replace(meter, predictor=covered)


def _has_n(rows: Rows, n: int) -> bool:
    return any(reading.n == n for reading in rows.readings)


def _check_risk(c: Certificate, meter: Meter, found: Verification) -> None:
    losses = meter.row_losses(meter.predictor)
    risks = [meter.loss.unit * each for each in meter.mean_losses(losses)]
    # A hold-out bound records the reading with the larger bound, and any other the larger risk.
    own = [r for r, each in zip(risks, meter.rows.readings, strict=True) if each.n == c.n]
    allowed = [max(risks), *own] if "holdout" in c.delta_spent else [max(risks)]
    risk = min(allowed, key=lambda each: abs(each - c.empirical_risk))
    if "once_weight" in c.terms and risk <= c.empirical_risk:  # Format 2 could raise it further.
        found.checked.append("Measured again, the loss is no higher than recorded.")
        return
    difference, same = abs(risk - c.empirical_risk), _SAME_RISK * max(risk, c.empirical_risk)
    both = f"The certificate records a loss of {c.empirical_risk:.6g}; the model has {risk:.6g}."
    if difference <= same and c.method == GAFFKE.name and not _has_the_spread(c, meter, losses):
        found.problems.append("Measured again, the losses give a higher bound than `loss_counts`.")
    elif difference <= same:
        found.checked.append("Measured again, the loss is as recorded.")
    elif difference <= same + meter.loss.unit * meter.rounding_slack(meter.predictor):
        found.cautions.append(f"{both} Rounding on other hardware can explain that.")
    else:
        found.problems.append(both)


def _has_the_spread(c: Certificate, meter: Meter, losses: np.ndarray) -> bool:
    empty = Measurement(0, None, 0, {}, c.delta_spent)
    again = (counted_by(each, losses, empty, False) for each in meter.rows.readings)
    highest = meter.loss.unit * max(GAFFKE.bound(each).value for each in again)
    return highest <= c.bound * (1 + _SAME_COUNTS)


def _check_cuts(
    c: CertifiedRule, predictor: Predictor, meter: Meter, columns: Slices, found: Verification
) -> None:
    if c.column and c.column not in columns:
        found.not_checked.append(f"The thresholds: the slice {c.column!r} was not given.")
        return
    values = columns.get(c.column, np.full(c.rows, "", object))
    aim = cutting.Aim(c.metric, c.target, c.label, c.column, c.is_by_class)
    try:
        scoring = cutting.scoring_of(c, predictor, meter.predictor)
        again = cutting.choose_cuts(meter, scoring, aim, values, c.delta_spent["rule"])
    except CertificationError as error:
        found.problems += error.problems
        return
    now, then = (np.array([cut.threshold for cut in cuts], float) for cuts in (again, c.cuts))
    found.note(
        now.shape == then.shape and np.allclose(now, then, _SAME_THRESHOLD, 0, equal_nan=True),
        "Chosen again on these rows, the thresholds are as recorded.",
        "Chosen again on these rows, the thresholds are not those that are recorded.",
    )


def _check_tallies(
    c: CertifiedMetrics, meter: Meter, columns: Slices, other: Baseline | None, found: Verification
) -> None:
    recorded = [each for each in c.tallies if each.column in columns]
    recorded = [each for each in recorded if other or each.event not in NEED_A_BASELINE]
    if not recorded:
        return
    seen = observe(meter, meter.predictor)
    if other is not None:
        seen = seen._replace(baseline=other.predictions())
        error = other.error(seen)
        if abs(c.terms.get("baseline_error", error) - error) > _SAME_BASELINE_ERROR:
            found.problems.append(f"The baseline's error is {error:.4g}, and not as recorded.")
    rows_apart = dict.fromkeys((each.column for each in recorded), 0.0)
    for then in recorded:
        in_subset = columns[then.column] == then.value
        now = tally(RateBound.of(c), then.rate, then.delta, seen, meter.rows, in_subset)
        apart = abs(now.n - then.n) + abs(now.measured * now.n - then.measured * then.n)
        if max(abs(now.bound - then.bound), abs(now.measured - then.measured)) > _SAME_BOUND:
            apart = max(apart, abs(now.bound - then.bound) * max(now.n, 1))
            rows_apart[then.column] = max(rows_apart[then.column], apart)
    for column, apart in rows_apart.items():
        counts = f"Measured again {f'by {column!r}' if column else 'on all rows'}, the counts are"
        differ = f"{counts} not those that are recorded."
        if not apart:
            found.checked.append(f"{counts} as recorded.")
        elif apart <= 2 * c.n * meter.rounding_slack(meter.predictor):
            found.cautions.append(f"{differ} Rounding on other hardware can explain that.")
        else:
            found.problems.append(differ)


def _columns(c: CertifiedMetrics, slices: Slices, kept: np.ndarray, found: Verification) -> Slices:
    """Each certified row's value in the slices that were given, and in the whole."""
    columns = {"": np.full(kept.sum(), "", object)}
    for name in slices_of(c):
        if name not in slices:
            found.not_checked.append(f"The counts within the slice {name!r}: it was not given.")
            continue
        recorded = sorted({each.value for each in c.tallies if each.column == name})
        # Format 1, which has no date, gave no line to a value that only training had.
        lined = np.ones_like(kept) if c.date else kept
        values, places = np.unique(slices[name][lined], return_inverse=True)
        known = [position_of(value, recorded) for value in values]
        if None in known:
            value = values[known.index(None)]
            found.problems.append(f"The slice {name!r} has no bound for its value {value!r}.")
        else:
            columns[name] = np.array(recorded, object)[np.array(known)][places][kept[lined]]
    return columns


def _baseline(
    c: CertifiedMetrics, again: Comparison, baseline: Any, found: Verification
) -> Baseline | None:
    if "baseline" not in c.digests:
        return None
    if baseline is None:
        found.not_checked.append("The baseline, and the comparison with it: it was not given.")
        return None
    other = again.as_recorded(open_predictor(baseline, again.given.x, "baseline"), c)
    is_same = found.note(
        other.audit.predictor.digest == c.digests["baseline"],
        "The baseline is run again, and the comparison with it is counted too.",
        "The baseline is not the one that was compared with.",
    )
    return other if is_same else None
