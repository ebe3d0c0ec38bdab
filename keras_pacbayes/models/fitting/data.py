"""Looking at the data before `fit` starts."""

from collections.abc import Callable
from typing import Any

import keras

from keras_pacbayes.data.blanks import without_blanks
from keras_pacbayes.data.census import LabelReader
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Source, is_dataset, open_source
from keras_pacbayes.network.feeding import for_keras, peek
from keras_pacbayes.network.inputs import check_values
from keras_pacbayes.network.task_feeding import parts_of, preprocess_arguments

SAMPLE_ROWS = 64


def feed_fit_arguments(given: dict[str, Any], form: InputForm) -> list[tuple[Any, Any]]:
    """Puts the inputs among `fit`'s arguments in a form that Keras takes.

    Returns the training and validation sets as the user gave them.
    """
    sets = [(given.get("x"), given.get("y"))]
    validation = given.get("validation_data")
    if form.preprocessing:
        preprocess_arguments(given, form, trains=True)
        return sets if validation is None else [*sets, parts_of(validation)[:2]]
    given["x"] = for_keras(given.get("x"), form)
    if isinstance(validation, list | tuple) and len(validation) > 1:
        sets.append((validation[0], validation[1]))
        given["validation_data"] = (for_keras(validation[0], form), *validation[1:])
    elif validation is not None:
        sets.append((validation, None))
        given["validation_data"] = for_keras(validation, form)
    return sets


def inspect_training_data(
    network: keras.Model,
    form: InputForm,
    x: Any,
    y: Any,
    label_check: Callable[[Batch], LabelReader] | None,
) -> Source | None:
    """Checks arrays in full and a dataset's first batch. Returns the rows of arrays only.

    A training dataset may be endless, augmented or costly to read, so it is not counted.
    """
    if is_dataset(x):
        sample = peek(x, form)
        if sample is not None and label_check:
            check_labels = label_check(without_blanks(sample.take(slice(SAMPLE_ROWS))))
            check_values(network, sample)
            check_labels(sample.y)
        return None
    if (y is None and not form.is_language_model) or not hasattr(x, "__len__"):
        if label_check and hasattr(x, "__len__"):
            open_source(x, y)  # Raises, naming the missing labels.
        return None
    source = open_source(x, y, form)
    check = label_check(without_blanks(source.trial_rows(SAMPLE_ROWS))) if label_check else None
    first_row = 0
    for batch in source.pieces():
        check_values(network, batch, first_row)
        if check and batch.y is not None:
            check(batch.y)
        first_row += batch.size
    return source
