"""The default for repeated inputs holds whether they are copies or chance."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from support import tensorflow_only

import keras_pacbayes as kpb
from keras_pacbayes.data.rows import Rows

DELTA = 0.2


def upper(wrong, delta=0.05):
    return stats.beta.isf(delta, np.sum(wrong) + 1, len(wrong) - np.sum(wrong))


def parity(rows):
    return rows[:, 0].astype(int) % 2


def with_a_blank_form(generator, rows=600):
    """A fifth of the rows are one input, on which `parity` guesses. Its true error is 0.116."""
    codes = np.where(generator.random(rows) < 0.2, 0, generator.integers(1, 10**7, rows))
    wrong = generator.random(rows) < np.where(codes == 0, 0.5, 0.02)
    return codes[:, None] + 0.0, (codes % 2) ^ wrong


def with_copies(generator, originals=400):
    """Without having seen a row, `parity` errs on it with a chance of 0.3."""
    codes = generator.choice(10**7, originals, replace=False)
    labels = (codes % 2) ^ (generator.random(originals) < 0.3)
    copies = generator.integers(1, 4, originals)
    return np.repeat(codes, copies)[:, None] + 0.0, np.repeat(labels, copies)


def memoriser(x, y):
    known = dict(zip(x[:, 0], y, strict=True))
    return lambda rows: np.array([known.get(code, int(code) % 2) for code in rows[:, 0]])


def larger_of_the_two(model, first, second):
    wrong = model(second[0]) != second[1]
    codes, once = np.unique(second[0][:, 0], return_index=True)
    return max(upper(wrong), upper(wrong[once[~np.isin(codes, first[0])]]))


@pytest.mark.parametrize("world", [with_a_blank_form, with_copies])
def test_the_bound_is_the_larger_of_two_and_verifies_without_the_training_rows(world, tmp_path):
    first, second = kpb.split(*world(np.random.default_rng(0)), 0.5)
    model = memoriser(*first) if world is with_copies else parity
    expected = larger_of_the_two(model, first, second)
    found = kpb.holdout_bound(model, *second, trained_on=first)
    table = kpb.certify_metrics(model, *second, trained_on=first)
    assert (found.bound, table["error"].bound) == pytest.approx((expected, expected))
    assert (found.method, found.provisos) == (
        "clopper-pearson",
        ["no kind of row was copied more often than others"],
    )
    for result in (found, table):
        result.save(tmp_path / "result.json")
        assert kpb.verify(type(result).load(tmp_path / "result.json"), model, *second)
        (tmp_path / "result.json").unlink()
    if world is with_copies:
        assert not kpb.verify(dataclasses.replace(found, seen_inputs=""), model, *second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "true_error", "wrong_reading"), [(with_a_blank_form, 0.116, 0), (with_copies, 0.3, 1)]
)
def test_coverage(world, true_error, wrong_reading, monkeypatch):
    def failure_rate(trials):
        generator, failures = np.random.default_rng(0), 0
        for seed in range(trials):
            first, second = kpb.split(*world(generator), 0.5, seed)
            model = memoriser(*first) if world is with_copies else parity
            found = kpb.holdout_bound(model, *second, trained_on=first, delta=DELTA)
            failures += found.bound < true_error
        return failures / trials

    assert failure_rate(150) <= DELTA + 2 * np.sqrt(DELTA * (1 - DELTA) / 150)
    both = Rows.readings.func
    monkeypatch.setattr(Rows, "readings", property(lambda rows: [both(rows)[wrong_reading]]))
    assert failure_rate(10) > 0.8


def test_copies_that_may_be_in_training_need_the_training_rows():
    x, y = with_copies(np.random.default_rng(0))
    first, second = kpb.split(x, y, 0.5)
    with pytest.raises(kpb.CertificationError, match="may have trained on copies"):
        kpb.holdout_bound(memoriser(*first), *second)
    first, second = kpb.split(x, y, 0.5, duplicates="copies")
    found = kpb.holdout_bound(memoriser(*first), *second, duplicates="copies")
    assert (found.n, found.bound > 0.3) == (200, True)
    assert "are copies, not chance repeats" in str(found).splitlines()[0]


def test_repeats_that_cannot_be_split_copies_need_no_declaration():
    generator = np.random.default_rng(0)
    assert kpb.holdout_bound(parity, *with_a_blank_form(generator)).n == 600
    codes = generator.integers(300, size=(900, 1))
    noisy = parity(codes) ^ (generator.random(900) < 0.1)
    assert kpb.holdout_bound(parity, codes, noisy).bound > 0.1
    joined = np.tile(np.arange(100), 10)[:, None]
    assert kpb.holdout_bound(parity, joined, parity(joined)).n == 100


def test_texts_that_were_labelled_several_times_may_be_copies():
    generator = np.random.default_rng(0)
    texts = np.repeat([f"text {i}" for i in range(300)], 3)
    _, second = kpb.split(texts, generator.integers(2, size=900))
    with pytest.raises(kpb.CertificationError, match="may have trained on copies"):
        kpb.holdout_bound(lambda rows: np.char.str_len(rows) % 2, *second)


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
