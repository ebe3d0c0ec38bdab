"""Recognising the objects of Keras and TensorFlow, without importing either.

Whoever holds such an object has imported its library already.
"""

import sys
from typing import Any


def is_tf_dataset(data: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(data, tf.data.Dataset)


def is_py_dataset(data: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(data, keras.utils.PyDataset)


def is_keras_loss(loss: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(loss, keras.losses.Loss)
