"""Rows in the forms that Keras's users hold them."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import sparse
from support import certify, compiled, mlp, tensorflow_only, untrained
from support_numpy import blobs

import keras_pacbayes as kpb

X, Y = blobs(120)
X = np.where(np.abs(X) < 0.5, 0, X)


class Items(keras.utils.PyDataset):
    def __init__(self, item, size=4):
        super().__init__()
        self.item, self.size = item, size

    def __len__(self):
        return len(Y) // self.size

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return self.item(X[rows], Y[rows])


def fixed_batches():
    signature = tf.TensorSpec((40, 4)), tf.TensorSpec((40,), "int64")
    batches = list(zip(np.split(X, 3), np.split(Y, 3), strict=True))
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)


def saved_batches(folder):
    tf.data.Dataset.from_tensor_slices((X, Y)).batch(40, drop_remainder=True).save(str(folder))
    return tf.data.Dataset.load(str(folder))


def buckets():
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(7).unbatch()
    return rows.bucket_by_sequence_length(lambda x, y: 1, [5], [40, 40], drop_remainder=True)


FORMS = {
    "CSR": lambda _: (sparse.csr_matrix(X), Y),
    "COO, with sparse labels": lambda _: (sparse.coo_array(X), sparse.csr_array(np.eye(3)[Y])),
    "a dataset of sparse tensors": lambda _: (
        tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(X), Y)).batch(16),
        None,
    ),
    "fixed batches from a generator": lambda _: (fixed_batches(), None),
    "Dataset.load": lambda folder: (saved_batches(folder), None),
    "buckets": lambda _: (buckets(), None),
    "a PyDataset of a list": lambda _: (Items(lambda x, y: [x, y]), None),
    "a PyDataset of lists of numbers": lambda _: (
        Items(lambda x, y: (x.tolist(), y.tolist())),
        None,
    ),
    "a PyDataset of lists of rows": lambda _: (Items(lambda x, y: (list(x), list(y))), None),
    "a PyDataset of a list of one input": lambda _: (Items(lambda x, y: ([x], y), 8), None),
}


def one_call(network, x, y, **options):
    options = {"predictor": "draw", "epochs": 1, "verbose": False, **options}
    return kpb.fit_and_certify(network, x, y, "untrained", **options)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_certificate_of_the_arrays(form, tmp_path):
    network, (x, y) = mlp(), FORMS[form](tmp_path)
    assert kpb.holdout_bound(network, x, y) == kpb.holdout_bound(network, X, Y)
    with pytest.raises(kpb.CertificationError, match="120 of the 120 rows"):
        kpb.holdout_bound(network, X, Y, trained_on=(x, y))
    classifier = kpb.SelectiveClassifier(network)
    np.testing.assert_array_equal(classifier.predict(x).classes, np.argmax(network(X), 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "prior_fraction"),
    [
        ("CSR", 0.5),
        ("CSR", 0),
        ("Dataset.load", 0.5),
        ("a PyDataset of lists of rows", 0.5),
        ("a PyDataset of lists of numbers", 0),
    ],
)
def test_fit_and_certify_takes_them(form, prior_fraction, tmp_path):
    x, y = FORMS[form](tmp_path)
    model, certificate = one_call(mlp(), x, y, prior_fraction=prior_fraction)
    assert certificate.n == 120 * (1 - prior_fraction)
    assert (model.kl() > 0) == (prior_fraction == 0)
    assert kpb.verify(certificate, model, x, y)


@pytest.mark.parametrize(
    "form", ["CSR", "fixed batches from a generator", "Dataset.load", "buckets"]
)
def test_split_takes_them_without_a_model(form, tmp_path):
    first, second = kpb.split(*FORMS[form](tmp_path), prior_fraction=0.25)
    assert kpb.holdout_bound(mlp(), *second, trained_on=first).n == 90


def test_single_sequences_from_a_generator_are_not_taken_for_batches():
    network = keras.Sequential([keras.Input((40, 4)), layers.Dense(3)])
    assert kpb.holdout_bound(network, fixed_batches()).n == 3
    signature = tf.TensorSpec((None, 4)), tf.TensorSpec((None,), "int64")
    parts = list(zip(np.split(X, [30, 70]), np.split(Y, [30, 70]), strict=True))
    varying = tf.data.Dataset.from_generator(lambda: parts, output_signature=signature)
    network = keras.Sequential([keras.Input((None, 4)), layers.Dense(3)])
    assert kpb.holdout_bound(network, varying).n == 3


@pytest.mark.backend
@pytest.mark.slow
def test_a_pydataset_of_two_inputs():
    inputs = [keras.Input((2,)), keras.Input((2,))]
    network = keras.Model(inputs, layers.Dense(3)(layers.Concatenate()(inputs)))
    rows = Items(lambda x, y: [[x[:, :2], x[:, 2:]], y], size=2)
    assert kpb.holdout_bound(network, rows) == kpb.holdout_bound(network, (X[:, :2], X[:, 2:]), Y)
    assert one_call(network, rows, None, prior_fraction=0)[1].n == 120


def table():
    return pd.DataFrame(
        {
            "row": np.arange(120),
            "site": pd.Categorical(np.array(["north", "south", "east"])[Y]),
            "visits": pd.array(np.arange(120) % 7, "Int64"),
            "age": X[:, 0] + np.arange(120) / 1000,
        }
    )


def table_network(as_dict=True):
    inputs = {
        "age": keras.Input((1,), name="age"),
        "visits": keras.Input((1,), name="visits"),
        "site": keras.Input((1,), dtype="string", name="site"),
    }
    sites = layers.StringLookup(vocabulary=["north", "south", "east"], output_mode="one_hot")
    features = layers.Concatenate()([inputs["age"], inputs["visits"], sites(inputs["site"])])
    return keras.Model(inputs if as_dict else [*inputs.values()], layers.Dense(3)(features))


@pytest.mark.backend
@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("as_dict", [True, False])
def test_a_table_of_text_and_numbers(as_dict):
    network, rows = table_network(as_dict), table()
    model, certificate = one_call(network, rows, pd.Series(Y), epochs=150)
    assert certificate.empirical_risk < 0.2
    assert kpb.verify(certificate, model, rows[rows.columns[::-1]], Y)
    x, y = kpb.split(rows, Y, certificate.terms["prior_fraction"])[1]
    tensors = {name: tf.constant(np.asarray(x[name])) for name in ("age", "visits", "site")}
    outputs = kpb.export(model, certificate).predict(tensors, verbose=0)
    assert np.mean(outputs.argmax(1) != y) == pytest.approx(certificate.empirical_risk)


@pytest.mark.backend
@pytest.mark.slow
@tensorflow_only
def test_fit_evaluate_and_predict_take_a_table_or_a_dict_with_text():
    model, rows = compiled(untrained(table_network()), 120), table()
    as_arrays = {name: np.array(rows[name].tolist()) for name in rows}
    history = model.fit(rows, Y, validation_data=(as_arrays, Y), verbose=0).history
    assert np.isfinite(history["val_loss"]).all()
    np.testing.assert_array_equal(
        model.predict(rows, verbose=0), model.predict(as_arrays, verbose=0)
    )
    assert certify(model, rows, Y) == certify(model, as_arrays, Y)


@tensorflow_only
def test_a_column_that_the_model_ignores_does_not_make_copies_count():
    copies = pd.concat([table()] * 2).assign(row=np.arange(240))
    assert kpb.holdout_bound(table_network(), copies, np.tile(Y, 2)).n == 120


@tensorflow_only
@pytest.mark.parametrize(
    ("network", "change", "message"),
    [
        (mlp, lambda rows: rows, "text in 'site' beside numbers"),
        (
            table_network,
            lambda rows: rows.drop(columns="age"),
            "inputs 'age', and the table has no",
        ),
        (table_network, lambda rows: rows.assign(site=[None, "a"] * 60), r"x\['site'\].*missing"),
    ],
)
def test_a_table_that_does_not_fit(network, change, message):
    with pytest.raises(ValueError, match=message):
        kpb.holdout_bound(network(), change(table()), Y)


def with_blanks(column=1):
    x = X.copy()
    x[5::9, column] = np.nan
    return x


def filling(fill=ops.nan_to_num):
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(3)(fill(inputs)))


@pytest.mark.slow
def test_blanks_that_the_model_fills_in():
    model, certificate = one_call(filling(), with_blanks(), Y)
    x, y = kpb.split(with_blanks(), Y, certificate.terms["prior_fraction"])[1]
    outputs = kpb.export(model, certificate).predict(x, verbose=0)
    assert np.mean(outputs.argmax(1) != y) == pytest.approx(certificate.empirical_risk)
    assert np.isfinite(kpb.sample_predictions(model, x, 1)).all()
    assert kpb.SelectiveClassifier(model, draws=1).predict(x).risk.max() < 1


def test_a_blank_of_either_sign_is_the_same_input():
    x = with_blanks()[5::9]
    with pytest.raises(kpb.CertificationError, match="Only 0 of the 13 rows are left"):
        kpb.holdout_bound(
            filling(), np.where(np.isnan(x), -np.nan, x), Y[:13], trained_on=(x, Y[:13])
        )


def test_blanks_that_the_model_does_not_fill_in():
    one_column = filling(lambda x: ops.concatenate([ops.nan_to_num(x[:, :2]), x[:, 2:]], 1))
    assert kpb.holdout_bound(one_column, with_blanks(1), Y).n == 120
    swallowing = mlp(layers.Dense(4), layers.Lambda(ops.nan_to_num))
    for network in (one_column, swallowing):
        with pytest.raises(ValueError, match="does not fill in, first in row 5"):
            kpb.holdout_bound(network, with_blanks(3), Y)
