"""Names for values that no static type describes, and telling types without importing them."""

import sys
from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A tensor of the active Keras back end, or a NumPy array."""

Nest: TypeAlias = Any
"""An array or tensor, or a tuple, list or dict of them."""

Namespace: TypeAlias = Any
"""`numpy` or `keras.ops`: a formula that takes one serves float64 results and training alike."""


def is_tf_dataset(data: Any) -> bool:
    tf = sys.modules.get("tensorflow")  # Whoever holds such an object has imported its library.
    return tf is not None and isinstance(data, tf.data.Dataset)


def is_py_dataset(data: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(data, keras.utils.PyDataset)


def is_data_loader(data: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.utils.data.DataLoader)


def is_keras_loss(loss: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(loss, keras.losses.Loss)
