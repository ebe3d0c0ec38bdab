"""A model notes the rows of every fit, and takes the fingerprints of the same ones only once."""

import keras
import numpy as np
import pytest
from support import compiled, mlp, untrained
from support_numpy import blobs

from keras_pacbayes.data.sources import open_source
from keras_pacbayes.models.fitting import Trainer


def test_rows_that_were_changed_in_place_are_noted_too():
    x, y = blobs(32)
    model = compiled(untrained(mlp()), 32)
    noted = []
    for change in (0, 0, 1):
        x[-1] += change
        model.fit(x, y, verbose=0)
        noted.append(model.record.used_rows.rows)
    assert noted == [32, 32, 33]


def test_labels_are_checked_again_for_another_loss():
    x, y = blobs(32)
    model = untrained(mlp())
    model.compile("adam", lambda y, outputs: keras.ops.mean(outputs))
    model.fit(x, y + 50, verbose=0)
    with pytest.raises(ValueError, match="class"):
        compiled(model, 32).fit(x, y + 50, verbose=0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((np.ones((2, 1), "f4"), [0, 1]), (np.ones((2, 1), "f4"), [1, 1])),
        ((np.ones((2, 1), "f4"), [0, 1]), (np.ones((2, 1), "f4").view("i4"), [0, 1])),
        ((np.array(["a", "b"], object), [0, 1]), (np.array(["a", "c"], object), [0, 1])),
    ],
)
def test_only_the_same_arrays_share_a_footprint(first, second):
    footprint_of = Trainer.of(untrained())._footprint_of
    footprint = footprint_of(open_source(*first))
    assert footprint_of(open_source(*second)) is not footprint
    assert footprint_of(open_source(*first)) is footprint
