"""Opening the models, arrays and tables that the command is given. Nothing is unpickled."""

import argparse
import functools
import math
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.npyio import NpzFile

from keras_pacbayes._text import first_cause, printable, some
from keras_pacbayes.cli import tables
from keras_pacbayes.cli.commands import quietly
from keras_pacbayes.data import columns
from keras_pacbayes.data.classes import as_text, class_numbers
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.guarantees.classes import declared_names
from keras_pacbayes.guarantees.outside import StoredPredictions
from keras_pacbayes.guarantees.tflite import TFLiteFile

_SAVED_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # As pandas calls it.
_ID_REMEDY = "Pass --groups {name!r}, or --ignore {name!r} if such rows are independent."

Paths = dict[str, Path]


class Opened(NamedTuple):
    """A model, and all that the command asks of it.

    `takes_text`: by the name of each input. Empty if the model does not say.
    `takes_a_dict`: whether arrays are given by name, and not in order.
    `takes_bytes`: whether an image's pixels are fed in uint8.
    """

    model: Any
    form: InputForm
    takes_text: Mapping[str, bool] = {}
    takes_a_dict: bool = False
    takes_bytes: bool = False
    is_stochastic: bool = False


class Wanted(NamedTuple):
    """What to read from a file. `options` name its arrays or columns.

    `is_certified`: whether a bound is about to be issued on these rows.
    `as_positions`: whether labels become positions in `class_names`, as `certify` needs them.
    """

    options: argparse.Namespace
    slices: Sequence[str]
    class_names: Sequence[str]
    is_certified: bool
    needs_labels: bool = True
    takes_labels: bool = True
    as_positions: bool = False

    @property
    def sliced(self) -> Sequence[str]:
        """The columns to read beside the inputs. The training rows need none."""
        return self.slices if self.needs_labels or self.is_certified else ()

    def handed_over(self, labels: Any) -> Any:
        return class_numbers(labels, self.class_names) if self.as_positions else labels

    def without_labels(self) -> "Wanted":
        return self._replace(needs_labels=False, takes_labels=False)


class Data(NamedTuple):
    """`cautions` and `assumptions` are about how it was read, and go on the certificate.

    `spare` are the columns that are no input, label or group.
    `shown` are a table's inputs and ids, as they were saved.
    `place` says where in a table's file the row of some position is.
    """

    x: Any = None
    y: Any = None
    groups: Any = None
    slices: Mapping[str, Any] = {}
    class_names: Sequence[str] = ()
    spare: Mapping[str, Any] = {}
    place: Callable[[int], str] | None = None
    cautions: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    shown: Mapping[str, Any] = {}

    def checked(self, sliced: Collection[str], ignored: Sequence[str]) -> "Data":
        """Refuses a spare column that is an id, and records what --ignore declared."""
        unused = {name: cells for name, cells in self.spare.items() if name not in sliced}
        ids = unused | columns.named_as_ids(self.spare)
        columns.refuse_repeating_ids(ids, self.groups, _ID_REMEDY)
        said = f"Rows that share a value of {some(ignored)} are independent, as --ignore declared."
        return self._replace(assumptions=[said] if ignored else [])


class Inputs:
    """What the files hold. Where none was named, a model is None and `Data` is empty."""

    model: Any = None
    baseline: Any = None
    is_stochastic = False
    data = unlabelled = trained_on = Data()

    def __init__(self, paths: Paths, wanted: Wanted, for_metrics: bool = False) -> None:
        if "model" in paths:
            self._read_with_model(paths, wanted, for_metrics)
        elif "data" in paths:
            self.model, self.baseline, self.data = _read_predictions(paths["data"], wanted)
        columns.refuse_shared_sources(self.data.spare, self.trained_on.spare, _ID_REMEDY)
        self.cautions = [*self.data.cautions, *self.unlabelled.cautions, *self.trained_on.cautions]
        for caution in self.cautions:
            print(f"keras-pacbayes: warning: {printable(caution)}", file=sys.stderr)

    def _read_with_model(self, paths: Paths, wanted: Wanted, for_metrics: bool) -> None:
        model = _open_model(paths["model"], wanted.options)
        baseline = _open_model(paths["baseline"], wanted.options) if "baseline" in paths else None
        if wanted.is_certified:
            names = declared_names(model.form, wanted.options.class_names)
            takes_names = not model.is_stochastic or model.form.classes or for_metrics
            as_positions = bool(names) and not takes_names
            wanted = wanted._replace(class_names=names, as_positions=as_positions)

        def read(role: str, wanted: Wanted) -> Data:
            return _read_data(paths[role], model, wanted, baseline) if role in paths else Data()

        self.model, self.baseline = model.model, baseline and baseline.model
        self.is_stochastic = model.is_stochastic
        self.data = read("data", wanted)
        self.unlabelled = read("unlabelled", wanted.without_labels()._replace(slices=()))
        # Its labels, if there are any, show the class frequencies that the model learnt.
        seen = wanted._replace(needs_labels=False, is_certified=False)
        self.trained_on = read("trained_on", seen)


def _open_model(path: Path, options: argparse.Namespace) -> Opened:
    if path.suffix.lower() == ".tflite":
        tables.check_size(path, path.stat().st_size, options.max_gb)
        with quietly("A .tflite file"):
            model = TFLiteFile(path)
        takes_text = {name: dtype.kind == "S" for name, dtype in model.input_dtypes().items()}
        return Opened(model, model.form, takes_text, len(takes_text) > 1, model.takes_bytes)
    # Keras would open any other suffix in the old HDF5 format, which has no safe mode.
    if path.suffix != ".keras":
        raise ValueError(f"{path} is not a .keras file or a .tflite file. Use `model.save`.")
    tables.check_archive(path, options.max_gb)
    with quietly("A .keras file"):
        from keras_pacbayes.cli.keras_files import open_keras_file

        return open_keras_file(path, options.imports)


def _read_data(path: Path, model: Opened, wanted: Wanted, baseline: Opened | None) -> Data:
    if path.is_dir():
        with quietly("A folder of images"):
            from keras_pacbayes.cli.keras_files import read_images
        return read_images(path, model, wanted, baseline)
    if tables.is_table(path):
        return _read_table(path, model, wanted, baseline)
    if path.suffix.lower() != ".npz" and path.exists() and not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not in a form that can be read. Save the data as .csv, .tsv, .xlsx, "
            ".parquet or .npz."
        )
    tables.check_archive(path, wanted.options.max_gb)
    with np.load(path, allow_pickle=False) as archive:
        return _read_arrays(path, archive, model, wanted)


def _read_arrays(path: Path, archive: NpzFile, model: Opened, wanted: Wanted) -> Data:
    options, held = wanted.options, [name for name in archive if f"{name}.npy" in archive]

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

    names, outputs = model.form.names, options.y or ["y"]
    inputs = options.x or (names if names and "x" not in held and {*names} <= {*held} else ["x"])
    x = {name: read(name, "--x") for name in inputs}
    has_labels = wanted.needs_labels or (wanted.takes_labels and {*outputs} <= {*held})
    y = _one_or_all([read(name, "--y") for name in outputs]) if has_labels else None
    group_name = options.groups or ("groups" if "groups" in held else None)
    groups = read(group_name, "--groups") if group_name else None
    slices = {name: read(name, "--slice") for name in wanted.sliced}
    ignored = sorted({*held}.intersection(options.ignore or ()))
    used = {*inputs, *outputs, group_name, *ignored}
    others = [name for name in held if name not in used] if wanted.is_certified else []
    # Arrays of another length, such as the training labels, are no columns of these rows.
    arrays = ((name, read(name, "--ignore")) for name in others)
    spare = {name: array for name, array in arrays if array.shape[:1] == x[inputs[0]].shape[:1]}
    fed = x if model.takes_a_dict else _one_or_all(list(x.values()))
    data = Data(fed, wanted.handed_over(y), groups, slices, wanted.class_names, spare)
    return data.checked(slices, ignored) if wanted.is_certified else data


def _read_table(path: Path, model: Opened, wanted: Wanted, baseline: Opened | None) -> Data:
    form, given = model.form, wanted.options.x
    if not given and baseline and form.names and {*baseline.form.names} - {*form.names}:
        given = list(dict.fromkeys([*form.names, *baseline.form.names]))
    named = () if form.preprocessing else form.names
    widest = max((math.prod(filter(None, shape)) for shape in form.row_shapes), default=1)
    if named and widest > 1:
        raise ValueError(
            f"One of the model's named inputs takes {widest} values, and a column of {path} has "
            f"one. Save the rows as .npz, with the arrays {some(named)}."
        )
    table = _Examples(path, wanted, given or named)
    inputs = {name: table.find(name, "--x") for name in given or named or table.inputs_for(form)}
    data = table.data_beside(list(inputs.values()), "an input")
    x = {name: _input(table, column, model, name) for name, column in inputs.items()}
    if named:
        return data._replace(x=x)
    if len(x) == 1 and (form.preprocessing or form.row_shapes == ((),)):
        return data._replace(x=x.popitem()[1])
    return data._replace(x=pd.DataFrame(x))  # So that the certificate records the columns' order.


def _read_predictions(path: Path, wanted: Wanted) -> tuple[Any, Any, Data]:
    """The model's predictions, the baseline's, and the rest."""
    names = wanted.options.predictions or ["prediction"]
    baseline = vars(wanted.options).get("baseline")
    table = _Examples(path, wanted, names)
    new = [table.find(name, "--predictions") for name in names]
    old = [] if baseline is None else [table.find(baseline, "--baseline")]
    data = table.data_beside([*new, *old], "a prediction")
    classes = {*wanted.class_names, *(table.text(table.labels[0]) if table.labels else ())}

    def stored(names: list[str]) -> StoredPredictions:
        cells = {name: table.values(name, classes) for name in names}
        return StoredPredictions(pd.DataFrame(cells, dtype=object))

    model = stored(new)
    return model, stored(old) if old else None, data._replace(x=model.row_numbers())


class _Examples(tables.Table):
    """A table, with the columns that hold its labels and groups, and those to ignore."""

    def __init__(self, path: Path, wanted: Wanted, inputs: Sequence[str]) -> None:
        options, groups = wanted.options, wanted.options.groups or "groups"
        expected = [*inputs, *(options.y or ["label", "y"]), groups, *wanted.slices]
        super().__init__(path, options.max_gb, expected)
        names = options.y or ["y" if self.has("y") and not self.has("label") else "label"]
        self.wanted = wanted
        self.labels = [self.find(y, "--y") for y in names if wanted.needs_labels or self.has(y)]
        self.groups = self.find(groups, "--groups") if options.groups or self.has(groups) else None
        self.ignored = self.among(options.ignore or (), "--ignore")

    def inputs_for(self, form: InputForm) -> list[str]:
        """All columns that have no other use, with or without the slices, if they fit the model."""
        taken = {*self.labels, *self.ignored, self.groups}
        free = [c for c in self.columns if c not in taken and not _SAVED_INDEX.fullmatch(c)]
        slices = self.among(self.wanted.slices, "--slice")
        width, others = _width(form), [name for name in free if name not in slices]
        if width in (None, len(free)):
            return free
        # Beside an id, it is likelier that a slice is an input and the id is not.
        if width == len(others) and not any(columns.is_an_id(c, self.text(c)) for c in others):
            return others
        raise ValueError(
            f"The model takes {width} columns, and beside the label {self.path} has {len(free)}: "
            f"{some(free, 12)}. Name each input in order with --x, or the others with --ignore."
        )

    def data_beside(self, inputs: Sequence[str], role: str) -> Data:
        """All but those columns, each of which is `role`."""
        if leaked := [name for name in self.labels if name in inputs]:
            raise ValueError(f"The column {leaked[0]!r} cannot be both {role} and the label.")
        wanted, y, groups = self.wanted, None, None
        sliced = {name: self.find(name, "--slice") for name in wanted.sliced}
        if self.labels and wanted.takes_labels:
            y = _one_or_all([self._read_labels(name) for name in self.labels])
        if self.groups:
            self.refuse_missing(self.groups)
            groups = np.fromiter(map(as_text, self.text(self.groups)), object)
        used = {*inputs, *self.labels, self.groups, *self.ignored}
        spare = {name: self.text(name) for name in self.columns if name not in used}
        slices = {name: self.text(column) for name, column in sliced.items()}
        place = functools.partial(self.row_name, columns=inputs)
        data = Data(None, y, groups, slices, wanted.class_names, spare, place, self.cautions)
        shown = [
            *spare,
            *self.ignored,
            *filter(None, [self.groups]),
            *(inputs if role == "an input" else ()),
        ]
        if not wanted.takes_labels:
            data = data._replace(
                shown={name: self.text(name) for name in shown if name not in sliced.values()}
            )
        return data.checked(sliced.values(), self.ignored) if wanted.is_certified else data

    def _read_labels(self, name: str) -> np.ndarray:
        self.refuse_missing(name, self.wanted.class_names)
        repeated = [cell for cell, count in Counter(self.text(name)).items() if count > 1]
        return self.wanted.handed_over(self.values(name, self.wanted.class_names or repeated))


def _width(form: InputForm) -> int | None:
    if form.preprocessing:
        return 1
    row_shape = form.row_shapes[0] if len(form.row_shapes) == 1 else (None,)
    return None if None in row_shape else math.prod(filter(None, row_shape))


def _input(table: tables.Table, column: str, model: Opened, name: str) -> np.ndarray:
    """Text or numbers, as the model's input takes them. If it does not say, the cells decide."""
    if model.form.preprocessing and model.form.preprocessing.has_preprocessor:
        return table.text(column)
    if len(model.takes_text) == 1:  # All columns go into the one input.
        (name,) = model.takes_text
    is_text = (
        model.takes_text[name] if name in model.takes_text else not table.holds_numbers(column)
    )
    return table.text(column) if is_text else table.numbers(column)


def _one_or_all(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
