"""Repeated inputs, where the model is Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import tensorflow_only
from test_repeated_inputs import with_a_blank_form

import keras_pacbayes as kpb


def test_a_table_with_few_possible_rows_must_be_declared_once():
    generator = np.random.default_rng(0)
    x = generator.integers(3, size=(400, 2)).astype("float32")
    net, y = keras.Sequential([keras.Input((2,)), layers.Dense(2)]), x[:, 0] > 0
    options = {"predictor": "mean", "epochs": 1, "verbose": False}
    with pytest.raises(kpb.CertificationError, match=r'Only 9 of the 400.*"natural"'):
        kpb.fit_and_certify(net, x, y, "untrained", **options)
    model, found = kpb.fit_and_certify(net, x, y, "untrained", duplicates="natural", **options)
    assert kpb.certify_metrics(model, x, y)["error"].bound == found.bound


def test_a_shuffled_dataset_is_split_by_row():
    x, y = with_a_blank_form(np.random.default_rng(0))
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(600).batch(50)
    sides = [np.concatenate([batch for batch, _ in side]) for side, _ in kpb.split(rows)]
    assert [len(side) for side in sides] == [300, 300]
    assert all(40 < np.sum(side == 0) < 80 for side in sides)


@tensorflow_only
@pytest.mark.parametrize("options", [{}, {"output_mode": "multi_hot"}, {"ragged": True}])
def test_texts_with_the_same_tokens_are_the_same(options):
    generator, words = np.random.default_rng(0), [f"w{i}" for i in range(50)]
    texts = [" ".join(generator.choice(words, 3 + i % 4)) for i in range(120)]
    y = generator.integers(2, size=120)

    class Counted(layers.Layer):
        def call(self, tokens):
            return tf.cast(tf.reduce_sum(tokens, axis=1)[:, None], "float32")

        def compute_output_shape(self, shape):
            return (shape[0], 1)

    body = [layers.TextVectorization(vocabulary=words, **options), Counted(), layers.Dense(2)]
    net = keras.Sequential([keras.Input((), dtype="string"), *body])
    shouted = [text.upper() + "!" for text in texts]
    with pytest.raises(kpb.CertificationError, match="the same tokens"):
        kpb.holdout_bound(net, shouted, y, trained_on=(texts, y))
    found = kpb.holdout_bound(net, shouted[60:], y[60:], trained_on=(texts[:70], y[:70]))
    assert "10 have the same input as one" in found.checks[0]
    assert kpb.holdout_bound(net, texts + shouted, np.tile(y, 2)).n == 120


def test_a_random_predictor_errs_a_whole_number_of_times_on_copies():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 2)).astype("float32")
    rows = np.repeat(np.arange(600), generator.integers(1, 4, 600))
    y, options = x[:, 0] + generator.normal(size=600) > 0, {"epochs": 1, "verbose": False}
    network = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    model, found = kpb.fit_and_certify(network, x[rows], y[rows], "untrained", **options)
    for each in (found, *kpb.certify_per_class(model, x[rows], y[rows], verbose=False).values()):
        errors = each.empirical_risk * each.n
        assert errors == pytest.approx(round(errors))
        assert kpb.verify(each)
