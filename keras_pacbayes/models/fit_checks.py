"""Looking at the data before `fit` starts."""

from collections.abc import Callable
from typing import Any

from keras_pacbayes.data.arrays import Batch, reject_non_finite
from keras_pacbayes.data.census import take_census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.sources import is_dataset, open_source, peek

SAMPLE_ROWS = 64


def inspect_training_data(
    x: Any, y: Any, label_check: Callable[[Batch], Callable[[Batch], object]] | None
) -> Footprint | None:
    """Checks arrays in full and a dataset's first batch. Returns the rows of arrays only.

    A training dataset may be endless, augmented or costly to read, so it is not counted.
    """
    if is_dataset(x):
        sample = peek(x)
        if sample is not None and label_check:
            reject_non_finite(sample.x, "x")
            label_check(sample.take(slice(SAMPLE_ROWS)))(sample)
        return None
    if y is None or not hasattr(x, "__len__"):
        if label_check and hasattr(x, "__len__"):
            open_source(x, y)  # Raises, naming the missing labels.
        return None
    source = open_source(x, y)
    sample = source.first_rows(SAMPLE_ROWS)
    reject_non_finite(sample.x, "x")
    check = label_check(sample) if label_check else None

    def read_labels(batch: Batch) -> None:
        if check:
            check(batch)

    return Footprint.of(take_census(source, read_labels=read_labels))
