"""Reading a folder that has one folder of images for each class."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support.lazy_tensorflow import tf
from keras_pacbayes._support.text import some
from keras_pacbayes.cli.data import Data, Wanted
from keras_pacbayes.models.any_model import form_of
from keras_pacbayes.models.artefacts.tflite import TFLiteFile

_COLOUR_MODES = {1: "grayscale", 3: "rgb", 4: "rgba"}
_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
_NOT_EXAMPLES = ("thumbs.db", "desktop.ini")
_BATCH_SIZE = 32


def read_images(folder: Path, model: keras.Model, wanted: Wanted) -> Data:
    """As `keras.utils.image_dataset_from_directory` does, but no file is passed over."""
    if wanted.slices or wanted.groups or wanted.x or wanted.y:
        raise ValueError("A folder of images has no columns to name. Use a .npz file for those.")
    height, width, channels = _image_shape(model)
    paths = _image_files(folder)
    names, labels = wanted.class_names, [0] * len(paths)
    if wanted.needs_labels:
        names, labels = _classes(folder, paths, wanted)
    takes_bytes = (
        isinstance(model, TFLiteFile) and np.dtype("uint8") in model.input_dtypes().values()
    )

    def decoded(path: Any) -> Any:
        image = tf.io.decode_image(tf.io.read_file(path), channels, expand_animations=False)
        image = tf.ensure_shape(tf.image.resize(image, (height, width)), (height, width, channels))
        return tf.round(image) if takes_bytes else image

    for path in paths:
        try:
            decoded(str(path))
        except tf.errors.OpError:
            raise ValueError(f"{path} is not a whole image. Save it again, or remove it.") from None
    rows = tf.data.Dataset.from_tensor_slices((list(map(str, paths)), labels))
    assumption = (
        f"New images are read as these were: as {_COLOUR_MODES[channels]}, with values from 0 to "
        f"255, stretched to {height} by {width} pixels by bilinear interpolation."
    )
    dataset = rows.map(lambda path, label: (decoded(path), label)).batch(_BATCH_SIZE)
    return Data(dataset, class_names=names, assumptions=[assumption])


def _image_shape(model: keras.Model) -> tuple[int, int, int]:
    match form_of(model).row_shapes:
        case [(int(height), int(width), int(channels))] if channels in _COLOUR_MODES:
            return height, width, channels
    raise ValueError(
        "A folder needs a model that takes images of one fixed size, with 1, 3 or 4 channels last. "
        "For another, prepare the images yourself and save them as a .npz file."
    )


def _image_files(folder: Path) -> list[Path]:
    def files_in(directory: Path) -> list[Path]:
        entries = [each for each in sorted(directory.iterdir()) if not each.name.startswith(".")]
        return [path for each in entries for path in (files_in(each) if each.is_dir() else [each])]

    paths = [path for path in files_in(folder) if path.name.lower() not in _NOT_EXAMPLES]
    if others := [str(path) for path in paths if path.suffix.lower() not in _SUFFIXES]:
        raise ValueError(
            f"{some(others, 3)} would be left out: only {', '.join(_SUFFIXES)} files can be read. "
            "Convert them, or move them if they are not examples."
        )
    if not paths:
        raise ValueError(f"{folder} holds no images.")
    return paths


def _classes(folder: Path, paths: list[Path], wanted: Wanted) -> tuple[list[str], list[int]]:
    if loose := [path.name for path in paths if path.parent == folder]:
        raise ValueError(f"{some(loose, 3)} has no class. Put each image into its class's folder.")
    subfolders = (each for each in folder.iterdir() if each.is_dir())
    names = [*wanted.class_names] or sorted(e.name for e in subfolders if e.name[0] != ".")
    found = [path.relative_to(folder).parts[0] for path in paths]
    if unknown := sorted({*found} - {*names}):
        raise ValueError(f"The folder {unknown[0]!r} is none of the classes {some(names)}.")
    return names, list(map(names.index, found))
