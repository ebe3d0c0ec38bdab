"""From a table's columns to a model's inputs, labels and slices."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from keras_pacbayes._text import some
from keras_pacbayes.cli.data import Data, Opened, Wanted, one_or_all
from keras_pacbayes.cli.tables import Table
from keras_pacbayes.data.classes import as_text
from keras_pacbayes.data.columns import is_an_id
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.guarantees.outside import StoredPredictions

_SAVED_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # As pandas calls it.


def read_rows(path: Path, model: Opened, wanted: Wanted) -> Data:
    form = model.form
    named = () if form.preprocessing else form.names
    widest = max((math.prod(filter(None, shape)) for shape in form.row_shapes), default=1)
    if named and widest > 1:
        raise ValueError(
            f"One of the model's named inputs takes {widest} values, and a column of {path} has "
            f"one. Save the rows as .npz, with the arrays {some(named)}."
        )
    table = _open(path, wanted, wanted.x or named)
    inputs = wanted.x or named or _unnamed_inputs(table, model, wanted)
    columns = {name: table.find(name, "--x") for name in inputs}
    if leaked := [name for name in _label_columns(table, wanted) if name in columns.values()]:
        raise ValueError(f"The column {leaked[0]!r} cannot be both an input and the label.")
    data = _data(table, wanted, list(columns.values()))
    x = {name: _input(table, column, model, name) for name, column in columns.items()}
    if named:
        return data._replace(x=x)
    if len(x) == 1 and (form.preprocessing or form.row_shapes == ((),)):
        return data._replace(x=x.popitem()[1])
    return data._replace(x=pd.DataFrame(x))  # So that the certificate records the columns' order.


def read_predictions(
    path: Path, names: Sequence[str] | None, baseline: str | None, wanted: Wanted
) -> tuple[StoredPredictions, StoredPredictions | None, Data]:
    """The model's predictions, the baseline's, and the rest."""
    names = names or ["prediction"]
    table = _open(path, wanted, names)
    labels = _label_columns(table, wanted)
    new = [table.find(name, "--predictions") for name in names]
    old = [] if baseline is None else [table.find(baseline, "--baseline")]
    if both := {*new, *old} & {*labels}:
        raise ValueError(f"The column {both.pop()!r} cannot be both a prediction and the label.")
    data = _data(table, wanted, [*new, *old])
    classes = {*wanted.class_names, *table.text(labels[0])}

    def stored(columns: list[str]) -> StoredPredictions:
        cells = {name: table.values(name, classes) for name in columns}
        return StoredPredictions(pd.DataFrame(cells, dtype=object))

    model = stored(new)
    return model, stored(old) if old else None, data._replace(x=model.row_numbers())


def _open(path: Path, wanted: Wanted, inputs: Sequence[str]) -> Table:
    expected = [*inputs, *(wanted.y or ["label", "y"]), wanted.groups or "groups", *wanted.slices]
    return Table(path, wanted.most_gb, expected)


def _data(table: Table, wanted: Wanted, inputs: Sequence[str]) -> Data:
    """All but the inputs."""
    labels, ignored = _label_columns(table, wanted), table.among(wanted.ignored, "--ignore")
    slices = {name: table.find(name, "--slice") for name in wanted.slices if wanted.needs_labels}
    data = Data(
        slices={name: table.text(column) for name, column in slices.items()},
        class_names=wanted.class_names,
        cautions=table.cautions,
        place=functools.partial(table.row_name, columns=inputs),
    )
    if labels and wanted.takes_labels:
        data = data._replace(y=one_or_all([_labels(table, name, wanted) for name in labels]))
    if groups := _group_column(table, wanted):
        table.refuse_missing(groups)
        data = data._replace(groups=np.fromiter(map(as_text, table.text(groups)), object))
    used = {*inputs, *labels, groups, *ignored}
    spare = {name: table.text(name) for name in table.columns if name not in used}
    return data.with_spare(spare, slices.values(), ignored, wanted.is_certified)


def _labels(table: Table, name: str, wanted: Wanted) -> np.ndarray:
    table.refuse_missing(name, wanted.class_names)
    repeated = [cell for cell, count in Counter(table.text(name)).items() if count > 1]
    return wanted.handed_over(table.values(name, wanted.class_names or repeated))


def _label_columns(table: Table, wanted: Wanted) -> list[str]:
    names = wanted.y or ["y" if table.has("y") and not table.has("label") else "label"]
    return [table.find(name, "--y") for name in names if wanted.needs_labels or table.has(name)]


def _group_column(table: Table, wanted: Wanted) -> str | None:
    has_groups = wanted.groups or table.has("groups")
    return table.find(wanted.groups or "groups", "--groups") if has_groups else None


def _unnamed_inputs(table: Table, model: Opened, wanted: Wanted) -> Sequence[str]:
    """All columns that have no other use, with or without the slices, if they fit the model."""
    labels, ignored = _label_columns(table, wanted), table.among(wanted.ignored, "--ignore")
    taken = {*labels, *ignored, _group_column(table, wanted)}
    columns = [
        name for name in table.columns if name not in taken and not _SAVED_INDEX.fullmatch(name)
    ]
    slices = table.among(wanted.slices, "--slice")
    width, others = _width(model.form), [name for name in columns if name not in slices]
    if width in (None, len(columns)):
        return columns
    # Beside an id, it is likelier that a slice is an input and the id is not.
    if width == len(others) and not any(is_an_id(name, table.text(name)) for name in others):
        return others
    raise ValueError(
        f"The model takes {width} columns, and beside the label {table.path} has {len(columns)}: "
        f"{some(columns, 12)}. Name each input in order with --x, or the others with --ignore."
    )


def _width(form: InputForm) -> int | None:
    if form.preprocessing:
        return 1
    row_shape = form.row_shapes[0] if len(form.row_shapes) == 1 else (None,)
    return None if None in row_shape else math.prod(filter(None, row_shape))


def _input(table: Table, column: str, model: Opened, name: str) -> np.ndarray:
    """Text or numbers, as the model's input takes them. If it does not say, the cells decide."""
    if model.form.preprocessing and model.form.preprocessing.has_preprocessor:
        return table.text(column)
    if len(model.takes_text) == 1:  # All columns go into the one input.
        (name,) = model.takes_text
    is_text = (
        model.takes_text[name] if name in model.takes_text else not table.holds_numbers(column)
    )
    return table.text(column) if is_text else table.numbers(column)
