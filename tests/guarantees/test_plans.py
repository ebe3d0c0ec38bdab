"""`plan_labels`, and the certificates from its labels."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import keras_pacbayes as kpb
from keras_pacbayes.bounds import labelling

plan_for = functools.partial(kpb.plan_labels, held_out=True)

RANDOM = np.random.default_rng(0)
POOL = np.stack([RANDOM.beta(0.1, 0.1, 20_000), RANDOM.random(20_000)], axis=1)
TRUTH = (RANDOM.random(20_000) < POOL[:, 0]).astype(int)
IS_WRONG = (POOL[:, 0] > 0.5) != TRUTH


def model(rows):
    return rows[:, 0]


def older(rows):
    return rows[:, 0] > 0.9


def mean_bound(**options):
    plans = [plan_for(model, POOL, 300, seed=seed, **options) for seed in range(8)]
    return np.mean([plan.certify(TRUTH[plan.rows]).bound for plan in plans])


def test_a_score_is_unbiased_and_capped_whatever_the_guess():
    guesses, losses = RANDOM.beta(0.3, 3, (50, 9)).clip(1e-4, 0.9), RANDOM.random((50, 9)) < 0.3
    chances = labelling.chances(guesses, 1.2)
    scores = guesses.mean(axis=1, keepdims=True) + (losses - guesses) / (9 * chances)
    np.testing.assert_allclose((chances * scores).sum(axis=1), losses.mean(axis=1), atol=1e-12)
    assert scores.max() <= 1.2 + 1e-12


def test_confidence_beats_random_rows_and_a_good_judge_beats_that():
    errors = 300 * IS_WRONG.mean()
    at_random = stats.beta.isf(0.05, errors + 1, 300 - errors)
    assert IS_WRONG.mean() < mean_bound(guess=IS_WRONG) < mean_bound() < at_random


def test_a_model_without_scores_gets_a_random_sample():
    names = np.array(["no", "yes"])
    plan = plan_for(lambda rows: names[1 * older(rows)], POOL, 200, class_names=names)
    errors = np.sum(older(POOL[plan.rows]) != TRUTH[plan.rows])
    found = plan.certify(np.char.upper(names[TRUTH[plan.rows]]))
    assert found.bound == pytest.approx(stats.beta.isf(0.05, errors + 1, 200 - errors))


def test_a_skipped_label_is_an_error_and_a_misspelt_one_is_refused():
    plan = plan_for(model, POOL, 100)
    labels, wrong = TRUTH[plan.rows].astype(object), TRUTH[plan.rows]
    labels[:3], wrong[:3] = [None, np.nan, ""], POOL[plan.rows[:3], 0] <= 0.5
    assert plan.certify(labels).bound == plan.certify(wrong).bound
    assert plan.certify(labels).cautions == [
        "3 of the 100 labels were skipped, and count as errors."
    ]
    with pytest.raises(ValueError, match="one class for each of the plan's 100 rows"):
        plan.certify(labels[:50])
    labels[7] = "yes"
    with pytest.raises(ValueError, match="row 7 is 'yes'"):
        plan.certify(labels)


@pytest.mark.parametrize(
    "options", [{}, {"baseline": older}, {"target": 0.1}, {"baseline": older, "target": 0}]
)
def test_a_plan_saves_and_its_result_verifies(options, tmp_path):
    plan, path = plan_for(model, POOL, 300, **options), tmp_path / "plan.json"
    plan.save(path)
    found = kpb.LabelPlan.load(path).certify(TRUTH[plan.rows])
    assert found == plan.certify(TRUTH[plan.rows])
    found.save(tmp_path / "result.json")
    assert kpb.verify(type(found).load(tmp_path / "result.json"), model, POOL).problems == []
    assert not kpb.verify(found, model, POOL[1:])
    kpb.write_report(found, tmp_path / "report.html")
    assert "by the labels spent" in (tmp_path / "report.html").read_text()

    content = json.loads(path.read_text())
    content["design"]["rows"][0] += 1
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="was edited"):
        kpb.LabelPlan.load(path)


def test_two_models_are_labelled_only_where_they_differ():
    plan = plan_for(model, POOL, 300, baseline=older)
    assert ((POOL[plan.rows, 0] > 0.5) & (POOL[plan.rows, 0] <= 0.9)).all()
    found = plan.certify(TRUTH[plan.rows])
    assert IS_WRONG.mean() - np.mean(older(POOL) != TRUTH) < found.bound < -0.01
    assert "minus the baseline's" in str(found["error_increase"])
    same = plan_for(model, POOL, 300, baseline=model, target=0.001)
    assert same.certify([]).bound == pytest.approx(1 - 0.005 ** (1 / len(POOL)))
    assert same.verdict([]) == "pass"
    with pytest.raises(kpb.CertificationError, match="seems to be misread"):
        plan_for(model, POOL, 300, baseline=lambda rows: 1 - model(rows))


def test_a_baseline_that_may_be_misread_is_refused():
    with pytest.raises(kpb.CertificationError, match="even if that is"):
        plan_for(model, POOL, 300, baseline=lambda rows: model(rows) * 0.5001)

    def named(*order):
        scores = {"ok": lambda p: 1 - p, "spam": lambda p: p * 0.9, "fraud": lambda p: p * 0.1}
        return lambda rows: pd.DataFrame({name: scores[name](rows[:, 0]) for name in order})

    new, old = named("ok", "spam", "fraud"), named("ok", "fraud", "spam")
    plan = plan_for(new, POOL, 300, baseline=old)
    assert (plan.class_names, len(plan.rows)) == (["ok", "spam", "fraud"], 0)
    with pytest.raises(ValueError, match="read by name"):
        kpb.certify_metrics(new, POOL, TRUTH, baseline=old, held_out=True)


def test_labels_in_pandas_must_be_in_the_plans_order():
    pool = pd.DataFrame(POOL).sample(frac=1, random_state=0)
    y, plan = pd.Series(TRUTH)[pool.index], plan_for(lambda rows: rows[0], pool, 100)
    assert plan.certify(y.iloc[plan.rows]) == plan.certify(y.to_numpy()[plan.rows])
    for labels in (y[plan.rows], y.iloc[plan.rows].sort_index()):
        with pytest.raises(ValueError, match="pandas index"):
            plan.certify(labels)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda rows: 3 * rows[:, 1] // 1, "List all as"),
        (lambda rows: 9 * rows[:, 0] - 4, "logits"),
    ],
)
def test_outputs_that_only_labels_could_explain_are_refused(outputs, message):
    with pytest.raises(ValueError, match=message):
        plan_for(outputs, POOL, 100)


def test_rounds():
    plan = plan_for(model, POOL, 1000, target=0.12)
    labels = TRUTH[plan.rows]
    assert [plan.verdict(labels[:count]) for count in (10, 500)] == ["go on", "pass"]
    assert plan.certify([*labels[:500], *[None] * 500]) == plan.certify(labels[:500])
    assert plan.verdict(1 - labels) == "fail"


def test_repeats_must_be_declared_and_a_group_gives_one_row():
    twice = np.tile(POOL[:500], (2, 1))
    with pytest.raises(kpb.CertificationError, match="a plan must know why"):
        plan_for(model, twice, 100)
    assert len({*plan_for(model, twice, 500, duplicates="copies").rows % 500}) == 500
    plan = plan_for(model, POOL, 400, groups=np.arange(len(POOL)) // 50)
    assert len({*plan.rows // 50}) == 400
    assert "in 400 groups" in str(plan.certify(TRUTH[plan.rows])).splitlines()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": False}, "held_out=True"),
        ({"trained_on": (POOL, TRUTH)}, "are in `trained_on`"),
        ({"budget": 30_000}, "the pool has only 20,000"),
        ({"guess": ~IS_WRONG}, "True where the model seems to be wrong"),
        ({"guess": IS_WRONG[1:]}, "each of the pool's 20,000 rows"),
        ({"guess": IS_WRONG, "baseline": older}, "Leave `guess` out"),
        ({"target": 5}, "`target`"),
        ({"class_names": ["a", "b", "c"]}, "The model has 2 classes"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        plan_for(model, POOL, **{"budget": 100, **options})
