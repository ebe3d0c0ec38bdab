"""Opening the files named on the command line. Nothing is unpickled."""

import argparse
import importlib
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import first_cause, some
from keras_pacbayes.cli import image_data, limits, table_data, table_files
from keras_pacbayes.cli.data import Data, Wanted, one_or_all
from keras_pacbayes.models.any_model import as_stochastic, form_of, network_of
from keras_pacbayes.models.artefacts.tflite import TFLiteFile
from keras_pacbayes.network.adapting.adapted import base_of


def load_model(path: Path, options: argparse.Namespace) -> keras.Model:
    if path.suffix.lower() == ".tflite":
        limits.check_size(path, path.stat().st_size, options.max_gb)
        return TFLiteFile(path)
    # Keras would open any other suffix in the old HDF5 format, which has no safe mode.
    if path.suffix != ".keras":
        raise ValueError(f"{path} is not a .keras file or a .tflite file. Use `model.save`.")
    limits.check_archive(path, options.max_gb)
    for module in options.imports:
        importlib.import_module(module)
    try:
        return as_stochastic(keras.saving.load_model(path, compile=True, safe_mode=True))
    except Exception as error:  # Keras passes on whatever its parsers and layers raise.
        raise ValueError(
            f"{path} cannot be opened as a model: {first_cause(error)} If it has custom layers, "
            "register them and name their module with --import."
        ) from error


def load_data(
    path: Path, model: keras.Model, wanted: Wanted, baseline: keras.Model | None = None
) -> Data:
    if path.is_dir():
        return image_data.read_images(path, model, wanted, baseline)
    if table_files.is_table(path):
        names = [form_of(each).names for each in (model, baseline or model)]
        if not wanted.x and all(names) and {*names[1]} - {*names[0]}:
            wanted = wanted._replace(x=list(dict.fromkeys([*names[0], *names[1]])))
        return table_data.read_rows(path, model, wanted)
    if path.suffix.lower() != ".npz" and path.exists() and not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not in a form that can be read. Save the data as .csv, .tsv, .xlsx, "
            ".parquet or .npz."
        )
    limits.check_archive(path, wanted.most_gb)
    return _read_arrays(path, model, wanted)


def _read_arrays(path: Path, model: keras.Model, wanted: Wanted) -> Data:
    outputs, labels = wanted.y or ["y"], wanted.needs_labels
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        inputs = wanted.x or _input_arrays(model, held)

        def read(name: str, flag: str) -> np.ndarray:
            if name not in held:
                raise ValueError(
                    f"{path} has no array {name!r}. It holds {some(held) or 'none'}; name the "
                    f"right one with {flag}."
                )
            try:
                with archive.open(f"{name}.npy") as file:
                    return np.lib.format.read_array(file, allow_pickle=False)
            except Exception as error:  # Each decompressor has its own type.
                raise ValueError(
                    f"The array {name!r} in {path} cannot be read: {first_cause(error)} Save it "
                    "again as plain numbers or strings, or if it has no use, pass --ignore."
                ) from error

        x = {name: read(name, "--x") for name in inputs}
        has_labels = labels or (wanted.takes_labels and {*outputs} <= {*held})
        y = [read(name, "--y") for name in outputs] if has_labels else [None]
        group_name = wanted.groups or ("groups" if "groups" in held else None)
        groups = read(group_name, "--groups") if group_name else None
        slices = {name: read(name, "--slice") for name in wanted.slices if labels}
        used = {*inputs, *outputs, group_name, *wanted.ignored}
        others = [name for name in held if name not in used] if wanted.is_certified else []
        # Arrays of another length, such as the training labels, are no columns of these rows.
        rows = next(iter(x.values())).shape[:1]
        arrays = ((name, read(name, "--ignore")) for name in others)
        spare = {name: array for name, array in arrays if array.shape[:1] == rows}
    takes_a_dict = isinstance(keras_private.graph_inputs(base_of(network_of(model))), dict)
    by_name = takes_a_dict or (isinstance(model, TFLiteFile) and len(x) > 1)
    named = x if by_name else one_or_all(list(x.values()))
    given = wanted.handed_over(one_or_all(y))
    data, ignored = Data(named, given, groups, slices, wanted.class_names), {*wanted.ignored}
    return data.with_spare(spare, slices, sorted(ignored & {*held}), wanted.is_certified)


def _input_arrays(model: keras.Model, held: list[str]) -> Sequence[str]:
    names = form_of(model).names
    return names if names and "x" not in held and {*names} <= {*held} else ["x"]
