"""One reading of classes, scores, columns and indexes, for a model and its baseline."""

import keras
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import keras_pacbayes as kpb
from keras_pacbayes.guarantees.outside import StoredPredictions

RNG = np.random.default_rng(0)
TRUE = RNG.integers(3, size=600)
X = (2 * np.eye(3)[TRUE] + RNG.normal(size=(600, 3))).astype("float32")
SAID = X.argmax(axis=1)
ERROR = np.mean(SAID != TRUE)

IS_FRAUD = TRUE == 0
WORDS = np.where(IS_FRAUD, "fraud", "ok")


def fraud_score(rows):
    return expit(2 * (rows[:, 0] - 1))


BINARY_ERROR = np.mean((fraud_score(X) > 0.5) != IS_FRAUD)


def metrics(*arguments, **options):
    return kpb.certify_metrics(*arguments, held_out=True, **options)


def linear(kernel, bias=0.0, activation=None, dtype="float32"):
    kernel = np.array(kernel, dtype)
    layer = keras.layers.Dense(kernel.shape[1], activation, dtype=dtype)
    net = keras.Sequential([keras.Input(kernel.shape[:1], dtype=dtype), layer])
    layer.set_weights([kernel, np.full(kernel.shape[1], bias, dtype)])
    return net


def from_table(columns, y, *arguments, **options):
    stored = StoredPredictions(pd.DataFrame(columns).astype(str))
    return metrics(stored, stored.row_numbers(), np.array(y).astype(str), *arguments, **options)


CODES = [[1, 2, 3], [-1, 0, 1], [10, 20, 10**9], [0.0, 1.0, 2.0], ["101", "102", "other"]]


@pytest.mark.parametrize("codes", CODES, ids=str)
def test_classes_are_the_values_that_occur(codes):
    codes = np.array(codes)
    specificities = [np.mean(SAID[label != TRUE] != label) for label in range(3)]
    for found in (
        metrics(lambda rows: codes[rows.argmax(axis=1)], X, codes[TRUE], "specificity"),
        metrics(lambda rows: softmax(rows, axis=1), X, codes[TRUE], "specificity"),
        from_table({"prediction": codes[SAID]}, codes[TRUE], "specificity"),
    ):
        measured = [each.measured for each in found.answers]
        assert measured == pytest.approx([np.mean(specificities), *specificities])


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


def test_predictions_that_count_from_0_need_the_order_of_codes():
    with pytest.raises(ValueError, match="class_names"):
        kpb.holdout_bound(lambda rows: rows.argmax(axis=1), X, TRUE + 1)
    found = kpb.holdout_bound(lambda rows: rows.argmax(axis=1), X, TRUE + 1, class_names=[1, 2, 3])
    assert found.empirical_risk == pytest.approx(ERROR)


@pytest.mark.parametrize("levels", [["low", "mid", "high"], [2, 1, 0]], ids=str)
def test_an_ordered_categorical_orders_the_outputs(levels):
    y = pd.Series(pd.Categorical.from_codes(TRUE, levels, ordered=True))
    found = kpb.holdout_bound(lambda rows: softmax(rows, axis=1), X, y)
    assert found.empirical_risk == pytest.approx(ERROR)
    assert found.class_names == list(map(str, levels))


@pytest.mark.parametrize("title", ["{}", "p_{}", "P({})", "{} score", ".pred_{}", "P(y={}) in %"])
def test_named_columns_are_matched_by_name(title):
    names = np.array(["low", "medium", "high"])

    def scores(rows):
        return pd.DataFrame(softmax(rows, axis=1), columns=[title.format(name) for name in names])

    assert kpb.holdout_bound(scores, X, names[TRUE]).empirical_risk == pytest.approx(ERROR)
    assert from_table(scores(X), names[TRUE])["error"].measured == pytest.approx(ERROR)
    with pytest.raises(ValueError, match="none is named after the class 'mid'"):
        kpb.holdout_bound(scores, X, np.array(["low", "mid", "high"])[TRUE])


def test_columns_whose_names_match_no_class_need_the_order():
    names, columns = np.array(["low", "medium", "high"]), dict(zip("lmh", X.T, strict=True))
    with pytest.raises(ValueError, match="`class_names=`"):
        from_table(columns, names[TRUE])
    found = from_table(columns, names[TRUE], class_names=names)
    assert found["error"].measured == pytest.approx(ERROR)


def test_scikit_learn_names_its_columns():
    y = np.array(["1", "10", "2"])[TRUE]
    estimator = LogisticRegression().fit(X, y)
    found = kpb.holdout_bound(estimator.predict_proba, X, y)
    assert found.empirical_risk == pytest.approx(1 - estimator.score(X, y))


@pytest.mark.parametrize("blank", ["", None, np.nan, "NA", "#N/A", "#NV", "null", "-", "."])
def test_a_missing_label_is_no_class(blank):
    y = WORDS.astype(object)
    y[:50] = blank
    with pytest.raises(ValueError, match="missing label"):
        from_table({"prediction": y}, y)


def test_declared_classes_may_be_spelt_in_any_way():
    names = np.array(["NA", "a", "A"])
    found = from_table({"prediction": names[SAID]}, names[TRUE], class_names=names)
    assert found["error"].measured == pytest.approx(ERROR)

    y = np.where(np.arange(600) % 2, WORDS, np.char.title(WORDS))
    with pytest.raises(ValueError, match="both 'Fraud' and 'fraud'"):
        from_table({"prediction": WORDS}, y)
    assert from_table({"prediction": WORDS}, y, class_names=["ok", "fraud"])["error"].measured == 0
    assert from_table({"prediction": np.char.upper(WORDS)}, WORDS)["error"].measured == 0


def test_true_and_false_are_names_in_any_case():
    y, said = ["TRUE"] * 300 + ["FALSE"] * 200, ["true"] * 400 + ["false"] * 100
    options = {"class_names": ["True", "False"], "classes": "False"}
    (found,) = from_table({"prediction": said}, y, "sensitivity", **options).answers
    assert found.measured == 0.5
    (found,) = from_table({"prediction": said}, y, "sensitivity").answers
    assert found.measured == 1


def test_the_alphabet_picks_no_positive_class():
    said = np.where(IS_FRAUD & (np.arange(600) % 2 == 0), "fraud", "ok")
    found = from_table({"prediction": said}, WORDS, require="sensitivity>=0.9")
    assert found.requirements == {"sensitivity>=0.9": False}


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


@pytest.mark.parametrize("given", [None, 0.3])
def test_a_baseline_has_its_own_threshold(given):
    def error(threshold):
        return np.mean((fraud_score(X) > threshold) != IS_FRAUD)

    options = {"threshold": 0.1, "baseline": fraud_score, "baseline_threshold": given}
    found = metrics(fraud_score, X, IS_FRAUD, **options)
    assert found["error_increase"].measured == pytest.approx(error(0.1) - error(given or 0.5))
    assert found.terms["baseline_error"] == pytest.approx(error(given or 0.5))
    assert found.terms["constant_risk"] == pytest.approx(IS_FRAUD.mean())
    assert kpb.verify(found, fraud_score, X, IS_FRAUD, baseline=fraud_score)


def test_a_baseline_may_order_two_classes_otherwise():
    def decide(rows):
        return np.where(fraud_score(rows) > 0.5, "fraud", "ok")

    def old(rows):
        return pd.Series(fraud_score(rows), name="fraud")

    found = metrics(decide, X, WORDS, baseline=old)
    assert found.terms["baseline_error"] == pytest.approx(BINARY_ERROR)
    assert kpb.verify(found, decide, X, WORDS, baseline=old)
    with pytest.raises(ValueError, match="class_names"):
        metrics(decide, X, WORDS, baseline=fraud_score)


def test_a_misread_baseline_is_refused():
    with pytest.raises(kpb.CertificationError, match=r"misread\. Give its classes"):
        metrics(fraud_score, X, IS_FRAUD, baseline=lambda rows: 1 - fraud_score(rows))
    with pytest.raises(kpb.CertificationError, match="none of the classes"):
        metrics(fraud_score, X, IS_FRAUD, baseline=lambda rows: (rows[:, 0] > 1) + 1)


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


@pytest.mark.parametrize("from_logits", [None, True, False])
def test_percentages_are_neither_logits_nor_probabilities(from_logits):
    percent = 100 * fraud_score(X)
    for columns in ({"prediction": percent}, {"p0": 100 - percent, "p1": percent}):
        with pytest.raises(ValueError, match="divide percentages by 100"):
            from_table(columns, IS_FRAUD.astype(int), threshold=0.8, from_logits=from_logits)


def test_a_linear_function_is_cut_as_it_is_where_that_is_declared():
    found = metrics(lambda rows: rows[:, 0] / 2, X, IS_FRAUD, from_logits=False)
    assert found["error"].measured == pytest.approx(BINARY_ERROR)


def test_an_honest_baseline_may_lose_to_a_constant():
    is_rare = X[:, 0] > 2.5
    with pytest.raises(kpb.CertificationError, match="baseline_threshold"):
        metrics(fraud_score, X, is_rare, baseline=fraud_score)
    found = metrics(fraud_score, X, is_rare, baseline=fraud_score, baseline_threshold=0.5)
    assert found.terms["baseline_error"] > 2 * found.terms["constant_risk"]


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


def test_a_function_gets_its_table_as_it_is():
    table = pd.DataFrame(
        {
            "port": pd.Series(RNG.choice(["S", " C", None], 600), dtype=object),
            "code": pd.Series(RNG.choice(["01", "1", None], 600), dtype="category"),
            "day": pd.date_range("2024-01-01", periods=600),
            "seen": pd.date_range("2024-01-01", periods=600, tz="UTC"),
            "key": pd.array([None, *range(2**60, 2**60 + 599)], "Int64"),
            "f": X[:, 0],
        }
    )
    filling = make_pipeline(
        SimpleImputer(missing_values=None, strategy="constant"), OneHotEncoder()
    )
    steps = make_column_transformer((filling, ["port"]), ("passthrough", ["f"]))
    estimator = make_pipeline(steps, LogisticRegression()).fit(table, IS_FRAUD)
    batches = []

    def predict(rows):
        batches.append(rows)
        return estimator.predict(rows)

    found = kpb.holdout_bound(predict, table, IS_FRAUD)
    assert found.empirical_risk == pytest.approx(1 - estimator.score(table, IS_FRAUD))
    given = max(batches, key=len).sort_values("day", ignore_index=True)
    pd.testing.assert_frame_equal(given, table)
    assert len(kpb.split(table, IS_FRAUD, prior_fraction=0.5)[0][0]) == 300


def test_pandas_indexes_must_agree():
    table = pd.DataFrame({"f": X[:, 0], "y": IS_FRAUD, "site": TRUE, "id": np.arange(600) // 2})
    mixed = table.sample(frac=1, random_state=0)
    x, y = mixed[["f"]], mixed["y"]

    def rule(rows):
        return rows["f"] > 1

    for call in (
        lambda: metrics(rule, x, table["y"]),
        lambda: metrics(rule, x, y, slices={"site": table["site"]}),
        lambda: metrics(rule, x, y, slices=table[["site"]]),
        lambda: metrics(rule, x, y, groups=table["id"]),
        lambda: metrics(rule, x[:300], y[:300], trained_on=(x[300:], y[300:].sort_index())),
        lambda: kpb.split(x, y, groups=table["id"]),
    ):
        with pytest.raises(ValueError, match="pandas indexes"):
            call()
    found = metrics(rule, x[:300].reset_index(drop=True), y[:300])
    assert found["error"].measured == pytest.approx(np.mean(rule(x[:300]) != y[:300]))


def test_a_spare_column_of_repeating_ids_is_refused():
    inputs = {"f": keras.Input((1,), name="f")}
    net = keras.Model(inputs, keras.layers.Dense(2)(inputs["f"]))
    table = pd.DataFrame({"f": X[:, 0], "patient_id": np.arange(600) // 3})
    with pytest.raises(kpb.CertificationError, match="'patient_id' looks like an id"):
        kpb.holdout_bound(net, table, IS_FRAUD)
    assert kpb.holdout_bound(net, table, IS_FRAUD, groups=table["patient_id"]).n == 200


def test_an_id_that_a_function_does_not_read_is_refused():
    table = pd.DataFrame({"f": X[:, 0], "user_id": np.arange(600) // 3})
    with pytest.raises(kpb.CertificationError, match="'user_id' looks like an id"):
        kpb.holdout_bound(lambda rows: rows["f"] > 1, table, IS_FRAUD)
    assert kpb.holdout_bound(lambda rows: rows["user_id"] > 99, table, IS_FRAUD).n == 600


def test_an_id_that_is_shared_with_training_is_refused():
    def certified(name):
        table = pd.DataFrame({"f": X[:, 0], name: np.arange(600) % 300})
        seen = table[:300], IS_FRAUD[:300]
        return metrics(lambda rows: rows["f"] > 1, table[300:], IS_FRAUD[300:], trained_on=seen)

    with pytest.raises(kpb.CertificationError, match="300 rows share theirs with the training"):
        certified("patient_id")
    assert certified("id").n == 300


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
