"""Classes, scores and columns, where the model is Keras's."""

import keras
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from test_classes import (
    BINARY_ERROR,
    ERROR,
    IS_FRAUD,
    RNG,
    SAID,
    TRUE,
    WORDS,
    X,
    fraud_score,
    from_table,
    metrics,
)

import keras_pacbayes as kpb


def linear(kernel, bias=0.0, activation=None, dtype="float32"):
    kernel = np.array(kernel, dtype)
    layer = keras.layers.Dense(kernel.shape[1], activation, dtype=dtype)
    net = keras.Sequential([keras.Input(kernel.shape[:1], dtype=dtype), layer])
    layer.set_weights([kernel, np.full(kernel.shape[1], bias, dtype)])
    return net


def test_coded_classes_at_other_entry_points():
    net, y = linear(np.eye(3)), TRUE + 1
    order = np.argsort(y)
    dataset = tf.data.Dataset.from_tensor_slices((X[order], y[order])).batch(50)
    for rows in [(X, y), (dataset,)]:
        found = kpb.holdout_bound(net, *rows, delta=0.02)
        assert (found.empirical_risk, found.class_names) == (pytest.approx(ERROR), ["1", "2", "3"])
        assert kpb.verify(found, net, *rows)

    fresh = RNG.normal(size=(500, 3)).astype("float32")
    moved = kpb.transfer(found, net, lambda rows: rows.argmax(axis=1) + 1.0, fresh, held_out=True)
    assert moved.bound < found.bound + 0.01

    (first,) = metrics(net, X, y, "sensitivity", classes=1).answers
    assert first.measured == pytest.approx(np.mean(SAID[TRUE == 0] == 0))


def test_labels_that_count_from_0_keep_a_class_without_rows():
    found = kpb.holdout_bound(linear(np.eye(3)), X[TRUE > 0], TRUE[TRUE > 0])
    assert found.empirical_risk == pytest.approx(np.mean((SAID != TRUE)[TRUE > 0]))


def test_one_score_needs_its_class():
    for model in (fraud_score, lambda rows: fraud_score(rows) > 0.5, linear([[2], [0], [0]], -2)):
        with pytest.raises(ValueError, match="`class_names=`, with that one second"):
            kpb.holdout_bound(model, X, WORDS)
        found = kpb.holdout_bound(model, X, WORDS, class_names=["ok", "fraud"])
        assert found.empirical_risk == pytest.approx(BINARY_ERROR)

    named = from_table({"p_fraud": fraud_score(X)}, WORDS)
    assert named["error"].measured == pytest.approx(BINARY_ERROR)
    with pytest.raises(ValueError, match="is named after '0'"):
        from_table({"p_0": 1 - fraud_score(X)}, IS_FRAUD.astype(int))
    signed = kpb.holdout_bound(fraud_score, X, np.where(IS_FRAUD, 1, -1))
    assert signed.empirical_risk == pytest.approx(BINARY_ERROR)


def test_two_columns_take_a_threshold():
    def both(rows):
        return np.stack([1 - fraud_score(rows), fraud_score(rows)], axis=1)

    expected = np.mean((fraud_score(X) > 0.2) != IS_FRAUD)
    for model in (both, linear([[-1, 1], [0, 0], [0, 0]], [1, -1])):
        assert metrics(model, X, IS_FRAUD, threshold=0.2)["error"].measured == pytest.approx(
            expected
        )
        found = kpb.holdout_bound(model, X, IS_FRAUD, loss=kpb.losses.ZeroOne(0.2))
        assert found.empirical_risk == pytest.approx(expected)
    with pytest.raises(ValueError, match="which of them the threshold is for"):
        metrics(both, X, WORDS, threshold=0.2)
    with pytest.raises(ValueError, match="a threshold needs probabilities"):
        metrics(lambda rows: rows[:, 0] > 1, X, IS_FRAUD, threshold=0.2)


def test_a_baseline_with_two_rare_classes_swapped_is_refused():
    names, shift = np.array(["benign", "suspect", "malignant"]), np.array([2, 0, 0])
    y = names[(X + shift).argmax(axis=1)]
    with pytest.raises(kpb.CertificationError, match="in another order"):
        metrics(lambda rows: names[rows.argmax(axis=1)], X, y, baseline=linear(np.eye(3), shift))


@pytest.mark.parametrize("columns", [1, 2])
def test_from_logits_is_for_whichever_model_returns_logits(columns):
    def logit(rows):
        return 2 * (rows[:, 0] - 1)

    def probabilities(rows):
        return np.stack([1 - fraud_score(rows), fraud_score(rows)], axis=1)[:, -columns:]

    squashed, expected = linear([[2], [0], [0]], -2, "sigmoid"), (fraud_score(X) > 0.4) != IS_FRAUD
    options = {"from_logits": True, "threshold": 0.4, "baseline_threshold": 0.4}
    for model, baseline in [(logit, probabilities), (probabilities, logit), (squashed, logit)]:
        found = metrics(model, X, IS_FRAUD, baseline=baseline, **options)
        assert found["error"].measured == pytest.approx(expected.mean())
        assert found["error_increase"].measured == 0
        assert kpb.verify(found, model, X, IS_FRAUD, baseline=baseline)
    for model in (squashed, probabilities):
        with pytest.raises(ValueError, match="all lie between 0 and 1"):
            metrics(model, X, IS_FRAUD, from_logits=True, threshold=0.4)


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy", keras.losses.Huber()])
def test_a_linear_output_is_no_logit_against_its_compiled_loss(loss):
    net = linear([[0.5], [0], [0]])
    net.compile(loss=loss)
    with pytest.raises(ValueError, match="takes no logits"):
        kpb.holdout_bound(net, X, IS_FRAUD)
    found = kpb.holdout_bound(net, X, IS_FRAUD, from_logits=False)
    assert found.empirical_risk == pytest.approx(BINARY_ERROR)
    assert kpb.verify(found, net, X, IS_FRAUD)

    net.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    at_zero = np.mean((X[:, 0] > 0) != IS_FRAUD)
    assert kpb.holdout_bound(net, X, IS_FRAUD).empirical_risk == pytest.approx(at_zero)


def test_half_precision_scores_and_big_endian_rows():
    def coarse(rows):
        return fraud_score(rows).astype(ml_dtypes.bfloat16)

    expected = np.mean((coarse(X).astype(float) > 0.5) != IS_FRAUD)
    assert kpb.holdout_bound(coarse, X, IS_FRAUD).empirical_risk == pytest.approx(expected)
    whole = (X * 1000).astype(">i4")
    found = kpb.holdout_bound(linear(np.eye(3)), whole, whole.argmax(axis=1).astype(">i4"))
    assert found.empirical_risk == 0


def test_a_float64_input_gets_what_predict_gives_it():
    times = np.c_[1.7e9 + RNG.uniform(0, 100, 300), RNG.normal(size=300)]
    y, net = times[:, 0] > 1.7e9 + 64, linear([[1], [0]], -1.7e9 - 20, dtype="float64")
    dataset = tf.data.Dataset.from_tensor_slices((times, y)).batch(50)
    for rows in [(dataset,), (times, y)]:
        expected = np.mean((net.predict(rows[0], verbose=0)[:, 0] > 0) != y)
        assert kpb.holdout_bound(net, *rows).empirical_risk == pytest.approx(expected)


def test_a_spare_column_of_repeating_ids_is_refused():
    inputs = {"f": keras.Input((1,), name="f")}
    net = keras.Model(inputs, keras.layers.Dense(2)(inputs["f"]))
    table = pd.DataFrame({"f": X[:, 0], "patient_id": np.arange(600) // 3})
    with pytest.raises(kpb.CertificationError, match="'patient_id' looks like an id"):
        kpb.holdout_bound(net, table, IS_FRAUD)
    assert kpb.holdout_bound(net, table, IS_FRAUD, groups=table["patient_id"]).n == 200


def test_coded_classes_are_recorded_and_no_slice_value_vanishes():
    net, y = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)]), 10 * (TRUE + 1)
    options = {"predictor": "mean", "prior_fraction": 0.7, "epochs": 1, "verbose": False}
    model, certificate = kpb.fit_and_certify(net, X, y, "untrained", **options)
    assert certificate.class_names == ["10", "20", "30"]

    (trained, _), _ = kpb.split(X, y, prior_fraction=0.7)
    site = np.where(np.isin(X[:, 0], trained[:4, 0]), "island", "mainland")
    found = kpb.certify_metrics(model, X, y, slices={"site": site}, require="error@site<=0.999")
    assert found["error"].measured == pytest.approx(certificate.empirical_risk)
    assert found["error", "site", "island"].n == 0
    assert found.requirements == {"error@site<=0.999": False}
