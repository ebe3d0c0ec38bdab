"""Each whole procedure, repeated on fresh rows of known risk, beside a wrong one that fails."""

import itertools

import numpy as np
import pytest
from scipy import stats

import keras_pacbayes as kpb
from keras_pacbayes.bounds import gaffke, sampling, selection
from keras_pacbayes.certificates.sealed import Seal

pytestmark = pytest.mark.slow

DELTA = 0.2
OPTIONS = {"delta": DELTA, "held_out": True, "duplicates": "natural"}

# The chance of class 1 at a score that is uniform on [0, 1].
CHANCES = {
    "calibrated": lambda score: score,
    "useless": lambda score: np.full_like(score, 0.69),
    "sure and wrong": lambda score: np.where(score > 0.9, 0.3, 0.3 + 0.65 * score),
}
FINE = np.linspace(0, 1, 20_001)


def assert_coverage(trial, trials):
    """`trial` returns whether ours was false, and whether the wrong one was."""
    random = np.random.default_rng(0)
    ours, wrong = np.sum([trial(random) for _ in range(trials)], axis=0)
    assert ours <= stats.binom.ppf(0.995, trials, DELTA) < wrong


def sample(random, rows, chance):
    x = random.random((rows, 1))
    return x, random.random(rows) < chance(x[:, 0])


def itself(rows):
    return rows


@pytest.mark.parametrize("scores", CHANCES)
@pytest.mark.parametrize("metric", ["precision", "sensitivity", "specificity"])
def test_thresholds(metric, scores):
    chance = CHANCES[scores]

    def value(x, y, threshold):
        flagged = x > threshold
        hits, among = {
            "precision": (y * flagged, flagged),
            "sensitivity": (y * flagged, y),
            "specificity": ((1 - y) * ~flagged, 1 - y),
        }[metric]
        return hits.sum() / max(among.sum(), 1e-9)

    def trial(random):
        x, y = sample(random, 400, chance)
        met = [each for each in x[:, 0] if value(x[:, 0], 1 * y, each) >= 0.7]
        by_eye = (max if metric == "sensitivity" else min)(met, default=None)
        try:
            chosen = kpb.choose_threshold(itself, x, y, f"{metric}>=0.7", **OPTIONS).threshold
        except kpb.CertificationError:
            chosen = None
        return [
            each is not None and value(FINE, chance(FINE), each) < 0.7 for each in (chosen, by_eye)
        ]

    assert_coverage(trial, 120)


def test_a_walk_must_stop_at_its_first_failure():
    """Every threshold just misses the target, and each has rows of its own."""

    def trial(random):
        p_values = random.random(50)
        passed = selection.walk(p_values.__getitem__, 50, [0, 10, 20, 30], DELTA)
        return bool(passed), p_values.min() <= DELTA / 4

    assert_coverage(trial, 1000)


@pytest.mark.parametrize("scores", ["calibrated", "sure and wrong"])
def test_sets_by_class_and_slice(scores):
    chance = CHANCES[scores]

    def covers(label, threshold):
        weights = chance(FINE) if label else 1 - chance(FINE)
        return weights @ ((FINE if label else 1 - FINE) > threshold) / weights.sum()

    def trial(random):
        (x, y), site = sample(random, 600, chance), random.integers(2, size=600)
        options = {"coverage": 0.8, "per_class": True, "slices": {"site": site}, **OPTIONS}
        cuts = kpb.prediction_sets(itself, x, y, **options).guarantee.cuts
        own = np.where(y, x[:, 0], 1 - x[:, 0])
        conformal = [
            covers(label, np.quantile(own[(y == label) & (site == each)], 0.2, method="lower"))
            for label, each in itertools.product((0, 1), repeat=2)
        ]
        return min(covers(cut.label, cut.threshold) for cut in cuts) < 0.8, min(conformal) < 0.8

    assert_coverage(trial, 150)


def test_intervals_over_groups_whose_rows_are_alike():
    def trial(random):
        x, y = random.random((800, 1)), np.repeat(random.normal(size=80), 10)
        widths = (
            kpb.prediction_sets(np.zeros_like, x, y, coverage=0.8, groups=each, **OPTIONS).predict(
                x[:1]
            )[0, 1]
            for each in (np.arange(800) // 10, None)
        )
        return [width < stats.norm.ppf(0.9) for width in widths]

    assert_coverage(trial, 150)


@pytest.mark.parametrize("scores", ["calibrated", "sure and wrong"])
def test_a_plan(scores):
    """The weighted mean has no bias whatever the guess, so it is too low half the time."""
    chance = CHANCES[scores]
    risk = np.where(FINE > 0.5, 1 - chance(FINE), chance(FINE)).mean()

    def trial(random):
        x, y = sample(random, 1500, chance)
        is_wrong = (x[:, 0] > 0.5) != y
        misleading = np.where(is_wrong, 0.01, 0.45) if scores == "sure and wrong" else None
        plan = kpb.plan_labels(itself, x, 150, guess=misleading, **OPTIONS)
        found = plan.certify(y[plan.rows])
        return found.bound < risk, found.empirical_risk < risk

    assert_coverage(trial, 150)


def test_a_plan_that_stops_when_it_passes():
    """The target is just below the true risk. Gaffke's bound does not allow looking early."""

    def trial(random):
        x, y = sample(random, 300, CHANCES["calibrated"])
        plan = kpb.plan_labels(itself, x, 300, target=0.2499, **OPTIONS)
        labels, stops = y[plan.rows], range(10, 301, 10)
        is_wrong = (x[plan.rows, 0] > 0.5) != labels
        fixed = (gaffke.Units.counted_in(gaffke.histogram_of(is_wrong[:stop])) for stop in stops)
        ours = any(plan.verdict(labels[:stop]) == "pass" for stop in stops[::6])
        return ours, any(gaffke.p_value(units, 0.2499) <= DELTA for units in fixed)

    assert_coverage(trial, 50)


def test_a_plan_for_two_models():
    """Between 0.4 and 0.5 only the model errs, so the share of such rows is all that is unsure."""

    def trial(random):
        x = random.random((400, 1))
        plan = kpb.plan_labels(itself, x, 100, baseline=itself, baseline_threshold=0.4, **OPTIONS)
        found = plan.certify(x[plan.rows, 0] > 0.4)
        return found.bound < 0.1, found["error_increase"].measured < 0.1

    assert_coverage(trial, 150)


def test_choosing_among_models():
    models = [lambda rows, column=column: rows[:, column] > 0 for column in range(10)]

    def trial(random):
        x, y = random.normal(size=(100, 10)), random.integers(2, size=100)
        best, found = kpb.choose_model(models, x, y, **OPTIONS)
        return found.bound < 0.5, kpb.holdout_bound(models[best], x, y, delta=DELTA).bound < 0.5

    assert_coverage(trial, 40)


def test_a_seal_against_one_who_learns_from_each_pass():
    """The labels are coin tosses. Each try votes with those that passed, whatever the limit."""
    seal = Seal(tries=30, passes=12)

    def passes_falsely(labels, guesses, attempts):
        kept = guesses[:0]
        for guess in guesses[: seal.tries - 1]:
            if np.mean(guess != labels) < 0.48 and len(kept) < seal.passes - 1:
                kept = np.vstack([kept, guess])
        errors = np.sum((kept.sum(axis=0) > 0) != (labels > 0))
        return sampling.clopper_pearson(errors, len(labels), DELTA / attempts) < 0.5

    def trial(random):
        labels, *guesses = random.choice([-1, 1], (seal.tries, 200))
        return [
            passes_falsely(labels, np.array(guesses), each) for each in (seal.attempts, seal.tries)
        ]

    assert_coverage(trial, 200)
    assert sampling.clopper_pearson(100, 2000, 0.05 / Seal(100, 5).attempts) == pytest.approx(
        0.0856, abs=1e-4
    )
