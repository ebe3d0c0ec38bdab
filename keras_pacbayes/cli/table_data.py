"""From a table's columns to a model's inputs, labels and slices."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_pacbayes._text import some
from keras_pacbayes.cli.data import Data, Opened, Wanted, one_or_all
from keras_pacbayes.cli.tables import Table, is_index
from keras_pacbayes.data.classes import as_text
from keras_pacbayes.data.columns import is_an_id
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.guarantees.outside import StoredPredictions


def read_rows(path: Path, model: Opened, wanted: Wanted) -> Data:
    form = model.form
    _check_one_column_each(path, form)
    named = () if form.preprocessing else form.names
    table = _open(path, wanted, wanted.x or named)
    inputs = wanted.x or named or _unnamed_inputs(table, model, wanted)
    columns = {name: table.find(name, "--x") for name in inputs}
    if leaked := [name for name in _label_columns(table, wanted) if name in columns.values()]:
        raise ValueError(f"The column {leaked[0]!r} cannot be both an input and the label.")
    data = _data(table, wanted, list(columns.values()))
    return data._replace(x=_inputs(table, model, columns))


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


def _check_one_column_each(path: Path, form: InputForm) -> None:
    widest = max((math.prod(filter(None, shape)) for shape in form.row_shapes), default=1)
    if form.names and not form.preprocessing and widest > 1:
        raise ValueError(
            f"One of the model's named inputs takes {widest} values, and a column of {path} has "
            f"one. Save the rows as .npz, with the arrays {some(form.names)}."
        )


def _data(table: Table, wanted: Wanted, inputs: Sequence[str]) -> Data:
    """All but the inputs."""
    labels, ignored = _label_columns(table, wanted), _ignored_columns(table, wanted)
    slices = {name: table.find(name, "--slice") for name in wanted.slices if wanted.needs_labels}
    data = Data(
        slices={name: table.text(column) for name, column in slices.items()},
        class_names=wanted.class_names,
        cautions=table.cautions(),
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


def _ignored_columns(table: Table, wanted: Wanted) -> list[str]:
    return [table.find(name, "--ignore") for name in wanted.ignored if table.has(name)]


def _unnamed_inputs(table: Table, model: Opened, wanted: Wanted) -> Sequence[str]:
    """All columns that have no other use, with or without the slices, if they fit the model."""
    taken = {*_label_columns(table, wanted), *_ignored_columns(table, wanted)}
    taken.add(_group_column(table, wanted) or "")
    columns = [name for name in table.columns if name not in taken and not is_index(name)]
    slices = [table.find(name, "--slice") for name in wanted.slices if table.has(name)]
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


def _inputs(table: Table, model: Opened, columns: dict[str, str]) -> Any:
    """`columns` has the table's spelling of each name."""
    form = model.form

    def values(name: str) -> np.ndarray:
        is_text = model.is_text(name)
        if is_text or (is_text is None and not table.holds_numbers(columns[name])):
            return table.text(columns[name])
        return table.numbers(columns[name])

    found = {name: values(name) for name in columns}
    if form.names and not form.preprocessing:
        return found
    if len(found) == 1 and (form.preprocessing or form.row_shapes == ((),)):
        return found.popitem()[1]
    return pd.DataFrame(found)  # So that the certificate records the columns' order.
