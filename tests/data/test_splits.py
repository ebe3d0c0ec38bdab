"""Splits and fingerprints of rows in memory."""

import hashlib
import random

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support_numpy import blobs, run_python

import keras_pacbayes as kpb
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.census import effective_counts, largest_shift

X, Y = blobs(90, classes=2)
ROWS = 2000


def python_shuffle(seed):
    return np.array(random.Random(seed).sample(range(ROWS), ROWS))


SHUFFLES = {
    "default_rng": lambda seed: np.random.default_rng(seed).permutation(ROWS),
    "its inverse": lambda seed: np.argsort(np.random.default_rng(seed).permutation(ROWS)),
    "sorted uniforms": lambda seed: np.argsort(np.random.default_rng(seed).random(ROWS)),
    "a spawned generator": lambda seed: np.random.default_rng(seed).spawn(1)[0].permutation(ROWS),
    "RandomState": lambda seed: np.random.RandomState(seed).permutation(ROWS),
    "random": python_shuffle,
    "none": lambda seed: np.arange(ROWS),
}


def is_random_half(numbers):
    """Of 0 to ROWS, judged by how many of the first half it holds."""
    return (
        1e-4 < stats.hypergeom.cdf(np.sum(numbers < ROWS // 2), ROWS, *[ROWS // 2] * 2) < 1 - 1e-4
    )


@pytest.mark.parametrize("seed", [0, 1, 42])
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_split_undoes_no_shuffle(shuffle, seed):
    order = SHUFFLES[shuffle](seed)
    assert is_random_half(kpb.split(order[:, None], order, 0.5, seed)[0][1])


def test_version_1_is_the_split_of_the_first_release():
    order = SHUFFLES["default_rng"](7)
    first, _ = kpb.split(order[:, None], order, 0.5, 7, version=1)
    assert sorted(first[1]) == list(range(ROWS // 2))
    with pytest.raises(ValueError, match="`version` must be 1 or 2"):
        kpb.split(order[:, None], order, version=3)


@pytest.mark.parametrize(("version", "rows"), [(1, [0, 2, 4, 7, 9]), (2, [0, 2, 4, 5, 8])])
def test_each_version_is_a_stored_format(version, rows):
    (_, first), _ = kpb.split(np.arange(10)[:, None], np.arange(10), 0.5, 0, version=version)
    assert first.tolist() == rows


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
    ],
)
def test_bad_data(options, message):
    with pytest.raises(ValueError, match=message):
        kpb.split(**{"x": X, "y": Y, **options})


def test_fingerprints_are_the_stored_format():
    expected = hashlib.sha256(np.array([1, 2.5], "<f4").tobytes()).digest()[:8]
    for row in (np.array([[1, 2.5]]), np.array([[[1], [2.5], [-0.0]]], "float16")):
        assert fingerprints.of_rows(row).astype("<u8").tobytes() == expected


def test_large_ids_stay_distinct():
    assert len(set(fingerprints.of_rows(np.array([[2**40], [2**40 + 1]])))) == 2


@pytest.mark.parametrize("group_size", [1, 25])
def test_random_splits_show_no_shift_in_the_labels(group_size):
    generator = np.random.default_rng(0)
    for _ in range(300):
        shares = generator.dirichlet(np.full(generator.choice([2, 10, 300]), 0.5))
        samples = []
        for groups in generator.choice([8, 100, 1000], 2):
            labels = generator.choice(len(shares), groups, p=shares)
            units = np.repeat(np.arange(groups), generator.integers(1, group_size + 1, groups))
            samples.append(effective_counts(labels[units], units))
        assert largest_shift(*samples) is None


def test_arrays_tables_and_losses_need_no_keras():
    code = """
import sys
sys.modules.update(keras=None, tensorflow=None)
import numpy as np, pandas as pd, scipy.sparse, keras_pacbayes as kpb
x = np.eye(8)
for form in (x, x.tolist(), pd.DataFrame(x), scipy.sparse.csr_array(x), {"a": x, "b": x}):
    assert len(kpb.split(form, np.arange(8))[0][1]) == 4
kpb.losses.Unbounded(abs), kpb.chernoff.SecondMoment(4.0)
"""
    run_python(code)
