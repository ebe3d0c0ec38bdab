"""The random numbers that stored files and seeded results rely on."""

import keras
import numpy as np
import pytest

from keras_pacbayes.backend.outputs import made_up_inputs
from keras_pacbayes.models.families import Subspace


def test_the_inputs_of_a_signature_never_change():
    rows = made_up_inputs(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
    assert rows.ravel() == pytest.approx([1.6305921, 1.2670888, 1.0405638, 1.0163624], abs=2e-7)


def test_a_subspace_never_changes():
    (spread,) = Subspace([(2, 3)], 3).spread(np.array([1.0, 2.0, 3.0]), np)
    assert spread.tolist() == [[1, -3, 2], [1, -2, -3]]


def test_numpy_keeps_the_samplers_that_seeds_go_through():
    """It promises this only of its bit generators."""
    generator = np.random.default_rng(0)
    assert generator.integers(2**31, size=2).tolist() == [1826701615, 1367864807]
    assert generator.normal(size=2) == pytest.approx([-0.13210486, 0.64042265])
    assert generator.uniform(-1, 1, 2) == pytest.approx([-0.96694473, 0.62654048])
    assert generator.random(2) == pytest.approx([0.91275558, 0.60663578])
    assert generator.choice(100, 2, replace=False).tolist() == [96, 72]
    assert generator.choice([-1, 1], 4).tolist() == [1, 1, 1, -1]
