"""From a model's scores on held-out rows to the thresholds of a rule, which `verify` repeats."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, Decimal
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from keras_pacbayes._text import rounded_down
from keras_pacbayes.bounds import selection
from keras_pacbayes.certificates import rules
from keras_pacbayes.certificates.rules import CertifiedRule, Cut
from keras_pacbayes.data import nests
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError, TargetMissedError
from keras_pacbayes.guarantees.predictor import Meter, Predictor
from keras_pacbayes.guarantees.rates import Rates, Search
from keras_pacbayes.losses.regression import AbsoluteError

Scoring = Callable[[Batch], np.ndarray]
"""For each row the classes' scores, or for numbers a prediction and its spread."""

ANY_NUMBER = AbsoluteError(-1e30, 1e30)
"""The loss by which the targets of intervals are read."""

_GRID, _CURVE = 200, 60
_DIGITS, _MARGIN = 6, 2e-6


def scoring_of(c: CertifiedRule, predictor: Predictor, covered: Predictor) -> Scoring:
    """`covered` is the fixed network of `predictor` that the rule is for."""
    if c.metric != rules.INTERVALS:
        return _class_scoring(covered, c.from_logits)
    if "draws" not in c.terms:
        return _number_scoring(covered)
    if (forecast := predictor.forecaster()) is None:
        raise CertificationError(
            "These intervals need the stochastic model that they were made with."
        )
    return forecast


def _class_scoring(covered: Predictor, from_logits: bool) -> Scoring:
    run = covered.runner()

    def scores(batch: Batch) -> np.ndarray:
        values = _outputs(run(batch, np.random.default_rng(0)).values, batch.size)
        if values.shape[1] == 1:
            pair = expit([-values, values]) if from_logits else [1 - values, values]
            values = np.concatenate(pair, axis=1)
        elif from_logits:
            values = softmax(np.clip(values, -1e300, 1e300), axis=1)
        return np.where(np.isnan(values), -np.inf, values)

    return scores


def _number_scoring(covered: Predictor) -> Scoring:
    run = covered.runner()

    def scores(batch: Batch) -> np.ndarray:
        values = _outputs(run(batch, np.random.default_rng(0)).values, batch.size)
        return np.concatenate([values, np.ones_like(values)], axis=1)

    return scores


class Aim(NamedTuple):
    """The fields of these names in a `CertifiedRule`."""

    metric: str
    target: float
    label: int | None = None
    column: str = ""
    is_by_class: bool = False


class ScoredRows(NamedTuple):
    scores: np.ndarray
    labels: np.ndarray
    rates: Rates

    def within(self, kept: np.ndarray) -> "ScoredRows":
        return ScoredRows(self.scores[kept], self.labels[kept], self.rates.within(kept))


def choose_cuts(
    meter: Meter, scoring: Scoring, aim: Aim, values: np.ndarray, delta: float
) -> list[Cut]:
    """One for each of the slice's `values`, and for each class if asked. They share `delta`."""
    rows, cuts = meter.rows, []
    scores, labels = _scored(meter, scoring, aim.metric == rules.INTERVALS)
    rates, is_pilot = Rates(rows.readings), np.zeros(len(labels), bool)
    if aim.metric == rules.PRECISION:
        rates, is_pilot = Rates.without_pilot(rows)
    distinct = sorted({*values})
    for value in distinct:
        kept, share = values == value, delta / len(distinct)
        part = ScoredRows(scores, labels, rates).within(kept)
        try:
            if aim.metric == rules.PRECISION:
                found = [_for_precision(part, is_pilot[kept], aim, share)]
            elif aim.metric in rules.THRESHOLDS:
                found = [_within_one_side(part, aim, share, rows)]
            elif aim.metric == rules.SETS:
                found = _for_sets(part, aim, share)
            else:
                found = [_for_intervals(part, aim, share)]
        except TargetMissedError as error:
            where = f"Where {aim.column} is {value!r}: " if aim.column else ""
            raise TargetMissedError(f"{where}{error}") from None
        cuts += [replace(cut, value=value) for cut in found]
    return cuts


def _for_precision(part: ScoredRows, is_pilot: np.ndarray, aim: Aim, delta: float) -> Cut:
    scores, is_class, rate = part.scores[:, aim.label], part.labels == aim.label, 1 - aim.target
    grid = _grid(scores[is_pilot], 1.5 * (is_class[is_pilot].sum() + 2) / aim.target)

    def at(place: int) -> tuple[np.ndarray, np.ndarray]:
        return (scores > grid[place]) & ~is_class, scores > grid[place]

    search = Search(part.rates, is_pilot, len(grid), at)
    if not (passed := search.passed(rate, delta)):
        more = search.growth(rate, delta)
        remedy = "Even its surest rows fall short, so improve the model."
        if more:
            remedy = f"About {math.ceil(more * len(scores)):,} rows like them would do."
        raise _unmet(aim, 1 - search.lowest_rate(delta), f"{len(scores):,} rows", remedy)
    # Of those that find as many of the class, the first raises the fewest false alarms.
    place = max(passed, key=lambda place: np.sum((scores > grid[place]) & is_class))
    _, measured, n = search.test(place, rate)
    cut = Cut(threshold=grid[place], n=n, measured=measured, delta=passed[place])
    return _with_figures(cut, scores, is_class, [grid[place] for place in passed])


def _within_one_side(part: ScoredRows, aim: Aim, delta: float, rows: Rows) -> Cut:
    """Sensitivity is a rate within the class, and specificity one outside it."""
    scores, is_class = part.scores[:, aim.label], part.labels == aim.label
    sign, side = (-1, is_class) if aim.metric == rules.SENSITIVITY else (1, ~is_class)
    rates, rate = part.rates.within(side), 1 - aim.target
    cut = _lowest_cut(sign * scores[side], rates, rate, delta)
    if cut.threshold is None:
        unit = "group" if rows.unit == "group" else "row"
        units = f"{cut.n:,} {unit}s {'of' if sign < 0 else 'outside'} the class"
        remedy = f"It takes at least {selection.fewest_rows(rate, delta):,} of those."
        best = 1 - rates.bound(np.isposinf(sign * scores[side]), np.ones(side.sum()), delta)
        raise _unmet(aim, best, units, remedy)
    safer = [each for each in _spread_over(scores, is_class) if sign * each >= cut.threshold]
    chosen = sign * cut.threshold
    return _with_figures(replace(cut, threshold=chosen), scores, is_class, [*safer, chosen])


def _for_sets(part: ScoredRows, aim: Aim, delta: float) -> list[Cut]:
    count, cuts = part.scores.shape[1], []
    true = part.scores[range(len(part.labels)), part.labels]
    for label in range(count) if aim.is_by_class else [None]:
        kept = part.labels == label if aim.is_by_class else np.ones(len(true), bool)
        share = delta / count if aim.is_by_class else delta
        cut = _lowest_cut(-true[kept], part.rates.within(kept), 1 - aim.target, share)
        if cut.threshold is not None:
            inside, seen = part.scores > -cut.threshold, {"coverage": 1 - cut.measured}
            if label is None:
                seen |= {
                    "mean size": inside.sum(axis=1).mean(),
                    "empty": 1 - inside.any(axis=1).mean(),
                }
            else:
                seen["share of sets that hold it"] = inside[:, label].mean()
            cut = replace(cut, threshold=-cut.threshold, seen=_plain(seen))
        cuts.append(replace(cut, label=label))
    return cuts


def _for_intervals(part: ScoredRows, aim: Aim, delta: float) -> Cut:
    centres, spreads = part.scores.T
    with np.errstate(all="ignore"):
        distances = np.abs(part.labels - centres) / spreads
    is_finite = np.isfinite(distances) & np.isfinite(spreads)
    cut = _lowest_cut(np.where(is_finite, distances, np.inf), part.rates, 1 - aim.target, delta)
    if cut.threshold is None:
        return cut
    width = 2 * cut.threshold * spreads[is_finite].mean()
    return replace(cut, seen=_plain({"coverage": 1 - cut.measured, "mean width": width}))


def _lowest_cut(values: np.ndarray, rates: Rates, rate: float, delta: float) -> Cut:
    """The lowest that is certified to be reached by at most `rate` of new values, or None."""
    candidates, every = np.unique(values[np.isfinite(values)])[::-1], np.ones(len(values))

    def p_value(place: int) -> float:
        return rates.test(values > candidates[place], every, rate).p_value

    place = selection.last_of_monotone(p_value, len(candidates), delta)
    threshold = None if place is None else _just_above(candidates[place])
    _, measured, n = rates.test(
        values > (np.inf if place is None else candidates[place]), every, rate
    )
    return Cut(threshold=threshold, n=n, measured=measured, delta=delta)


def _just_above(score: float) -> float:
    """A short number that no tie reaches, in float32 or float64, with `>` or with `>=`."""
    exact = Decimal(repr(float(score + max(_MARGIN * abs(score), 1e-30))))
    return float(exact.quantize(Decimal(1).scaleb(exact.adjusted() + 1 - _DIGITS), ROUND_CEILING))


def _grid(pilot: np.ndarray, most: float) -> list[float]:
    """Falling, from the pilot's highest score to the one that `most` of its rows reach."""
    ranked = np.append(np.sort(pilot[np.isfinite(pilot)])[::-1], 0.0)
    ranks = np.linspace(0, min(most, len(ranked) - 1), _GRID)
    return sorted({*map(_just_above, np.interp(ranks, range(len(ranked)), ranked))}, reverse=True)


def _spread_over(scores: np.ndarray, is_class: np.ndarray) -> list[float]:
    """Thresholds to plot, about evenly spaced in recall."""
    own = scores[is_class & np.isfinite(scores)]
    return np.quantile(own, np.linspace(0, 1, _CURVE), method="lower").tolist() if own.size else []


def _with_figures(
    cut: Cut, scores: np.ndarray, is_class: np.ndarray, certified: list[float]
) -> Cut:
    def figures(threshold: float | None) -> dict[str, float]:
        flagged = scores > threshold
        hits = np.sum(flagged & is_class)
        return _plain(
            {
                rules.SENSITIVITY: hits / max(is_class.sum(), 1),
                rules.PRECISION: hits / max(flagged.sum(), 1),
                rules.SPECIFICITY: np.sum(~flagged & ~is_class) / max(np.sum(~is_class), 1),
                "flagged": flagged.mean(),
            }
        )

    shown = {
        *_spread_over(scores, is_class),
        *certified[:: 1 + len(certified) // _CURVE],
        cut.threshold or 0,
    }
    curve = [
        [seen[rules.SENSITIVITY], seen[rules.PRECISION], float(threshold in certified)]
        for threshold in sorted(shown)
        if (seen := figures(threshold))["flagged"]
    ]
    return replace(cut, seen=figures(cut.threshold), curve=curve)


def _unmet(aim: Aim, best: float, sample: str, remedy: str) -> TargetMissedError:
    return TargetMissedError(
        f"No threshold certifies a {aim.metric} of {100 * aim.target:g}%. The best that these "
        f"{sample} can certify is about {rounded_down(best, 100) if best > 0 else 0}%. {remedy} A "
        "lower target on the same rows is a second try: pass `attempts=2`."
    )


def _scored(meter: Meter, scoring: Scoring, are_numbers: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each row's scores and label. Numbers stay as they were given, unrounded."""
    parts = []
    for block, positions in meter.rows.blocks(meter.batch_size()):
        labels = nests.flatten(block.y if are_numbers else meter.rows.read_labels(block.y))[0]
        parts.append((positions, scoring(block), np.reshape(labels, block.size)))
    positions, scores, labels = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(positions)
    return scores[order], labels[order].astype(np.float64 if are_numbers else np.int64)


def _outputs(values: object, rows: int) -> np.ndarray:
    return np.asarray(nests.flatten(values)[0], np.float64).reshape(rows, -1)


def _plain(figures: dict[str, float]) -> dict[str, float]:
    return {title: float(f"{value:.6g}") for title, value in figures.items()}
