"""Opening the files named on the command line. Nothing is unpickled."""

import argparse
import importlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import first_cause, some
from keras_pacbayes.cli import csv_data, image_data
from keras_pacbayes.cli.data import Data, Wanted, one_or_all, unused_caution
from keras_pacbayes.models.any_model import as_stochastic, form_of, network_of
from keras_pacbayes.models.artefacts.tflite import TFLiteFile
from keras_pacbayes.network.adapting.adapted import base_of

_BYTES_PER_GB = 2**30
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".tsv", ".txt")


def load_model(path: Path, options: argparse.Namespace) -> keras.Model:
    if path.suffix.lower() == ".tflite":
        return TFLiteFile(path)
    # Keras would open any other suffix in the old HDF5 format, which has no safe mode.
    if path.suffix != ".keras":
        raise ValueError(f"{path} is not a .keras file or a .tflite file. Use `model.save`.")
    _check_archive(path, options.max_gb, "model")
    for module in options.imports:
        importlib.import_module(module)
    try:
        return as_stochastic(keras.saving.load_model(path, compile=True, safe_mode=True))
    except Exception as error:  # Keras passes on whatever its parsers and layers raise.
        raise ValueError(
            f"{path} cannot be opened as a model: {first_cause(error)} If it has custom layers, "
            "register them and name their module with --import."
        ) from error


def is_csv(path: Path) -> bool:
    return ".csv" in [suffix.lower() for suffix in path.suffixes[-2:]]


def load_data(path: Path, model: keras.Model, wanted: Wanted, most_gb: float) -> Data:
    if path.is_dir():
        return image_data.read_images(path, model, wanted)
    if is_csv(path):
        return csv_data.read_rows(path, model, wanted)
    if path.suffix.lower() in _SPREADSHEETS:
        raise ValueError(f"{path} is not a .csv file. Save it as CSV in UTF-8, with commas.")
    _check_archive(path, most_gb, "data")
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
                    "again as plain numbers or strings."
                ) from error

        x = {name: read(name, "--x") for name in inputs}
        y = [read(name, "--y") for name in outputs] if labels else [None]
        group_name = wanted.groups or ("groups" if "groups" in held else None)
        groups = read(group_name, "--groups") if group_name else None
        slices = {name: read(name, "--slice") for name in wanted.slices if labels}
    takes_a_dict = isinstance(keras_private.graph_inputs(base_of(network_of(model))), dict)
    by_name = takes_a_dict or (isinstance(model, TFLiteFile) and len(x) > 1)
    cautions = unused_caution(path.name, held, [*inputs, *outputs, group_name, *wanted.slices])
    named = x if by_name else one_or_all(list(x.values()))
    return Data(named, one_or_all(y), groups, slices, wanted.class_names, cautions)


def _input_arrays(model: keras.Model, held: list[str]) -> Sequence[str]:
    names = form_of(model).names
    return names if names and "x" not in held and {*names} <= {*held} else ["x"]


def _check_archive(path: Path, most_gb: float, kind: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    except zipfile.BadZipFile:
        suffix = ".keras" if kind == "model" else ".npz"
        raise ValueError(
            f"{os.fspath(path)} is cut short, or is not a {suffix} file. Save the {kind} again."
        ) from None
    if size > most_gb * _BYTES_PER_GB:
        raise ValueError(
            f"{path} unpacks to {size / _BYTES_PER_GB:.3g} GB, over the limit of {most_gb:g}. If "
            "that is expected, raise --max-gb."
        )
