"""What a .tflite file does not say: the units of its input, its outputs' order, and its state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import mlp, tensorflow_only
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.guarantees.tflite import TFLiteFile

X, _ = blobs(100)
FIRST = np.random.default_rng(0).permutation(256)[:100].astype("uint8")
PIXELS = np.stack([FIRST, FIRST + np.uint8(100)], axis=1)
BRIGHTER = PIXELS.argmax(1)


def write(path, converter):
    path.write_bytes(converter.convert())
    return path


def brighter_pixel(path, largest, dtype=tf.uint8):
    """Its input is quantized for real values from 0 to `largest`."""
    function = tf.function(lambda x: tf.matmul(x, tf.constant([[1.0, -1.0], [-1.0, 1.0]])))
    traced = function.get_concrete_function(tf.TensorSpec((1, 2)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[np.array([[0, largest]], "float32")]]
    converter.inference_input_type = dtype
    return write(path, converter)


def test_codes_and_real_values_are_read_and_other_units_are_refused(tmp_path):
    path = brighter_pixel(tmp_path / "m.tflite", 1)
    assert TFLiteFile(path).takes_bytes
    for x in (PIXELS, PIXELS / 255):
        certificate = kpb.holdout_bound(path, x, BRIGHTER)
        assert certificate.empirical_risk == 0
        assert "clipped" not in " ".join(certificate.provisos)
    signed = brighter_pixel(tmp_path / "signed.tflite", 1, tf.int8)
    for file, x in (
        (path, PIXELS.astype("int64")),
        (path, PIXELS.astype("float32")),
        (path, PIXELS / 127.5 - 1),
        (signed, PIXELS),
    ):
        with pytest.raises(kpb.CertificationError, match="would be clipped"):
            kpb.holdout_bound(file, x, BRIGHTER)


def test_a_file_that_scales_pixels_itself_takes_them_in_any_type(tmp_path):
    for dtype in (tf.uint8, tf.int8):
        path = brighter_pixel(tmp_path / "m.tflite", 255, dtype)
        assert not TFLiteFile(path).takes_bytes
        for kind in ("uint8", "int64", "float32"):
            assert kpb.holdout_bound(path, PIXELS.astype(kind), BRIGHTER).empirical_risk == 0


def test_integers_that_could_be_codes_or_values_are_refused(tmp_path):
    path = brighter_pixel(tmp_path / "m.tflite", 128)
    with pytest.raises(kpb.CertificationError, match="real values or codes"):
        kpb.holdout_bound(path, PIXELS // 2, BRIGHTER)
    assert kpb.holdout_bound(path, PIXELS / 2, BRIGHTER).empirical_risk == 0


def test_a_few_clipped_rows_are_counted_in_the_statement(tmp_path):
    x = PIXELS / 255
    x[[3, 50, 97], BRIGHTER[[3, 50, 97]]] = 1.2, 1.5, 40
    certificate = kpb.holdout_bound(brighter_pixel(tmp_path / "m.tflite", 1), x, BRIGHTER)
    assert "range of 0 to 1, as it was in 3 of 100 rows" in " ".join(certificate.provisos)


def test_a_fused_lstm_starts_afresh_on_each_row(tmp_path):
    tf_keras.utils.set_random_seed(0)
    inputs, x = tf_keras.Input((2, 2), batch_size=1), X.reshape(-1, 2, 2)
    scores = tf_keras.layers.Dense(2, "softmax")(tf_keras.layers.LSTM(4)(inputs))
    network = tf_keras.Model(inputs, scores)
    path = write(tmp_path / "m.tflite", tf.lite.TFLiteConverter.from_keras_model(network))
    expected = network.predict(x, batch_size=1, verbose=0)
    assert TFLiteFile(path).run(x) == pytest.approx(expected, abs=1e-5)
    certificate = kpb.holdout_bound(path, x, expected.argmax(1))
    assert certificate.empirical_risk == 0
    assert "reset before each row" in " ".join(certificate.provisos)


def test_named_outputs_need_labels_and_losses_by_name(tmp_path):
    inputs, names = tf_keras.Input((4,)), ("urgent", "spam")
    heads = [tf_keras.layers.Dense(2, "softmax", name=name)(inputs) for name in names]
    network = tf_keras.Model(inputs, heads)
    path = write(tmp_path / "m.tflite", tf.lite.TFLiteConverter.from_keras_model(network))
    labels = {name: np.argmax(scores, 1) for name, scores in zip(names, network(X), strict=True)}
    assert kpb.holdout_bound(path, X, labels).empirical_risk == 0
    with pytest.raises(ValueError, match="`y` must be a dict"):
        kpb.holdout_bound(path, X, list(labels.values()))
    with pytest.raises(ValueError, match="`loss` must be a dict"):
        kpb.holdout_bound(path, X, labels, loss=["zero_one", None])


@tensorflow_only
def test_what_keras_exports_keeps_the_order_of_its_outputs(tmp_path):
    inputs = keras.Input((4,))
    network = keras.Model(inputs, [mlp(classes=count)(inputs) for count in (3, 2)])
    network.export(tmp_path / "saved", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    labels = [np.argmax(scores, 1) for scores in network(X)]
    assert kpb.holdout_bound(write(tmp_path / "m.tflite", converter), X, labels).empirical_risk == 0
