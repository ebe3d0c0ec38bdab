"""Whether a Task's preprocessor is one fixed function of a row."""

import functools

import keras
import numpy as np

from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.sources import Source
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.assumptions import is_preprocessed
from keras_pacbayes.models.hub.preprocessor_digest import digest_for, preprocessor_digest
from keras_pacbayes.network import tasks
from keras_pacbayes.network.copying import copy_of_layer
from keras_pacbayes.network.preprocessing import GraphPreprocessing

# Rounding may follow the batch's shape. This is a share of the largest value.
_TOLERANCE = 1e-4


def preprocessor_problems(network: keras.Model, rows: Rows) -> list[str]:
    if not is_preprocessed(rows):
        return []
    raw = rows.census.probes[0].take(slice(TRIAL_ROWS))
    together = rows.source.prepare(raw)
    if _differ(together, rows.source.prepare(raw)):
        return [
            "The Task's preprocessor is random, in `predict` too. Move the augmentation into the "
            "training data, and keep only its fixed steps."
        ]
    alone = (rows.source.prepare(raw.take([row])) for row in range(raw.size))
    if any(_differ(together.take([row]), each) for row, each in enumerate(alone)):
        return [
            "What the Task's preprocessor makes of a row depends on the rest of its batch, so "
            "examples are not scored independently. Give it a fixed length and fixed statistics."
        ]
    if _changes_when_saved(network, rows):
        return [
            "The Task's preprocessor computes something else once it is saved or exported. A "
            "setting was assigned after it was built, or is missing from its `get_config`. Make a "
            "new preprocessor, and give all settings to its constructor."
        ]
    return []


def _changes_when_saved(network: keras.Model, rows: Rows) -> bool:
    if (copy := copy_of_layer(tasks.preprocessor_of(network))) is None:
        return False  # Then `export` refuses, and only the Task itself can be run.
    if digest_for(copy, network) != preprocessor_digest(network):
        return True
    copied = GraphPreprocessing(functools.partial(tasks.run_preprocessor, copy), (), None)
    return _differ(rows.probes[0], Batch(*copied(rows.census.probes[0].x, None)))


def preprocessor_provisos(rows: Rows) -> tuple[str, ...]:
    """Tokens that the user made may not be those that the Task's own preprocessor would."""
    preprocessing = rows.source.form.preprocessing
    if preprocessing is None or is_preprocessed(rows):
        return ()
    if preprocessing.is_language_model:
        return ("new rows are tokenized, labelled and masked exactly as these were",)
    return ("new rows are tokenized exactly as these were",)


def reject_attack(source: Source) -> None:
    preprocessing = source.form.preprocessing
    if preprocessing and preprocessing.runs_on(source.first_rows(1).x):
        raise CertificationError(
            "An attack moves the network's inputs, and so would not be one on the rows that the "
            "Task's preprocessor takes. Make the Task with `preprocessor=None`, and attack the "
            "preprocessed rows."
        )


def _differ(first: Batch, second: Batch) -> bool:
    def differ(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f":
            return not np.array_equal(a, b)
        allowed = _TOLERANCE * np.nan_to_num(np.abs(a)).max(initial=0)
        return not np.allclose(a, b, rtol=0, atol=allowed, equal_nan=True)

    return any(map(differ, keras.tree.flatten(first.x), keras.tree.flatten(second.x)))
