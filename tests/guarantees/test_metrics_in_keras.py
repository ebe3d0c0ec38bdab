"""`certify_metrics` on Keras models."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import stored
import tensorflow as tf
from sklearn import metrics as sk
from support import linear, mlp, set_posterior_mean
from support_numpy import ROOT, blobs, inverse_kl
from test_metrics import SITE, X, Y, certify_metrics, lower, score

import keras_pacbayes as kpb


def three_classes():
    network = mlp()
    network.set_weights([np.eye(4, 3) + 0.3 * np.eye(4, 3, -1), np.zeros(3)])
    return network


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


def test_a_baseline_is_read_by_its_own_outputs_and_audited():
    sigmoid = mlp(classes=1, features=1, activation="sigmoid")
    sigmoid.set_weights([np.ones((1, 1)), np.zeros(1)])
    found = certify_metrics(lambda r: r[:, 0], X, Y, baseline=sigmoid, from_logits=True)
    assert found["error_increase"].measured == 0
    seen = kpb.make_stochastic(sigmoid, prior_data=(X[:50], Y[:50]))
    with pytest.raises(kpb.CertificationError, match="In `baseline`: 50 of the 400"):
        certify_metrics(score, X, Y, baseline=seen)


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
