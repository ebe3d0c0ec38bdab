"""Models from outside Keras."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support_numpy import blobs

import keras_pacbayes as kpb

X, Y = blobs(200)


def test_a_function_may_return_a_list_of_one_array_and_write_to_its_input():
    def session(rows):
        rows *= 2
        return [rows[:, :3]]

    x = X.copy()
    assert kpb.holdout_bound(session, x, Y).empirical_risk == np.mean(X[:, :3].argmax(1) != Y)
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda rows: (rows - rows.mean(0))[:, :3], "rest of its batch"),
        (lambda rows: rows[:, :3] + np.random.default_rng().random(3), "random or keeps state"),
        (lambda rows: rows[:1, :3], "a row for each example"),
        (lambda rows: rows["a"], "cannot run on rows"),
        (lambda rows: np.full(len(rows), "dog"), "none of the classes"),
        ("model.onnx", "path of a .tflite file"),
        (LogisticRegression(), "estimator.predict"),
    ],
)
def test_what_cannot_be_certified(model, message):
    with pytest.raises(ValueError, match=message):
        kpb.holdout_bound(model, X, Y)


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"not a model")
    with pytest.raises(ValueError, match=r"m\.tflite cannot be opened"):
        kpb.holdout_bound(tmp_path / "m.tflite", X, Y)
