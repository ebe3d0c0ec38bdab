import collections

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import certify, mlp, move_posterior, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.data import nests, sources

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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": dataset()}, "`y` must be None"),
        ({"x": dataset().map(lambda x, y: {"x": x, "y": y}), "y": None}, "as_supervised=True"),
        ({"x": dataset().map(lambda x, y: (x, y, 1.0)), "y": None}, "three items"),
        ({"x": dataset().shuffle(90), "y": None, "groups": Y}, "order changes"),
    ],
)
def test_bad_datasets(options, message):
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


def test_nests_are_walked_as_keras_walks_them():
    pair = collections.namedtuple("Pair", "z a")
    nest = {"b": pair(1, [2, None]), "a": collections.OrderedDict(y=3, x=(4, {"d": 5, "c": 6}))}
    assert nests.flatten(nest) == keras.tree.flatten(nest)
    assert nests.map_structure(str, nest) == keras.tree.map_structure(str, nest)
    assert nests.pack_sequence_as(nest, range(7)) == keras.tree.pack_sequence_as(nest, range(7))
    for other in ([1, [2]], [1], (1, 2)):
        with pytest.raises(ValueError, match=r"structure|mismatch|Expected"):
            nests.map_structure(max, [1, 2], other)
