import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import blobs, certify, mlp, move_posterior, untrained

import keras_pacbayes as kpb
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.reading import sources

X, Y = blobs(90, classes=2)


class Sequence(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return X[13 * index : 13 * (index + 1)], Y[13 * index : 13 * (index + 1)]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y))


FORMS = {
    "float64": lambda: (X.astype("float64"), Y.astype("float64")),
    "bool": lambda: (X, Y.astype(bool)),
    "column": lambda: (X, Y[:, None]),
    "one-hot": lambda: (X, np.eye(2)[Y]),
    "one-hot bool": lambda: (X, np.eye(2, dtype=bool)[Y]),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "list of rows": lambda: (list(X), list(Y)),
    "pandas": lambda: (pd.DataFrame(X, index=-np.arange(90)), pd.Series(Y, -np.arange(90))),
    "nullable pandas": lambda: (pd.DataFrame(X).astype("Float64"), pd.Series(Y, dtype="Int64")),
    "tensors": lambda: (tf.constant(X), tf.constant(Y)),
    "dataset": lambda: (dataset(), None),
    "shuffled batches": lambda: (dataset().shuffle(90).batch(7).prefetch(1), None),
    "PyDataset": lambda: (Sequence(), None),
}


@pytest.fixture(scope="module", params=[1, 2])
def reference(request):
    keras.utils.set_random_seed(0)
    model = move_posterior(untrained(mlp(classes=request.param)))
    return model, certify(model, X, Y, seed=3)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_certificate(reference, form):
    model, expected = reference
    assert certify(model, *FORMS[form](), seed=3) == expected


def inputs_of(part):
    x = part[0]
    if isinstance(x, tf.data.Dataset):
        x = np.concatenate([batch for batch, _ in x.as_numpy_iterator()])
    return {tuple(row) for row in np.asarray(x, "float32")}


@pytest.mark.parametrize("form", ["lists", "pandas", "dataset", "shuffled batches", "PyDataset"])
def test_split_of_every_form_feeds_the_rest_of_the_library(form):
    first, second = kpb.split(*FORMS[form](), prior_fraction=0.7, seed=1)
    assert (len(inputs_of(first)), len(inputs_of(second))) == (63, 27)
    assert len(inputs_of(first) | inputs_of(second)) == 90
    model = kpb.make_stochastic(mlp(), prior_data=first)
    assert certify(model, *second).n == 27
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        kpb.audit(model, *FORMS[form]())


def test_split_is_seeded_label_blind_and_keeps_rows_with_their_labels():
    (x0, y0), (x1, y1) = kpb.split(X, np.arange(90), 0.5, seed=4)
    np.testing.assert_array_equal(x0, X[y0])
    np.testing.assert_array_equal(x1, X[y1])
    np.testing.assert_array_equal(kpb.split(X, Y, 0.5, seed=4)[0][0], x0)
    assert not np.array_equal(kpb.split(X, Y, 0.5, seed=5)[0][0], x0)


def test_split_keeps_containers():
    x = {"table": pd.DataFrame(X), "ids": np.arange(90)}
    (x0, y0), _ = kpb.split(x, (pd.Series(Y), Y))
    assert list(x0["table"].index) == list(x0["ids"]) == list(y0[0].index)


def test_split_keeps_groups_whole_and_joins_those_that_share_an_input():
    groups, x = np.array([f"patient {i // 3}" for i in range(90)]), X.copy()
    x[3] = x[0]
    for seed in range(10):
        (_, _, first), (_, _, second) = kpb.split(x, Y, 0.5, seed, groups, duplicates="copies")
        assert not set(first) & set(second)
        assert ("patient 0" in first) == ("patient 1" in first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_fraction": 1}, "`prior_fraction` must be"),
        ({"prior_fraction": 0.001}, "leaves one side empty"),
        ({"y": Y[1:]}, "numbers of rows differ"),
        ({"groups": [None] * 90}, "none may be missing"),
        ({"groups": np.full(90, np.nan)}, "none may be missing"),
        ({"x": (row for row in X)}, "generator cannot be read twice"),
        ({"x": [[1, 2]] * 89 + [[1]]}, "differ in shape"),
        ({"x": dataset()}, "`y` must be None"),
        ({"x": dataset().map(lambda x, y: {"x": x, "y": y}), "y": None}, "as_supervised=True"),
        ({"x": dataset().map(lambda x, y: (x, y, 1.0)), "y": None}, "three items"),
        ({"x": dataset().shuffle(90), "y": None, "groups": Y}, "order changes"),
    ],
)
def test_bad_data(options, message):
    with pytest.raises(ValueError, match=message):
        kpb.split(**{"x": X, "y": Y, **options})


def test_tensorflow_datasets(tmp_path, reference):
    import tensorflow_datasets as tfds

    features = tfds.features.FeaturesDict(
        {
            "x": tfds.features.Tensor(shape=(4,), dtype=np.float32),
            "y": tfds.features.ClassLabel(num_classes=2),
        }
    )
    rows = [(i, {"x": X[i], "y": Y[i]}) for i in range(90)]
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "blobs", "1.0.0", features, {"train": rows}, data_dir=tmp_path
    )
    loaded = builder.as_dataset("train", shuffle_files=True).map(lambda row: (row["x"], row["y"]))
    assert certify(reference[0], loaded, seed=3) == reference[1]


def test_rows_stream_in_chunks_and_each_counts_once(monkeypatch):
    monkeypatch.setattr(sources, "_CHUNK_BYTES", 16 * 20)
    model = untrained(mlp(classes=2), prior_scale=1e-7, distribution="laplace")
    certificate = certify(model, dataset().shuffle(90).batch(8), passes=3)
    assert certificate.empirical_risk == pytest.approx(np.mean(np.argmax(model(X), -1) != Y))


def test_sequences_of_varying_length():
    pooled = keras.layers.GlobalAveragePooling1D()
    network = keras.Sequential([keras.Input((None, 1)), keras.layers.Conv1D(2, 1), pooled])
    model = untrained(network, prior_scale=1e-7)
    parts = [(X[30 * i : 30 * (i + 1), : i + 2, None], Y[30 * i : 30 * (i + 1)]) for i in range(3)]
    signature = (tf.TensorSpec((None, None, 1)), tf.TensorSpec((None,), tf.int64))
    certificate = certify(
        model, tf.data.Dataset.from_generator(lambda: parts, output_signature=signature)
    )
    errors = [np.argmax(network(x), -1) != y for x, y in parts]
    assert certificate.empirical_risk == pytest.approx(np.mean(errors))


def test_fingerprints_are_the_stored_format():
    import hashlib

    expected = hashlib.sha256(np.array([1, 2.5], "<f4").tobytes()).digest()[:8]
    for row in (np.array([[1, 2.5]]), np.array([[[1], [2.5], [-0.0]]], "float16")):
        assert fingerprints.of_rows(row).astype("<u8").tobytes() == expected


def test_large_ids_stay_distinct():
    assert len(set(fingerprints.of_rows(np.array([[2**40], [2**40 + 1]])))) == 2
