"""Large arrays of normal numbers take a faster path on each back end."""

import keras
import numpy as np
import pytest
from scipy import stats

from keras_pacbayes.backend import backend

pytestmark = pytest.mark.backend

LARGE = (7, 3001)


def key(seed):
    return backend.new_key(np.random.default_rng(seed))


def test_they_are_standard_normal_and_differ_by_key():
    first, second = (np.ravel(backend.normal(key(seed), LARGE)) for seed in (0, 1))
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 3 / np.sqrt(first.size)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="compares with JAX's generator")
@pytest.mark.parametrize("words", [(0, 0), (5, 77), (2**32 - 1, 2**32 - 9)])
def test_they_are_those_of_jax(words):
    import jax

    words = np.array(words, np.uint32)
    with jax.threefry_partitionable(True):
        expected = jax.random.normal(words, LARGE)
    np.testing.assert_allclose(backend.normal(words, LARGE), expected, atol=1e-6)
