"""What a network takes, and whether given rows suit it."""

import contextlib

import keras
import numpy as np

from keras_pacbayes._text import first_cause
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import backend, graph, keras_private, tasks
from keras_pacbayes.backend.adapters import base_of
from keras_pacbayes.backend.reference import Result, run_with
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.data.arrays import Batch, check_labels, rows_with_blanks
from keras_pacbayes.data.forms import InputForm, RowShape

_MOST_BLANK_ROWS = 16


def input_form(network: keras.Model, with_preprocessor: bool = True) -> InputForm:
    base = base_of(network)
    names: tuple[str, ...] = ()
    shapes: list[RowShape] = []
    if (inputs := keras_private.graph_inputs(base)) is not None:
        leaves = keras.tree.flatten(inputs)
        names = tuple(each.name for each in leaves) if len(leaves) > 1 else ()
        shapes = [each.shape for each in leaves]
        dtypes = [each.dtype for each in leaves]
    else:
        if (inputs := keras_private.input_shapes(base)) is not None:
            keras.tree.map_shape_structure(shapes.append, inputs)
        dtypes = [layer.input_dtype for layer in graph.layers_in(base)]
    if isinstance(inputs, dict):
        names = tuple(inputs)
    preprocessing = tasks.preprocessing_of(network, names, with_preprocessor)
    if preprocessing and preprocessing.has_preprocessor and len(names) > 1:
        shapes = []  # Tokens say nothing of the texts' shape.
    row_shapes = tuple(tuple(shape[1:]) for shape in shapes)
    tokenizer, doubles = tasks.tokenizer_of(network, preprocessing), "float64" in dtypes
    return InputForm(names, row_shapes, preprocessing, takes_doubles=doubles, tokenizer=tokenizer)


def check_inputs(network: keras.Model, sample: Nest, argument: str) -> Result:
    try:
        return run_with(network, [], to_tensors(sample))
    except Exception as error:  # Each back end and layer has its own type for a bad shape.
        shapes = keras.tree.map_structure(lambda leaf: str(leaf.shape[1:]), sample)
        raise ValueError(
            f"The model cannot run on `{argument}`, whose rows have shape {shapes}: "
            f"{first_cause(error)} Pass the rows in the form that the model takes: batch a "
            "dataset, and give one row as `row[None]`."
        ) from error


def takes_other_lengths(network: keras.Model, rows: Nest, axis: int) -> bool:
    """Whether it runs when the inputs that are longest along `axis` are twice as long."""
    leaves = keras.tree.flatten(rows)
    longest = max((leaf.shape[axis : axis + 1] for leaf in leaves), default=())

    def longer(leaf: np.ndarray) -> np.ndarray:
        is_longest = longest and leaf.shape[axis : axis + 1] == longest
        return np.concatenate([leaf, leaf], axis) if is_longest else leaf

    with contextlib.suppress(Exception):  # Each back end has its own type for a bad shape.
        run_with(network, [], to_tensors(keras.tree.map_structure(longer, rows)))
        return bool(longest)
    return False


def check_values(network: keras.Model, rows: Batch, first_row: int = 0) -> None:
    """Refuses NaN and infinity in the labels, and in the inputs unless the network fills them."""
    check_labels(rows, first_row)
    blanks = rows_with_blanks(rows.x)[:_MOST_BLANK_ROWS]
    if not blanks or _fills_blanks(network, rows.take(blanks).x):
        return
    unfilled = (row for row in blanks if not _fills_blanks(network, rows.take([row]).x))
    raise ValueError(
        f"`x` holds NaN or infinity that the model does not fill in, first in row "
        f"{first_row + next(unfilled, blanks[0])}. Fill it in, in the rows or in the model's first "
        "layer, or drop such rows by a rule that does not look at the model's errors."
    )


def _fills_blanks(network: keras.Model, inputs: Nest) -> bool:
    """Finite outputs are not enough: some hardware turns NaN into 0 in a ReLU, and some not."""
    checked: list[Nest] = []
    weighted = [
        layer
        for layer in graph.layers_in(network)
        if keras_private.is_stock(layer) and keras_private.own_parameters(layer)
    ]
    watched = keras_private.watching(weighted, lambda _, x: checked.append(x))
    # A layer may also refuse the blanks, in whichever way its back end says so.
    with contextlib.suppress(Exception), watched:
        checked.append(run_with(network, [], to_tensors(inputs)).outputs)
        tensors = filter(backend.is_concrete, keras.tree.flatten(checked))
        floats = (each for each in tensors if keras.backend.is_float_dtype(each.dtype))
        return all(np.isfinite(as_array(each, np.float32)).all() for each in floats)
    return False
