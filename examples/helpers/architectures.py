"""Image classifiers that take pixels from 0 to 255 and return logits."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import applications, layers

_MEAN, _DEVIATION = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

# Keras's default of 0.99 leaves the statistics far behind in a short run.
_normalized = functools.partial(layers.BatchNormalization, momentum=0.9)
_convolution = functools.partial(layers.Conv2D, padding="same", use_bias=False)


def standardized(images: Any) -> Any:
    """With ImageNet's statistics, which no certified row has shaped."""
    return layers.Rescaling((1 / _DEVIATION).tolist(), (-_MEAN / _DEVIATION).tolist())(images)


def block(x: Any, filters: int) -> Any:
    return layers.ReLU()(_normalized()(_convolution(filters, 3)(x)))


def small_cnn(images: Any) -> Any:
    x = standardized(images)
    for filters in (32, 64, 128):
        x = layers.ReLU()(_normalized()(layers.MaxPooling2D()(_convolution(filters, 3)(x))))
    return block(block(x, 128), 128)


def wide_resnet(images: Any, depth: int = 28, width: int = 10) -> Any:
    x = _convolution(16, 3)(standardized(images))
    for stage in range(3):
        for number in range((depth - 4) // 6):
            filters, stride = 16 * width << stage, 2 if stage and not number else 1
            active = layers.ReLU()(_normalized()(x))
            shortcut = x if number else _convolution(filters, 1, stride)(active)
            x = layers.ReLU()(_normalized()(_convolution(filters, 3, stride)(active)))
            x = layers.Add()([shortcut, _convolution(filters, 3)(layers.Dropout(0.3)(x))])
    return layers.ReLU()(_normalized()(x))


def _stock(build: Callable[..., keras.Model], images: Any) -> Any:
    return build(include_top=False, weights=None, input_shape=images.shape[1:])(images)


BODIES: dict[str, Callable[[Any], Any]] = {
    "small-cnn": small_cnn,
    "resnet50": lambda images: _stock(applications.ResNet50, standardized(images)),
    "wrn-28-10": wide_resnet,
    "densenet121": lambda images: _stock(applications.DenseNet121, standardized(images)),
    "efficientnet-b0": functools.partial(_stock, applications.EfficientNetB0),  # Scales itself.
}


def classifier(name: str, shape: tuple[int, ...], classes: int) -> keras.Model:
    images = keras.Input(shape)
    pooled = layers.GlobalAveragePooling2D()(BODIES[name](images))
    return keras.Model(images, layers.Dense(classes, name="head")(pooled))
