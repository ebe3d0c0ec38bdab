"""Opening the models, arrays and tables that the command is given. Nothing is unpickled."""

import argparse
import functools
import math
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.npyio import NpzFile

from keras_pacbayes._text import first_cause, some
from keras_pacbayes.cli import messages, tables
from keras_pacbayes.cli.data import Data, Opened, Wanted, check_archive, check_size, one_or_all
from keras_pacbayes.cli.tables import Table
from keras_pacbayes.data.classes import as_text
from keras_pacbayes.data.columns import is_an_id
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.guarantees.outside import StoredPredictions
from keras_pacbayes.guarantees.tflite import TFLiteFile

_SAVED_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # As pandas calls it.


def open_model(path: Path, options: argparse.Namespace) -> Opened:
    if path.suffix.lower() == ".tflite":
        check_size(path, path.stat().st_size, options.max_gb)
        with messages.quietly("A .tflite file"):
            model = TFLiteFile(path)
        takes_text = {name: dtype.kind == "S" for name, dtype in model.input_dtypes().items()}
        return Opened(model, model.form, takes_text, len(takes_text) > 1, model.takes_bytes)
    # Keras would open any other suffix in the old HDF5 format, which has no safe mode.
    if path.suffix != ".keras":
        raise ValueError(f"{path} is not a .keras file or a .tflite file. Use `model.save`.")
    check_archive(path, options.max_gb)
    with messages.quietly("A .keras file"):
        from keras_pacbayes.cli.keras_files import open_keras_file
    return open_keras_file(path, options.imports)


def load_data(path: Path, model: Opened, wanted: Wanted, baseline: Opened | None) -> Data:
    if path.is_dir():
        with messages.quietly("A folder of images"):
            from keras_pacbayes.cli.keras_files import read_images
        return read_images(path, model, wanted, baseline)
    if tables.is_table(path):
        names = [each.form.names for each in (model, baseline or model)]
        if not wanted.x and all(names) and {*names[1]} - {*names[0]}:
            wanted = wanted._replace(x=list(dict.fromkeys([*names[0], *names[1]])))
        return read_rows(path, model, wanted)
    if path.suffix.lower() != ".npz" and path.exists() and not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not in a form that can be read. Save the data as .csv, .tsv, .xlsx, "
            ".parquet or .npz."
        )
    check_archive(path, wanted.most_gb)
    with np.load(path, allow_pickle=False) as archive:
        return _read_arrays(path, archive, model, wanted)


def _read_arrays(path: Path, archive: NpzFile, model: Opened, wanted: Wanted) -> Data:
    held = [name for name in archive if f"{name}.npy" in archive]

    def read(name: str, flag: str) -> np.ndarray:
        if name not in held:
            raise ValueError(
                f"{path} has no array {name!r}. It holds {some(held) or 'none'}; name the right "
                f"one with {flag}."
            )
        try:
            return archive[name].view()  # Anything but an array would come as bytes.
        except Exception as error:  # Each decompressor has its own type.
            raise ValueError(
                f"The array {name!r} in {path} cannot be read: {first_cause(error)} Save it "
                "again as plain numbers or strings, or if it has no use, pass --ignore."
            ) from error

    names, outputs = model.form.names, wanted.y or ["y"]
    inputs = wanted.x or (names if names and "x" not in held and {*names} <= {*held} else ["x"])
    x = {name: read(name, "--x") for name in inputs}
    has_labels = wanted.needs_labels or (wanted.takes_labels and {*outputs} <= {*held})
    y = one_or_all([read(name, "--y") for name in outputs]) if has_labels else None
    group_name = wanted.groups or ("groups" if "groups" in held else None)
    groups = read(group_name, "--groups") if group_name else None
    slices = {name: read(name, "--slice") for name in wanted.slices if wanted.needs_labels}
    used = {*inputs, *outputs, group_name, *wanted.ignored}
    others = [name for name in held if name not in used] if wanted.is_certified else []
    # Arrays of another length, such as the training labels, are no columns of these rows.
    arrays = ((name, read(name, "--ignore")) for name in others)
    spare = {name: array for name, array in arrays if array.shape[:1] == x[inputs[0]].shape[:1]}
    fed = x if model.takes_a_dict else one_or_all(list(x.values()))
    data = Data(fed, wanted.handed_over(y), groups, slices, wanted.class_names)
    return data.with_spare(spare, slices, sorted({*wanted.ignored} & {*held}), wanted.is_certified)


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
