"""MNIST, the paper's two networks, and a recipe for learning a prior."""

import math
from pathlib import Path

import keras
import numpy as np
from keras import layers

from helpers.runs import load_tfds

Rows = tuple[np.ndarray, np.ndarray]

BATCH_SIZE = 128
_LARGEST_SHIFT = 2


def load_mnist(path: Path | None, tfds_dir: str | None = None) -> tuple[Rows, Rows]:
    """The training and test rows, from a `.npz` file or else from tensorflow-datasets."""
    if path is None:
        splits = (load_tfds("mnist:3.*.*", split, tfds_dir) for split in ("train", "test"))
        parts = [next(rows.batch(len(rows)).as_numpy_iterator()) for rows in splits]
        pairs = [(part["image"], part["label"]) for part in parts]
    else:
        with np.load(path) as file:
            pairs = [(file[f"x_{part}"], file[f"y_{part}"]) for part in ("train", "test")]
    train, test = ((x.reshape(-1, 28, 28, 1).astype("float32") / 255, y) for x, y in pairs)
    return train, test


def fcn(widths: tuple[int, ...] = (600, 600, 600), dropout: float = 0.0) -> keras.Model:
    stack = [keras.Input((28, 28, 1)), layers.Flatten()]
    for width in widths:
        stack += [layers.Dense(width, "relu"), *([layers.Dropout(dropout)] if dropout else [])]
    return keras.Sequential([*stack, layers.Dense(10)], name="fcn")


def lenet5() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(120, "relu"),
            layers.Dense(84, "relu"),
            layers.Dense(10),
        ],
        name="lenet5",
    )


def cosine_adam(rate: float, rows: int, epochs: int) -> keras.Optimizer:
    steps = epochs * math.ceil(rows / BATCH_SIZE)
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))


def train_prior(network: keras.Model, rows: Rows, epochs: int, augment: bool, seed: int) -> None:
    """Ordinary training. Augmentation is allowed, because these rows are never certified."""
    x, y = rows
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(cosine_adam(2e-3, len(x), epochs), loss, metrics=["accuracy"])
    generator = np.random.default_rng(seed)
    for epoch in range(epochs):
        inputs = shifted(x, generator) if augment else x
        network.fit(inputs, y, BATCH_SIZE, epoch + 1, initial_epoch=epoch, verbose=2)


def shifted(images: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Moves each image by up to two pixels each way."""
    margin = (_LARGEST_SHIFT, _LARGEST_SHIFT)
    padded = np.pad(images, ((0, 0), margin, margin, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:3], axis=(1, 2))
    down, right = generator.integers(2 * _LARGEST_SHIFT + 1, size=(2, len(images)))
    return np.moveaxis(windows[np.arange(len(images)), down, right], 1, -1)
