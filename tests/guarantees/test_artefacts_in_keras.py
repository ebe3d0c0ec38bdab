"""Outside models beside Keras's."""

import hashlib

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.linear_model import LogisticRegression
from support import mlp, write_tflite
from support_numpy import blobs
from test_artefacts import X, Y

import keras_pacbayes as kpb

NAMES = np.array(["ant", "bee", "cat"])


def errors_of_the_interpreter(path):
    lite = tf.lite.Interpreter(str(path))
    lite.allocate_tensors()
    (given,), (taken,) = lite.get_input_details(), lite.get_output_details()
    (scale, zero), errors = given["quantization"], 0
    rows = np.clip(np.round(X / scale) + zero, -128, 127) if scale else X
    for row, label in zip(rows.astype(given["dtype"]), Y, strict=True):
        lite.set_tensor(given["index"], row[None])
        lite.invoke()
        errors += lite.get_tensor(taken["index"]).argmax() != label
    return errors


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("calibration", [None, X], ids=["float", "int8"])
def test_a_tflite_file_is_measured_as_it_runs_and_known_by_its_digest(calibration, tmp_path):
    path, other = tmp_path / "m.tflite", tmp_path / "other.tflite"
    write_tflite(path, np.eye(4, 3), calibration)
    certificate = kpb.holdout_bound(path, X, Y, delta=0.02)
    test = stats.binomtest(int(errors_of_the_interpreter(path)), 200, alternative="less")
    assert certificate.bound == pytest.approx(test.proportion_ci(0.98).high)
    assert certificate.digests["file"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert "Not checked: The file's weights" in str(certificate)
    assert kpb.verify(certificate, str(path), X, Y)
    write_tflite(other, 2 * np.eye(4, 3))
    assert not kpb.verify(certificate, other)
    assert not kpb.verify(certificate, mlp())
    assert (
        kpb.certify_metrics(path, X, Y, held_out=True)["error"].measured
        == certificate.empirical_risk
    )
    assert (
        kpb.transfer(certificate, path, other, blobs(seed=1)[0], held_out=True).terms["distance"]
        < 0.02
    )


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_scikit_learn_on_a_table_with_named_classes(method):
    table, (x0, y0) = pd.DataFrame(X, columns=[*"abcd"]), blobs(50, seed=1)
    estimator = LogisticRegression().fit(pd.DataFrame(x0, columns=[*"abcd"]), NAMES[y0])
    function = getattr(estimator, method)
    certificate = kpb.holdout_bound(function, table, NAMES[Y])
    assert certificate.empirical_risk == pytest.approx(1 - estimator.score(table, NAMES[Y]))
    assert "A function has no digest" in " ".join(certificate.assumptions)
    assert kpb.verify(certificate, function, table, NAMES[Y])
    with pytest.raises(ValueError, match="outside Keras"):
        kpb.export(function, certificate)
