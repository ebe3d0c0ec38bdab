"""Names for values that no static type describes."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
"""A tensor of the active Keras back end, or a NumPy array."""

Nest: TypeAlias = Any
"""An array or tensor, or a tuple, list or dict of them."""

Namespace: TypeAlias = Any
"""`numpy` or `keras.ops`: a formula that takes one serves float64 results and training alike."""
