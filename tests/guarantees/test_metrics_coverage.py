"""Each bound on a metric, repeated on fresh rows whose true values are known.

Each test also runs a formula that looks right and is not, to show that it would be caught.
"""

import numpy as np
import pytest
from scipy import stats

import keras_pacbayes as kpb
from keras_pacbayes.bounds.budget import Budget
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.table import RateBound
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given, open_source
from keras_pacbayes.guarantees.counting import Observations, tally
from keras_pacbayes.guarantees.metrics import questions, shares_of_delta

DELTA, PREVALENCE, GAP, CUT, OLD_CUT = 0.2, 0.3, 1.5, 0.7, 1.6


def truth():
    """For a score that is N(GAP * label, 1), and a prediction of 1 above CUT."""

    def cells(cut):
        tp, fp = PREVALENCE * stats.norm.sf(cut - GAP), (1 - PREVALENCE) * stats.norm.sf(cut)
        return tp, fp, PREVALENCE - tp, 1 - PREVALENCE - fp

    (tp, fp, fn, tn), old = cells(CUT), cells(OLD_CUT)
    return {
        "error": fp + fn,
        "accuracy": tp + tn,
        "top_1": tp + tn,
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "precision": tp / (tp + fp),
        "npv": tn / (tn + fn),
        "f1": 2 * tp / (2 * tp + fp + fn),
        "balanced_accuracy": (tp / (tp + fn) + tn / (tn + fp)) / 2,
        "auc": stats.norm.cdf(GAP / np.sqrt(2)),
        "error_increase": fp + fn - old[1] - old[2],
        "sensitivity_change": (tp - old[0]) / PREVALENCE,
        "specificity_change": (tn - old[3]) / (1 - PREVALENCE),
        "precision_change": tp / (tp + fp) - old[0] / (old[0] + old[1]),
    }


TRUTH = truth()


def sample(random, n):
    y = (random.random(n) < PREVALENCE).astype(int)
    return random.normal(GAP * y), y


def rows_of(n, groups=None):
    given = Given(np.arange(n)[:, None], None, groups)
    return Rows.read(given, open_source(given.x, None, needs_labels=False), "copies")


def is_false(answer, true_value):
    is_upper = table.metric_named(answer.metric).is_upper
    return answer.bound < true_value if is_upper else answer.bound > true_value


def failure_rate(name, theorem, rows, copies=1, trials=200):
    random, failures, n = np.random.default_rng(0), 0, rows.census.rows
    (question,) = questions([name], [1], 2, {})
    shares = shares_of_delta([question], 2, Budget.of(DELTA))
    for _ in range(trials):
        score, y = (np.repeat(each, copies) for each in sample(random, n // copies))
        predicted, scores = (score > CUT)[None].astype(int), np.stack([-score, score], 1)
        seen = Observations(
            y, predicted, 1 + (predicted != y), scores, (score > OLD_CUT).astype(int)
        )
        tallies = [tally(theorem, r, d, seen, rows, np.ones(n, bool)) for r, d in shares.items()]
        failures += is_false(table.answer(question, tallies), TRUTH[name])
    return failures / trials


class Overcounting(RateBound):
    """Takes a rate within a subset to rest on far more rows than it does, as if on pairs."""

    def __call__(self, event, measured, n, delta, changed, units):
        return super().__call__(event, measured, 400 * n, delta, changed)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("change" in name)) for name in TRUTH]
)
def test_held_out_examples(name):
    rows = rows_of(150)
    by_chance = stats.binom.ppf(0.99, 200, DELTA) / 200  # An exact bound fails almost that often.
    assert failure_rate(name, RateBound("clopper-pearson", {}, None, 150), rows) <= by_chance
    assert failure_rate(name, Overcounting("clopper-pearson", {}, None, 150), rows) > by_chance


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sensitivity", "precision", "f1", "error_increase", "sensitivity_change"]
)
def test_groups_of_rows_that_are_alike(name):
    rows = rows_of(2000, np.arange(2000) // 20)
    assert failure_rate(name, RateBound("gaffke", {}, None, 2000), rows, 20, 200) <= DELTA
    assert failure_rate(name, RateBound("clopper-pearson", {}, None, 2000), rows, 20, 200) > DELTA


@pytest.mark.slow
def test_all_bounds_hold_together_through_the_public_call(monkeypatch):
    def joint_failure_rate(trials):
        random, failures = np.random.default_rng(0), 0
        for _ in range(trials):
            score, y = sample(random, 300)
            found = kpb.certify_metrics(
                lambda rows: (rows[:, 0] > CUT).astype(int),
                score[:, None],
                y,
                ["sensitivity", "specificity", "precision"],
                slices={"site": random.integers(3, size=300)},
                delta=DELTA,
                held_out=True,
            )
            failures += any(is_false(each, TRUTH[each.metric]) for each in found.answers)
        return failures / trials

    assert joint_failure_rate(150) <= DELTA
    monkeypatch.setattr(Budget, "among", lambda budget, **_: budget)
    monkeypatch.setattr(Budget, "spent_on", lambda _, shares: shares)
    assert joint_failure_rate(30) > 2 * DELTA


@pytest.mark.parametrize("method", ["single-draw", "kl"])
def test_a_posterior_that_picks_the_luckiest_of_many_predictors(method):
    """Each of 1,000 predictors misses 30% of a class. The posterior is the best one on the rows."""
    random, price = np.random.default_rng(0), np.log(1000)

    def failure_rate(price):
        terms, failures = {"log_ratio": price, "log_priors": 0.0, "passes": 10**9}, 0
        for count in random.binomial(200, 0.4, 300):
            missed = random.binomial(count, 0.3, 1000).min() / count
            failures += RateBound(method, terms, price, 200)("missed", missed, count, DELTA) < 0.3
        return failures / 300

    assert failure_rate(price) <= DELTA
    assert failure_rate(0.0) > DELTA
