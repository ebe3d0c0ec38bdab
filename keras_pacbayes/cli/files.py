"""Opening the files named on the command line. Nothing is unpickled."""

import argparse
import importlib
import os
import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.text import first_cause, printable, some
from keras_pacbayes.models.any_model import as_stochastic, network_of
from keras_pacbayes.network.adapting.adapted import base_of

_BYTES_PER_GB = 2**30


class Data(NamedTuple):
    x: Any = None
    y: Any = None
    groups: Any = None
    cautions: tuple[str, ...] = ()


def load_model(path: Path, options: argparse.Namespace) -> keras.Model:
    # Keras would open any other suffix in the old HDF5 format, which has no safe mode.
    if path.suffix != ".keras":
        raise ValueError(f"{path} is not a .keras file. Save the model with `model.save`.")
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


def load_data(path: Path, model: keras.Model, options: argparse.Namespace, labels: bool) -> Data:
    _check_archive(path, options.max_gb, "data")
    inputs, outputs = options.x or ["x"], options.y or ["y"]
    with zipfile.ZipFile(path) as archive:
        held = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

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
        group_name = options.groups or ("groups" if "groups" in held else None)
        groups = read(group_name, "--groups") if group_name else None
    by_name = isinstance(keras_private.graph_inputs(base_of(network_of(model))), dict)
    cautions = []
    if unused := [name for name in held if name not in (*inputs, *outputs, group_name)]:
        cautions.append(
            f"{path.name} also holds {some(unused)}, which was not used. If rows share a source "
            "that it names, the bound is void: pass that array with --groups."
        )
        print(f"keras-pacbayes: warning: {printable(cautions[0])}", file=sys.stderr)
    named = x if by_name else _one_or_all(list(x.values()))
    return Data(named, _one_or_all(y), groups, tuple(cautions))


def _one_or_all(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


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
