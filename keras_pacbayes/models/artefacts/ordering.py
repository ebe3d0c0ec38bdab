"""Outputs that come by name have lost the order that their model gave them."""

from typing import Any

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some


def require_names(outputs: Nest, **arguments: Any) -> None:
    """Refuses a list with an entry for each output, unless the names say which is which."""
    if not isinstance(outputs, dict) or len(outputs) < 2:
        return
    if sorted(outputs) == [f"output_{number}" for number in range(len(outputs))]:
        return  # Keras 3 numbers a list of outputs so.
    for argument, given in arguments.items():
        if isinstance(given, list | tuple):
            raise ValueError(
                f"The model's outputs come by name and in no order, so `{argument}` must be a "
                f"dict with the entries {some(sorted(outputs))}."
            )
