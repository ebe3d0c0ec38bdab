"""Thresholds, sets, intervals and the choice of a model, for functions."""

import dataclasses
import functools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit, softmax

import keras_pacbayes as kpb

choose = functools.partial(kpb.choose_threshold, held_out=True)
sets_for = functools.partial(kpb.prediction_sets, held_out=True)


def calibrated(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.random((rows, 2))
    return x, (random.random(rows) < x[:, 0]).astype(int)


def score(rows):
    return np.asarray(rows)[:, 0]


def three_classes(rows, seed=0):
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(rows, 3))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def probabilities(logits):
    return softmax(logits, axis=1)


def headline(rule):
    return str(rule).splitlines()[0]


X, Y = calibrated(3000)
SITE = np.where(X[:, 1] < 0.5, "north", "south")


def test_sensitivity_and_specificity_are_order_statistics():
    for name, side, sign in (("sensitivity", 1, 1), ("specificity", 0, -1)):
        rule, own = choose(score, X, Y, f"{name}>=0.9"), np.sort(sign * X[side == Y, 0])
        allowed = np.sum(stats.binom.cdf(np.arange(len(own)), len(own), 0.1) <= 0.05) - 1
        assert (
            sign * rule.threshold < own[allowed] == pytest.approx(sign * rule.threshold, rel=2e-5)
        )
        assert f"exceeds {rule.threshold} gives a {name} of at least 90%" in headline(rule)
        assert rule.predict(X).tolist() == (X[:, 0] > rule.threshold).tolist()


def test_precision_gives_up_little():
    rule = choose(score, X, Y, "precision>=80%")
    assert 0.6 < rule.threshold < 0.68  # The true precision is (1 + threshold) / 2.
    order = np.random.default_rng(0).permutation(len(Y))
    assert choose(score, X[order], Y[order], "precision>=80%").threshold == rule.threshold


def test_a_rare_class_with_tiny_scores():
    random = np.random.default_rng(0)
    y = random.random(20_000) < 0.02
    x = random.normal(4.0 * y)[:, None]
    rule = choose(lambda rows: 1e-6 * expit(rows), x, y, "precision>=0.9")
    assert rule.predict(x)[y].mean() > 0.7


@pytest.mark.parametrize("name", ["sensitivity", "specificity", "precision"])
def test_no_tie_lies_on_a_threshold(name):
    def forest(rows):
        return np.round(rows[:, 0], 1)

    rule = choose(forest, X, Y, f"{name}>=0.8")
    scores = forest(X)
    for flagged in (scores >= rule.threshold, scores.astype("float32") > rule.threshold):
        assert flagged.tolist() == rule.predict(X).tolist()


def test_logits_names_and_the_other_class():
    names = np.array(["fraud", "honest"])[1 - Y]
    expected = choose(score, X, Y, "recall>=0.9").threshold

    def both(rows):
        return np.stack([logit(rows[:, 0]), 0 * rows[:, 0]], axis=1)

    rule = choose(both, X, names, "recall[fraud]>=0.9", from_logits=True)
    assert rule.threshold == pytest.approx(expected)
    assert "class 'fraud' (the softmax of the model's outputs)" in headline(rule)
    assert choose(lambda rows: 1 - score(rows), X, 1 - Y, "recall[0]>=0.9").threshold == expected
    with pytest.raises(ValueError, match="Name the one to flag"):
        choose(both, X, names, "recall>=0.9")


def test_each_slice_gets_a_threshold_and_a_part_of_delta():
    rule = choose(score, X, Y, "sensitivity>=0.9", slices={"site": SITE})
    north = SITE == "north"
    alone = choose(score, X[north], Y[north], "sensitivity>=0.9", delta=0.025)
    assert rule.threshold["north"] == alone.threshold != rule.threshold["south"]
    flagged = rule.predict(X, slices={"site": np.char.upper(SITE)})
    assert flagged[north].tolist() == alone.predict(X[north]).tolist()
    with pytest.raises(ValueError, match="depends on 'site'"):
        rule.predict(X)
    with pytest.raises(ValueError, match="does not cover rows where site is 'east'"):
        rule.predict(X[:1], slices={"site": ["east"]})
    assert kpb.verify(rule.guarantee, score, X, Y, slices={"site": SITE})
    assert not kpb.verify(rule.guarantee, score, X, Y, slices={"site": SITE[::-1]})


def test_a_target_that_is_missed_says_what_would_do():
    x, y = X[:40], Y[:40]
    best = 100 * 0.05 ** (1 / y.sum())
    with pytest.raises(kpb.CertificationError, match=rf"about {int(best)}\..*at least 299 of"):
        choose(score, x, y, "sensitivity>=0.99")
    with pytest.raises(kpb.CertificationError, match=r"about [78]\d\..*About [\d,]+ rows"):
        choose(score, X[300:600], Y[300:600], "precision>=0.9")
    with pytest.raises(kpb.CertificationError, match="improve the model"):
        choose(lambda rows: rows[:, 1], X, Y, "precision>=0.9")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kpb.choose_threshold(score, X, Y, "recall>=0.9"), "held_out=True"),
        (lambda: choose(score, X, Y, "f1>=0.5"), "is chosen for one of"),
        (lambda: choose(score, X, Y, "recall@site>=0.9"), "pass the slice"),
        (lambda: choose(score, X, Y, "recall>=0.9", slices={"a": SITE, "b": SITE}), "Join"),
        (lambda: choose(lambda rows: rows[:, 0] > 0.5, X, Y, "recall>=0.9"), "Return scores"),
        (lambda: sets_for(lambda rows: 4 * score(rows) // 1, X, 4 * X[:, 1] // 1), "Return scores"),
        (lambda: sets_for(score, X, Y, coverage=90), "`coverage`"),
        (lambda: sets_for(score, X, X[:, 1], per_class=True), "The targets are numbers"),
        (lambda: sets_for(lambda rows: rows, X, X), "one number in each row"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_rule_saves_loads_and_refuses_another_model(tmp_path):
    table = pd.DataFrame(X, columns=["a", "b"])
    rule, path = choose(score, table, Y, "precision>=0.8"), tmp_path / "rule.json"
    rule.save(path)
    again = kpb.ThresholdRule.load(path, score)
    assert (again.guarantee, again.predict(table).sum()) == (rule.guarantee, rule.predict(X).sum())
    with pytest.raises(kpb.CertificationError, match="not the one that this rule was made for"):
        kpb.ThresholdRule.load(path, lambda rows: score(rows) ** 2)
    with pytest.raises(kpb.CertificationError, match="Column 1 of `x` is 'b'"):
        again.predict(table[["b", "a"]])
    with pytest.raises(ValueError, match=r"ThresholdRule\.load"):
        kpb.PredictionSets.load(path, score)
    content = json.loads(path.read_text())
    content["cuts"][0]["threshold"] = 0.5
    path.write_text(json.dumps(content))
    with pytest.raises(kpb.CertificationError, match="checksum"):
        kpb.ThresholdRule.load(path, score)


def test_a_function_that_is_refitted_is_noticed():
    weights = [1.0]
    rule = choose(lambda rows: weights[0] * score(rows), X, Y, "recall>=0.9")
    weights[0] = 0.5
    with pytest.raises(kpb.CertificationError, match="has changed since"):
        rule.predict(X)


def test_a_function_is_known_at_the_scale_of_its_rows(tmp_path):
    def by_income(centre):
        return lambda rows: expit((rows[:, 0] - centre) / 1000)

    choose(by_income(50_000), 40_000 + 20_000 * X, Y, "recall>=0.9").save(tmp_path / "rule.json")
    assert kpb.ThresholdRule.load(tmp_path / "rule.json", by_income(50_000))
    with pytest.raises(kpb.CertificationError, match="not the one"):
        kpb.ThresholdRule.load(tmp_path / "rule.json", by_income(55_000))

    texts, by_text = X[:, 0].astype(str), lambda rows: rows.astype(float)
    choose(by_text, texts, Y, "recall>=0.9").save(tmp_path / "rule.json")
    with pytest.warns(UserWarning, match="own function"):
        kpb.ThresholdRule.load(tmp_path / "rule.json", by_text)


def test_a_prediction_does_not_depend_on_its_batch_or_on_a_shuffled_index():
    rule = choose(lambda rows: rows[:, 0].round(1), X, Y + 1, "recall[2]>=0.9", class_names=[1, 2])
    assert rule.predict([[1.0, 0.0]]).tolist() == [True]
    table, site = pd.DataFrame(X), pd.Series(SITE)
    rule = choose(score, table, Y, "recall>=0.9", slices={"site": site})
    with pytest.raises(ValueError, match="pandas indexes"):
        rule.predict(table.sample(frac=1, random_state=0), {"site": site})


def test_verify_and_the_report(tmp_path):
    found = choose(score, X, Y, "precision>=0.8").guarantee
    assert "thresholds are as recorded" in str(kpb.verify(found, score, X, Y))
    assert not kpb.verify(found, lambda rows: rows[:, 0] ** 2, X, Y)
    assert not kpb.verify(dataclasses.replace(found, target=0.9))
    kpb.write_report(found, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "PASS" in page
    assert "precision and recall on these rows" in page


def test_intervals_take_the_916th_of_1000_residuals():
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    sets = sets_for(lambda rows: rows, x[:, None], 1e9 + x - 1e9 + noise)
    width = np.sort(np.abs(noise))[915]
    np.testing.assert_allclose(sets.predict([[3.0]]), [[3 - width, 3 + width]], rtol=1e-4)
    assert "of the model's prediction for at least 90% of new data" in headline(sets)
    assert kpb.verify(sets.guarantee, lambda rows: rows, x[:, None], 1e9 + x - 1e9 + noise)


def test_counts_get_intervals_and_too_few_rows_get_everything():
    counts = np.random.default_rng(0).poisson(5 * X[:, 0])
    assert sets_for(lambda rows: 5 * score(rows), X, counts).guarantee.metric == "intervals"
    few = sets_for(score, X[:20], X[:20, 1])
    assert few.predict(X[:1]).tolist() == [[-np.inf, np.inf]]
    assert "at least 29 examples" in few.guarantee.cautions[0]


def test_sets_by_class_keep_a_class_with_too_few_rows(tmp_path):
    x, y = three_classes(3000)
    kept = (y < 2) | (np.arange(len(y)) < 30)
    sets = sets_for(probabilities, x[kept], y[kept], per_class=True)
    sets.save(tmp_path / "sets.json")
    new_x, new_y = three_classes(20_000, seed=1)
    inside = kpb.PredictionSets.load(tmp_path / "sets.json", probabilities).predict(new_x)
    assert inside[:, 2].all()
    assert all(0.9 < inside[new_y == label, label].mean() < 0.95 for label in (0, 1))
    assert "within each true class" in headline(sets)
    assert "class 2" in sets.guarantee.cautions[0]


def test_an_output_that_is_nan_is_a_miss():
    x, y = three_classes(1000)

    def broken(rows):
        return np.where(rows[:, :1] > 2, np.nan, probabilities(rows))

    sets = sets_for(broken, x, y, coverage=0.7)
    assert sets.predict(x)[range(1000), y].mean() > 0.7
    assert sets_for(broken, x, y, coverage=0.9).predict(x).all()


@pytest.mark.parametrize("name", ["sensitivity", "precision"])
def test_copies_and_groups_add_no_evidence(name):
    x, y = np.repeat(X[:400], 5, axis=0), np.repeat(Y[:400], 5)
    jittered = x + 1e-9 * np.arange(2000)[:, None]
    for rows, options in (
        (x, {}),
        (x, {"duplicates": "copies"}),
        (jittered, {"groups": np.arange(2000) // 5}),
    ):
        found = choose(score, rows, y, f"{name}>=0.7", **options).guarantee
        assert found.cuts[0].n < 300
        assert kpb.verify(found, score, rows, y, groups=options.get("groups"))


def test_choosing_a_model_pays_for_all_of_them():
    models = {cut: lambda rows, cut=cut: rows[:, 0] > cut for cut in (0.1, 0.5, 0.9)}
    name, found = kpb.choose_model(models, X, Y, held_out=True)
    errors = np.sum((X[:, 0] > 0.5) != Y)
    assert name == 0.5
    assert found.bound == pytest.approx(stats.beta.isf(0.05 / 3, errors + 1, len(Y) - errors))
    options = {"metric": "recall", "held_out": True}
    assert kpb.choose_model([*models.values()], X, Y, **options)[0] == 0
    assert kpb.choose_model(models, X, Y, require="precision>=0.7", **options)[0] == 0.5
    with pytest.raises(kpb.CertificationError, match=r"models\[0\.1\].*held_out=True"):
        kpb.choose_model(models, X, Y)
