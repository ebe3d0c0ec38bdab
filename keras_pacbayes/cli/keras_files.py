"""The parts of the command that need Keras: `.keras` files and folders of images."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_pacbayes._text import first_cause, some
from keras_pacbayes.backend import keras_private
from keras_pacbayes.backend.adapters import base_of
from keras_pacbayes.cli.opening import Data, Opened, Wanted
from keras_pacbayes.cli.tables import check_size
from keras_pacbayes.data.classes import in_order
from keras_pacbayes.models.history import form_of, network_of
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import as_stochastic

_COLOUR_MODES = {1: "grayscale", 3: "rgb", 4: "rgba"}
_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png")
_NOT_EXAMPLES = ("thumbs.db", "desktop.ini")
_BATCH_SIZE = 32


def open_keras_file(path: Path, modules: Sequence[str]) -> Opened:
    """`modules` register the model's custom layers."""
    for module in modules:
        importlib.import_module(module)
    try:
        model = as_stochastic(keras.saving.load_model(path, compile=True, safe_mode=True))
    except Exception as error:  # Keras passes on whatever its parsers and layers raise.
        raise ValueError(
            f"{path} cannot be opened as a model: {first_cause(error)} If it has custom layers, "
            "register them and name their module with --import."
        ) from error
    inputs = keras_private.graph_inputs(base_of(network_of(model)))
    tensors = [] if inputs is None else keras.tree.flatten(inputs)
    named = inputs if isinstance(inputs, dict) else {each.name: each for each in tensors}
    return Opened(
        model,
        form_of(model),
        takes_text={name: tensor.dtype == "string" for name, tensor in named.items()},
        takes_a_dict=isinstance(inputs, dict),
        is_stochastic=isinstance(model, StochasticModel),
    )


def read_images(folder: Path, model: Opened, wanted: Wanted, baseline: Opened | None) -> Data:
    """As `keras.utils.image_dataset_from_directory` does, but no file is passed over."""
    options = wanted.options
    if wanted.slices or options.groups or options.x or options.y:
        raise ValueError("A folder of images has no columns to name. Use a .npz file for those.")
    height, width, channels = _image_shape(model)
    paths = _image_files(folder)
    check_size(folder, sum(path.stat().st_size for path in paths), options.max_gb)
    takes_bytes = any(each and each.takes_bytes for each in (model, baseline))

    def decoded(path: Any) -> Any:
        image = _decoded(tf.io.read_file(path), channels)
        image = tf.ensure_shape(tf.image.resize(image, (height, width)), (height, width, channels))
        return tf.cast(tf.round(image), tf.uint8) if takes_bytes else image

    for path in paths:
        try:
            decoded(str(path))
        except tf.errors.OpError:
            raise ValueError(f"{path} is not a whole image. Save it again, or remove it.") from None
    rows = tf.data.Dataset.from_tensor_slices(list(map(str, paths))).map(decoded)
    loose = [path.name for path in paths if path.parent == folder]
    if loose and wanted.needs_labels:
        raise ValueError(f"{some(loose, 3)} has no class. Put each image into its class's folder.")
    names = wanted.class_names
    if wanted.takes_labels and not loose:
        labels = [path.relative_to(folder).parts[0] for path in paths]
        if wanted.is_certified and not names:
            names = _folder_names(folder, labels)
        given = wanted.handed_over(np.array(labels, object))
        rows = tf.data.Dataset.zip(rows, tf.data.Dataset.from_tensor_slices(given))
    assumption = (
        f"New images are read as these were: as {_COLOUR_MODES[channels]}, with "
        f"{'whole ' * takes_bytes}values from 0 to 255, stretched to {height} by {width} pixels by "
        "bilinear interpolation."
    )
    return Data(rows.batch(_BATCH_SIZE), class_names=names, assumptions=[assumption])


def _decoded(content: Any, channels: int) -> Any:
    def decode(count: int) -> Any:
        return tf.io.decode_image(content, count, expand_animations=False)

    if channels != 1:
        return decode(channels)
    # TensorFlow decodes GIF and BMP only in colour.
    start = tf.strings.substr(content, 0, 2)
    in_colour = tf.reduce_any(tf.equal(start, [b"GI", b"BM"]))
    return tf.cond(in_colour, lambda: tf.image.rgb_to_grayscale(decode(3)), lambda: decode(1))


def _image_shape(model: Opened) -> tuple[int, int, int]:
    match model.form.row_shapes:
        case [(int(height), int(width), int(channels))] if channels in _COLOUR_MODES:
            return height, width, channels
    raise ValueError(
        "A folder needs a model that takes images of one fixed size, with 1, 3 or 4 channels last. "
        "For another, prepare the images yourself and save them as a .npz file."
    )


def _image_files(folder: Path) -> list[Path]:
    def files_in(directory: Path) -> list[Path]:
        entries = filter(_is_listed, sorted(directory.iterdir()))
        return [path for each in entries for path in (files_in(each) if each.is_dir() else [each])]

    paths = files_in(folder)
    if others := [str(path) for path in paths if path.suffix.lower() not in _SUFFIXES]:
        raise ValueError(
            f"{some(others, 3)} would be left out: only {', '.join(_SUFFIXES)} files can be read. "
            "Convert them, or move them if they are not examples."
        )
    if not paths:
        raise ValueError(f"{folder} holds no images.")
    return paths


def _is_listed(path: Path) -> bool:
    """Keras reads hidden images too. Those that begin with "._" are notes of macOS."""
    if not path.name.startswith("."):
        return path.name.lower() not in _NOT_EXAMPLES
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith("._")


def _folder_names(folder: Path, labels: list[str]) -> list[str]:
    """Empty unless they say more than the labels do: Keras counts a folder without images."""
    names = sorted(each.name for each in folder.iterdir() if each.is_dir() and _is_listed(each))
    if (by_size := [*in_order(names)]) != names:
        raise ValueError(
            f"Keras's loader orders the folders as {some(names, 4)}, and by size they are "
            f"{some(by_size, 4)}. List them in the order of the model's outputs in --class-names."
        )
    return [] if {*names} == {*labels} else names
