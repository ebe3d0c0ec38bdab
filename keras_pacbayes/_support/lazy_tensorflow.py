"""TensorFlow, imported on first use: with JAX, training and certifying arrays do not need it."""

import importlib
import sys
from typing import TYPE_CHECKING, Any


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools probe every global for these.
            raise AttributeError(name)
        return getattr(importlib.import_module("tensorflow"), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _OnFirstUse()


def is_tf_dataset(data: Any) -> bool:
    return sys.modules.get("tensorflow") is not None and isinstance(data, tf.data.Dataset)
