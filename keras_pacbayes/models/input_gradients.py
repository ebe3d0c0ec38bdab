"""The size of a loss's gradient in the input."""

from collections.abc import Callable

from keras import ops

from keras_pacbayes import _backend
from keras_pacbayes._typing import Nest, Tensor


def squared_gradient_norms(
    row_losses: Callable[[Tensor], Tensor], x: Nest, axes: int = 1
) -> Tensor:
    """For each row, which the first `axes` axes of `x` number. No row may affect another's loss."""
    if not ops.is_tensor(x) or "float" not in str(x.dtype):
        raise ValueError("A gradient in the input needs `x` to be one array of floats.")
    gradient = _backend.gradient(lambda moved: ops.sum(row_losses(moved)), x)
    squares = ops.square(ops.cast(gradient, "float32"))
    return ops.reshape(ops.sum(squares, axis=tuple(range(axes, len(x.shape))) or ()), (-1,))
