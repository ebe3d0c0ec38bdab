"""Opening the files named on the command line. Nothing is unpickled."""

import argparse
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from keras_pacbayes._text import first_cause, some
from keras_pacbayes.cli import messages, table_data, tables
from keras_pacbayes.cli.data import Data, Opened, Wanted, check_archive, check_size, one_or_all
from keras_pacbayes.guarantees.tflite import TFLiteFile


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
        return table_data.read_rows(path, model, wanted)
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
