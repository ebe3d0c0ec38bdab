"""Labelled images as uint8, from tensorflow-datasets, `.npz` files or a folder per class."""

from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import keras_pacbayes as kpb
from helpers.runs import load_tfds

_BATCH_SIZE = 128


class Source(NamedTuple):
    name: str
    test_split: str
    classes: int
    size: int


DATASETS = {
    "cifar10": Source("cifar10:3.*.*", "test", 10, 32),
    "cifar100": Source("cifar100:3.*.*", "test", 100, 32),
    "imagenet": Source("imagenet2012:5.*.*", "validation", 1000, 224),
}


class Images(NamedTuple):
    """Batches of (images, labels), the same on every pass."""

    train: tf.data.Dataset
    test: tf.data.Dataset
    classes: int


def load_images(dataset: str, data: Path | None, tfds_dir: str | None, size: int) -> Images:
    """`data` holds `<dataset>_train*.npz` and `<dataset>_test*.npz`, or a folder for each class.

    Only photographs are resized to `size`. Arrays and CIFAR keep their own.
    """
    source = DATASETS[dataset]
    if data is None:

        def prepared(row: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            image = _centre(row["image"], size) if dataset == "imagenet" else row["image"]
            return image, row["label"]

        train, test = (
            load_tfds(source.name, split, tfds_dir)
            .map(prepared, tf.data.AUTOTUNE)
            .batch(_BATCH_SIZE)
            for split in ("train", source.test_split)
        )
        return Images(train, test, source.classes)
    if any(data.glob("*.npz")):
        train, test = (
            tf.data.Dataset.from_tensor_slices(load_arrays(data, f"{dataset}_{part}")).batch(
                _BATCH_SIZE
            )
            for part in ("train", "test")
        )
        return Images(train, test, source.classes)
    return _load_folders(data, size)


def load_arrays(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    parts = [dict(np.load(path)) for path in sorted(folder.glob(f"{prefix}*.npz"))]
    if not parts or not all({"x", "y"} <= part.keys() for part in parts):
        raise ValueError(f"{folder} needs files {prefix}*.npz with arrays `x` and `y`.")
    return np.concatenate([p["x"] for p in parts]), np.concatenate([p["y"].ravel() for p in parts])


def as_arrays(batches: tf.data.Dataset, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A random choice of `rows` rows, or all of them for 0."""
    x, y = map(np.concatenate, zip(*batches.as_numpy_iterator(), strict=True))
    chosen = np.random.default_rng(seed).permutation(len(y))[: rows or None]
    return x[chosen], y[chosen]


def _load_folders(folder: Path, size: int) -> Images:
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")
    if len(names) < 2:
        raise ValueError(f"{folder} needs a folder of images for each of two or more classes.")
    batches = keras.utils.image_dataset_from_directory(
        folder, class_names=names, image_size=(size, size), shuffle=False, crop_to_aspect_ratio=True
    )
    rows = batches.map(lambda x, y: (tf.saturate_cast(tf.round(x), "uint8"), y)).cache()
    try:
        (train, _), (test, _) = kpb.split(rows, prior_fraction=0.9, seed=0)
    except tf.errors.InvalidArgumentError:
        raise ValueError(f"{_unreadable(batches.file_paths)} is no image. Remove it.") from None
    return Images(train, test, len(names))


def _unreadable(paths: list[str]) -> str:
    for path in paths:
        try:
            tf.io.decode_image(tf.io.read_file(path), channels=3)
        except tf.errors.InvalidArgumentError:
            return path
    return "One of the files"


def _centre(image: tf.Tensor, size: int) -> tf.Tensor:
    side = tf.reduce_min(tf.shape(image)[:2])
    square = tf.image.resize_with_crop_or_pad(image, side, side)
    resized = tf.image.resize(square, (size * 8 // 7, size * 8 // 7), "bicubic")
    return tf.saturate_cast(tf.image.resize_with_crop_or_pad(resized, size, size), "uint8")
