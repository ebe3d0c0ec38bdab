"""From a CSV file's columns to a model's inputs, labels and slices."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import some
from keras_pacbayes.cli.data import Data, Wanted, one_or_all, unused_caution
from keras_pacbayes.cli.tables import CsvFile, as_name
from keras_pacbayes.models.any_model import form_of, network_of
from keras_pacbayes.models.artefacts.stored import StoredPredictions
from keras_pacbayes.models.artefacts.tflite import TFLiteFile
from keras_pacbayes.network import tasks
from keras_pacbayes.network.adapting.adapted import base_of


def read_rows(path: Path, model: keras.Model, wanted: Wanted) -> Data:
    _check_one_column_each(path, model)
    table = CsvFile(path)
    labels, groups = _label_columns(table, wanted), _group_column(table, wanted)
    others = [name for name in table.columns if name not in (*labels, groups)]
    inputs = wanted.x or _input_columns(table, model, others, wanted.slices)
    if leaked := [name for name in inputs if name in labels]:
        raise ValueError(f"The column {leaked[0]!r} cannot be both an input and the label.")
    return _data(table, _inputs(table, model, inputs), wanted, inputs)


def read_predictions(
    path: Path, columns: Sequence[str], baseline: str | None, wanted: Wanted
) -> tuple[StoredPredictions, StoredPredictions | None, Data]:
    """The model's predictions, the baseline's, and the rest."""
    table = CsvFile(path)
    if both := {*columns, baseline} & {*_label_columns(table, wanted)}:
        raise ValueError(f"The column {both.pop()!r} cannot be both a prediction and the label.")
    model = StoredPredictions(_values(table, columns, "--predictions", wanted.class_names))
    old = None
    if baseline is not None:
        old = StoredPredictions(_values(table, [baseline], "--baseline", wanted.class_names))
    return model, old, _data(table, model.row_numbers(), wanted, [*columns, baseline])


def _check_one_column_each(path: Path, model: keras.Model) -> None:
    form = form_of(model)
    widest = max((math.prod(filter(None, shape)) for shape in form.row_shapes), default=1)
    if form.names and not form.preprocessing and widest > 1:
        raise ValueError(
            f"One of the model's named inputs takes {widest} values, and a column of {path} has "
            f"one. Save the rows as .npz, with the arrays {some(form.names)}."
        )


def _data(table: CsvFile, x: Any, wanted: Wanted, used: Sequence[str | None]) -> Data:
    labels, groups = _label_columns(table, wanted), _group_column(table, wanted)
    y, slices = None, {}
    if wanted.needs_labels:
        y = one_or_all([_values(table, [name], "--y", wanted.class_names)[:, 0] for name in labels])
        for name in wanted.slices:
            slices[name] = table.names(name, "--slice")
    cautions = unused_caution(
        table.path.name, table.columns, [*used, *labels, groups, *wanted.slices]
    )
    cautions += table.cautions()
    ids = table.filled(groups, "--groups") if groups else None
    return Data(x, y, ids, slices, wanted.class_names, cautions)


def _label_columns(table: CsvFile, wanted: Wanted) -> Sequence[str]:
    return wanted.y or ["y" if "y" in table.columns and "label" not in table.columns else "label"]


def _group_column(table: CsvFile, wanted: Wanted) -> str | None:
    return wanted.groups or ("groups" if "groups" in table.columns else None)


def _values(table: CsvFile, names: Sequence[str], flag: str, classes: Sequence[str]) -> np.ndarray:
    """Labels or predictions, with a column for each name. Whole numbers become integers."""
    texts = np.stack([table.filled(name, flag) for name in names], axis=1)
    if len(names) == 1 and (
        {*texts.flat} <= {*map(as_name, classes)} or not table.holds_numbers(names[0], flag)
    ):
        return texts
    numbers = np.stack([table.numbers(name, flag) for name in names], axis=1)
    is_whole = np.all(np.abs(numbers) < 2**53) and np.all(numbers == np.round(numbers))
    return numbers.astype(np.int64) if is_whole else numbers


def _input_columns(
    table: CsvFile, model: keras.Model, columns: list[str], slices: Sequence[str]
) -> Sequence[str]:
    """Those that the model names, or else all, with or without the slices, if they fit it."""
    form = form_of(model)
    if form.names and not form.preprocessing:
        return form.names
    row_shape = form.row_shapes[0] if len(form.row_shapes) == 1 else (None,)
    width = (
        1
        if form.preprocessing
        else None
        if None in row_shape
        else math.prod(filter(None, row_shape))
    )
    for found in (columns, [name for name in columns if name not in slices]):
        if width in (None, len(found)) and "" not in found:
            return found
    raise ValueError(
        f"The model takes {width or 'some'} columns, and beside the label {table.path} has "
        f"{len(columns)}: {some(columns, 12)}. Name its inputs in order, each with --x."
    )


def _inputs(table: CsvFile, model: keras.Model, names: Sequence[str]) -> Any:
    takes_text, form = _takes_text(model), form_of(model)

    def column(name: str) -> np.ndarray:
        is_text = takes_text.get(name, takes_text.get(None))
        if is_text or (is_text is None and not table.holds_numbers(name, "--x")):
            return table.text(name, "--x")
        return table.numbers(name, "--x")

    columns = {name: column(name) for name in names}
    if form.names and not form.preprocessing:
        return columns
    if len(columns) == 1 and (form.preprocessing or form.row_shapes == ((),)):
        return columns[names[0]]
    return pd.DataFrame(columns)  # So that the certificate records the columns' order.


def _takes_text(model: keras.Model) -> dict[str | None, bool]:
    """By input name, or under None for all columns. Empty if the model does not say."""
    found: dict[str | None, bool]
    if isinstance(model, TFLiteFile):
        found = {name: dtype.kind == "S" for name, dtype in model.input_dtypes().items()}
    elif tasks.preprocessor_of(network_of(model)) is not None:
        return {None: True}
    else:
        inputs = keras_private.graph_inputs(base_of(network_of(model)))
        if inputs is None:
            return {}
        named = (
            inputs if isinstance(inputs, dict) else {t.name: t for t in keras.tree.flatten(inputs)}
        )
        found = {name: tensor.dtype == "string" for name, tensor in named.items()}
    return {None: next(iter(found.values()))} if len(found) == 1 else found
