"""Checks of scalar arguments. Each returns the value as a plain Python object."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def fraction(name: str, value: Any, example: float) -> float:
    if not _is_real(value) or not 0 < value < 1:
        raise ValueError(
            f"`{name}` must be a number strictly between 0 and 1, such as {example}. "
            f"Received: {name}={value!r}"
        )
    return float(value)


def probability(name: str, value: Any) -> float:
    if not _is_real(value) or not 0 <= value <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not _is_real(value) or not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be a finite number above 0. Received: {name}={value!r}")
    return float(value)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def optional_integer(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def interval(name: str, value: Any) -> tuple[float, float]:
    ends = tuple(value) if isinstance(value, list | tuple) else ()
    if len(ends) != 2 or not all(map(_is_real, ends)) or not 0 < ends[1] - ends[0] < math.inf:
        raise ValueError(
            f"`{name}` must be two finite numbers, the lower one first. Received: {value!r}"
        )
    return float(ends[0]), float(ends[1])


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}")
    return value


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
