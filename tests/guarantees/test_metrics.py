"""`certify_metrics` against SciPy and scikit-learn, its words, and its refusals."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sk
from support_numpy import blobs, inverse_kl, noisy_signs

import keras_pacbayes as kpb

X, Y = noisy_signs(400, noise=0.2)
SITE = np.where(np.arange(400) < 380, "north", "south")
BINARY = ["error", "sensitivity", "specificity", "precision", "npv", "f1", "auc"]
certify_metrics = functools.partial(kpb.certify_metrics, held_out=True)


def score(rows):
    return 1 / (1 + np.exp(-rows[:, 0]))


def lower(successes, count, delta):
    test = stats.binomtest(int(successes), int(count), alternative="greater")
    return test.proportion_ci(1 - delta).low


def test_binary_metrics_agree_with_scipy_and_scikit_learn():
    found = certify_metrics(score, X, Y, BINARY, threshold=0.6)
    predicted, each = score(X) > 0.6, 0.05 / 7
    tn, fp, fn, tp = sk.confusion_matrix(Y, predicted).ravel()
    jaccard, auc = lower(tp, tp + fp + fn, each), sk.roc_auc_score(Y, X[:, 0])
    expected = {
        "error": (np.mean(predicted != Y), 1 - lower(tp + tn, 400, each)),
        "recall": (sk.recall_score(Y, predicted), lower(tp, tp + fn, each)),
        "specificity": (tn / (tn + fp), lower(tn, tn + fp, each)),
        "precision": (sk.precision_score(Y, predicted), lower(tp, tp + fp, each)),
        "npv": (tn / (tn + fn), lower(tn, tn + fn, each)),
        "f1": (sk.f1_score(Y, predicted), 2 * jaccard / (1 + jaccard)),
        "auc": (auc, 1 - inverse_kl(1 - auc, -np.log(each) / min(Y.sum(), (~Y).sum()))),
    }
    for name, pair in expected.items():
        assert (found[name].measured, found[name].bound) == pytest.approx(pair), name
    assert found["f1"] == found["f1", 1]
    assert "threshold of 0.6" in found["f1"].statement
    assert "threshold" not in found["auc"].statement


def test_a_functions_auc_is_that_of_the_classs_own_column():
    x, y = blobs(300)

    def sigmoids(rows):
        return 1 / (1 + np.exp(-rows[:, [0, 1, 3]]))

    found = certify_metrics(sigmoids, x, y, "auc", classes=2)
    assert found["auc"].measured == pytest.approx(sk.roc_auc_score(y == 2, x[:, 3]))


def test_a_class_that_has_no_labels_is_not_passed_over_in_silence():
    found = certify_metrics(lambda r: np.digitize(r[:, 0], [0, 2]), X, Y, "balanced_accuracy")
    assert "balanced accuracy over the classes 0, 1 on" in str(found["balanced_accuracy"])
    assert found.cautions[0].startswith(f"{np.sum(X >= 2)} rows got NaN, or a class")


@pytest.mark.backend
@pytest.mark.parametrize("columns", [1, 2])
def test_scores_in_float64_are_not_rounded_before_the_decision(columns):
    def barely(rows):
        return 0.5 + np.sign(rows[:, :1].astype("float64")) * np.array([-1e-12, 1e-12])[-columns:]

    assert certify_metrics(barely, X, X[:, 0] > 0)["error"].measured == 0
    assert kpb.holdout_bound(barely, X, X[:, 0] > 0).empirical_risk == 0


def test_within_a_class_groups_count_by_their_share_and_the_statement_says_so():
    groups = np.arange(400) // 10
    y = (groups % 2 == 0) | (np.arange(400) % 10 == 0)
    x = np.stack([groups % 2, np.arange(400)], axis=1)
    found = certify_metrics(lambda r: r[:, 0] == 0, x, y, ["sensitivity", "error"], groups=groups)
    assert found["sensitivity"].measured == pytest.approx(10 / 11)
    assert "drawn at random from a random new group" in str(found["sensitivity"])
    assert "groups that count equally" in str(found["error"])


def test_slices_share_a_part_of_delta_and_say_how_many_rows_they_need():
    ages = pd.Series([1.0, np.nan] * 200)
    found = certify_metrics(score, X, Y, "accuracy", slices={"site": SITE, "age": ages})
    right, south = (X[:, 0] > 0) == Y, found["accuracy", "site", "south"]
    assert found["accuracy"].bound == pytest.approx(lower(right.sum(), 400, 0.05 / 3))
    assert south.bound == pytest.approx(lower(right[380:].sum(), 20, 0.05 / 6))
    assert (
        "on new data where site is 'south', drawn like these 400 rows, is at least"
        in south.statement
    )
    assert found["accuracy", "age", 1].n == 200
    assert "where age is blank" in found["accuracy", "age", None].statement

    needed = south.rows_needed
    margin = south.measured - lower(np.floor(south.measured * needed), needed, 0.05 / 6)
    assert 0.09 < margin <= 0.1
    assert f"needs n of about {needed}" in str(found)
    assert found["accuracy"].rows_needed is None


def test_a_subset_without_rows_gets_no_claim():
    found = certify_metrics(lambda rows: np.zeros(len(rows), int), X, Y, "precision")
    assert (found["precision"].measured, found["precision"].bound) == (None, 0)
    assert "is at least 0%" in found["precision"].statement


def test_the_increase_in_error_over_a_baseline():
    found = certify_metrics(score, X, Y, [], baseline=lambda rows: rows[:, 0] > 1)
    new, old = (X[:, 0] > 0) != Y, (X[:, 0] > 1) != Y
    worse, better = np.sum(new & ~old), np.sum(old & ~new)
    increase = found["error_increase"]
    assert increase.measured == pytest.approx(new.mean() - old.mean())
    weights = np.random.default_rng(0).dirichlet([worse + 1, better, 400 - worse - better], 10**5)
    assert increase.bound == pytest.approx(np.quantile(weights @ [1, -1, 0], 0.95), abs=1e-3)
    assert increase.bound < 1 - lower(400 - worse, 400, 0.025) - lower(better, 400, 0.025) < 0
    assert "percentage points" in increase.statement


@pytest.mark.parametrize("name", ["sensitivity", "specificity", "precision"])
def test_the_change_in_a_metric_against_a_baseline(name):
    def baseline(rows):
        return rows[:, 0] > 0.1

    wanted = f"{name}_change>=-0.2"
    found = certify_metrics(score, X, Y, [], baseline=baseline, require=wanted)
    new, old = (certify_metrics(each, X, Y, name)[name] for each in (score, baseline))
    change = found[f"{name}_change"]
    assert change.measured == pytest.approx(new.measured - old.measured)
    assert change.measured - 0.15 < change.bound < change.measured
    assert f"{name} for class 1 minus the baseline's" in change.statement
    assert found.requirements == {wanted: True}
    assert kpb.verify(found, score, X, Y, baseline=baseline).problems == []
    with pytest.raises(ValueError, match="needs a `baseline`"):
        certify_metrics(score, X, Y, require=wanted)


def test_a_nan_output_counts_against_the_model_and_not_against_the_baseline():
    def broken(rows):
        return np.where(np.abs(rows[:, 0]) < 0.2, np.nan, score(rows))

    whole, found = (certify_metrics(each, X, Y, BINARY) for each in (score, broken))
    assert found["error"].measured > whole["error"].measured
    assert all(found[name].measured < whole[name].measured for name in BINARY[1:])
    assert certify_metrics(score, X, Y, baseline=broken)["error_increase"].measured >= 0


def test_copies_do_not_narrow_a_bound():
    once = certify_metrics(score, X, Y, BINARY)
    copied = certify_metrics(score, np.tile(X, (5, 1)), np.tile(Y, 5), BINARY)
    assert [each.bound for each in copied.values()] == [each.bound for each in once.values()]


def test_the_report_has_words_and_keeps_a_users_text_as_text(tmp_path):
    slices = {"<b>site": np.where(SITE == "north", "$<i>", "south")}
    found = certify_metrics(score, X, Y, ["error", "npv"], slices=slices)
    kpb.write_report(found, tmp_path / "a.html", require=["npv>=0.5", "error@<b>site<=0.3"])
    kpb.write_report(kpb.holdout_bound(score, X, Y), tmp_path / "b.html")
    metrics, single = ((tmp_path / name).read_text() for name in ("a.html", "b.html"))
    assert "Negative predictive value for class 1" in metrics
    assert ("Met (added after" in metrics, "Not met (added after" in metrics) == (True, True)
    assert [text for text in ("<b>", "<i>", "`", "zero_one") if text in metrics + single] == []


def test_options_that_do_not_apply_are_refused():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y, rule = x[:, 0] > 0, lambda rows: rows[:, 0] > 0.1
    for found in (kpb.holdout_bound(rule, x, y), kpb.certify_metrics(rule, x, y, held_out=True)):
        others = {
            "loss": kpb.losses.ZeroOne(ignore_label=9),
            "slices": {"side": y},
            "baseline": rule,
        }
        for name, value in others.items():
            with pytest.raises(ValueError, match=f"Leave `{name}` out"):
                kpb.verify(found, rule, x, y, **{name: value})
        assert kpb.verify(found, rule, x, y, loss="zero_one")
        with pytest.raises(ValueError, match="belong to the rows"):
            kpb.verify(found, rule, y=y)
    with pytest.raises(ValueError, match="`classes` needs a metric of one class"):
        kpb.certify_metrics(rule, x, y, "error", classes=1, held_out=True)
    with pytest.raises(ValueError, match="Leave out `passes`"):
        kpb.rows_needed(0.05, expected_loss=0.03, passes=10)
