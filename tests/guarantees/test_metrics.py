"""`certify_metrics` against SciPy and scikit-learn, its words, and its refusals."""

import dataclasses
import functools
import json

import keras
import numpy as np
import pandas as pd
import pytest
import stored
import tensorflow as tf
from scipy import stats
from sklearn import metrics as sk
from support import linear, mlp, set_posterior_mean
from support_numpy import ROOT, blobs, inverse_kl, noisy_signs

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


def three_classes():
    network = mlp()
    network.set_weights([np.eye(4, 3) + 0.3 * np.eye(4, 3, -1), np.zeros(3)])
    return network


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


@pytest.mark.backend
def test_several_classes_get_their_own_bounds_and_a_mean():
    (x, y), network, names = blobs(300), three_classes(), np.array(["ant", "bee", "cat"])
    asked = ["f1", "balanced_accuracy", "top_2", "auc", "specificity"]
    found = certify_metrics(network, x, names[y], asked)
    logits = network.predict(x, verbose=0)
    predicted, probabilities = logits.argmax(1), np.asarray(keras.ops.softmax(logits))
    assert {name: found[name].measured for name in asked[:4]} == pytest.approx(
        {
            "f1": sk.f1_score(y, predicted, average="macro"),
            "balanced_accuracy": sk.balanced_accuracy_score(y, predicted),
            "top_2": sk.top_k_accuracy_score(y, logits, k=2),
            "auc": sk.roc_auc_score(y, probabilities, multi_class="ovr"),
        }
    )
    assert found["f1"].bound == pytest.approx(np.mean([found["f1", c].bound for c in names]))
    right = np.sum((y != 1) & (predicted != 1))
    assert found["specificity", "bee"].bound == pytest.approx(lower(right, sum(y != 1), 0.05 / 13))
    assert "specificity for class 'bee' on new data drawn like these 300 rows is at least" in str(
        found["specificity", 1]
    )
    assert "mean F1 score over the classes 'ant', 'bee', 'cat'" in str(found["f1"])
    assert "ranked by the softmax" in str(found["auc"])
    assert kpb.verify(found, network, x, names[y])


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
    assert increase.bound == pytest.approx(
        1 - lower(400 - worse, 400, 0.025) - lower(better, 400, 0.025)
    )
    assert increase.bound < 0
    assert "percentage points" in increase.statement


def test_a_baseline_is_read_by_its_own_outputs_and_audited():
    sigmoid = mlp(classes=1, features=1, activation="sigmoid")
    sigmoid.set_weights([np.ones((1, 1)), np.zeros(1)])
    found = certify_metrics(lambda r: r[:, 0], X, Y, baseline=sigmoid, from_logits=True)
    assert found["error_increase"].measured == 0
    seen = kpb.make_stochastic(sigmoid, prior_data=(X[:50], Y[:50]))
    with pytest.raises(kpb.CertificationError, match="In `baseline`: 50 of the 400"):
        certify_metrics(score, X, Y, baseline=seen)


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


def test_attempts_and_candidates_are_paid_for():
    model = linear([1.0], 0.01, prior_candidates=3)
    found = certify_metrics(model, X, Y, "accuracy", attempts=2, predictor="mean")
    assert found["accuracy"].bound == pytest.approx(lower(sum((X[:, 0] > 0) == Y), 400, 0.05 / 6))


def trained():
    model = linear([0.0], 1.0)
    set_posterior_mean(model.distributions[0], 3.0)
    return model


@pytest.mark.backend
def test_a_trained_posterior_pays_its_log_ratio_or_its_kl():
    model = trained()
    draw = certify_metrics(model, X, Y, "precision", predictor="draw")
    predicted = kpb.export(model, draw).predict(X, verbose=0)[:, 0] > 0
    budget = (draw.terms["log_ratio"] + np.log(2 * 20 / 0.05)) / predicted.sum()
    assert draw["precision"].bound == pytest.approx(1 - inverse_kl(1 - Y[predicted].mean(), budget))
    assert kpb.verify(draw, model, X, Y)

    gibbs, n = certify_metrics(model, X, Y, "sensitivity"), Y.sum()
    missed = inverse_kl(1 - gibbs["sensitivity"].measured, np.log(100) / (100 * n))
    budget = (4.5 + np.log(2 * np.sqrt(n) / 0.04)) / n
    assert gibbs["sensitivity"].bound == pytest.approx(1 - inverse_kl(missed, budget), rel=1e-5)
    assert "drawn anew for each prediction" in gibbs["sensitivity"].statement
    with pytest.raises(kpb.CertificationError, match="trained or certified on"):
        certify_metrics(model, X, Y, predictor="mean")


SHUFFLED = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(400).batch(50)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, {"metrics": "mcc"}, "no metric 'mcc'"),
        (None, {"metrics": "top_2"}, "Choose a lower k"),
        (None, {"metrics": "error_increase"}, "needs a `baseline`"),
        (None, {"metrics": "f1", "classes": [2]}, "`classes` must list"),
        (None, {"slices": SITE}, "`slices` must be"),
        (None, {"slices": {"site": SITE[1:]}}, "one value for each of the 400"),
        (None, {"slices": {"x": X[:, 0]}}, "400 values"),
        (None, {"x": SHUFFLED, "y": None, "slices": {"site": SITE}}, "order changes"),
        (None, {"x": SHUFFLED, "y": None, "baseline": score}, "order changes"),
        (None, {"groups": np.arange(400) % 50, "slices": {"site": SITE}}, "varies within a group"),
        (None, {"groups": np.arange(400) // 2, "metrics": "auc"}, "no bound for rows in groups"),
        (None, {"trained_on": (X[:9], Y[:9])}, "are in `trained_on`"),
        (None, {"predictor": "draw"}, "for a stochastic model"),
        (lambda: lambda rows: rows[:, 0] > 0, {"metrics": "auc"}, "needs scores"),
        (lambda: linear([1.0], 0.1), {"trained_on": (X, Y)}, "are in `trained_on`"),
        (trained, {"metrics": "precision"}, 'predictor="draw"'),
        (trained, {"metrics": "auc", "predictor": "draw"}, "trained on the rows"),
        (trained, {"baseline": score, "predictor": "draw"}, "trained on the rows"),
        (trained, {"groups": np.arange(400) // 2}, "With `groups`"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        certify_metrics(model() if model else score, **{"x": X, "y": Y, **options})


@pytest.mark.parametrize("groups", [None, np.arange(400) // 4])
def test_a_result_saves_verifies_and_shows_an_edit(groups, tmp_path):
    path, slices = tmp_path / "metrics.json", {"site": SITE}
    found = certify_metrics(score, X, Y, ["error", "f1"], slices=slices, groups=groups)
    found.save(path)
    assert kpb.CertifiedMetrics.load(path) == found
    assert kpb.verify(found, score, X, Y, groups=groups)
    assert not kpb.verify(found, lambda rows: score(rows - 0.5), X, Y, groups=groups)
    assert not kpb.verify(found, score, X, ~Y, groups=groups)
    assert not kpb.verify(dataclasses.replace(found, delta=0.01))

    stored = path.read_text()
    for part, name, value in [
        ("answers", "bound", 0.01),
        ("tallies", "n", 10),
        ("tallies", "delta", 0.2),
    ]:
        content = json.loads(stored)
        content[part][0][name] = value
        path.write_text(json.dumps(content))
        assert not kpb.verify(kpb.CertifiedMetrics.load(path)), (part, name)


def test_the_report_has_words_and_keeps_a_users_text_as_text(tmp_path):
    slices = {"<b>site": np.where(SITE == "north", "$<i>", "south")}
    found = certify_metrics(score, X, Y, ["error", "npv"], slices=slices)
    kpb.write_report(found, tmp_path / "a.html", require=["npv>=0.5", "error@<b>site<=0.3"])
    kpb.write_report(kpb.holdout_bound(score, X, Y), tmp_path / "b.html")
    metrics, single = ((tmp_path / name).read_text() for name in ("a.html", "b.html"))
    assert "Negative predictive value for class 1" in metrics
    assert ("Met (added after" in metrics, "Not met (added after" in metrics) == (True, True)
    assert [text for text in ("<b>", "<i>", "`", "zero_one") if text in metrics + single] == []


def test_a_file_in_format_1_opens_and_verifies():
    found = kpb.CertifiedMetrics.load(ROOT / "tests/stored_metrics/format_1/metrics.json")
    assert kpb.verify(found, stored.lora_base(), *stored.ROWS)
    assert found["auc", "b", "half", "first"].n == 7


def test_a_model_whose_vote_was_certified_gets_the_metrics_of_new_draws():
    x, y = blobs(200, 0)
    options = {"prior_source": "untrained", "epochs": 1, "verbose": 0}
    model, _ = kpb.fit_and_certify(mlp(), x, y, predictor="vote", **options)
    found = kpb.certify_metrics(model, x, y)
    assert found.predictor == "gibbs"
    assert kpb.verify(found, model)
