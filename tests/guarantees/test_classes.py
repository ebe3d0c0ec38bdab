"""One reading of classes, scores, columns and indexes, for a model and its baseline."""

import numpy as np
import pandas as pd
import pytest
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
