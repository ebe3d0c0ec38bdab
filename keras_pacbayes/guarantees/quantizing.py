"""The units of a quantized input.

An array of the input's own type holds codes, as the interpreter takes them. Any other holds real
values. `Clipping` shows whether the rows bear that reading out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A range comes from a sample, so a few values overstep it. In other units, many do, or by far.
_MOST_VALUES_CLIPPED = 0.2
_MOST_ROWS_FAR_OUT = 0.1


class Quantization(NamedTuple):
    scale: float
    zero: int
    dtype: np.dtype

    @property
    def limits(self) -> tuple[float, float]:
        """The real values of the lowest and highest code."""
        codes = np.iinfo(self.dtype)
        return (codes.min - self.zero) * self.scale, (codes.max - self.zero) * self.scale

    def codes(self, reals: np.ndarray) -> np.ndarray:
        codes = np.iinfo(self.dtype)
        return np.clip(np.round(reals / self.scale) + self.zero, codes.min, codes.max)

    def reals(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float64) - self.zero) * self.scale


@dataclass
class Clipping:
    """How the rows of one input fare if they are taken for real values."""

    name: str
    quantization: Quantization
    rows: int = 0
    rows_clipped: int = 0
    rows_far_out: int = 0
    values: int = 0
    values_clipped: int = 0
    lowest: float = np.inf
    highest: float = -np.inf
    are_codes: bool = False
    readings_differ: bool = False

    def add(self, batch: np.ndarray) -> None:
        low, high = self.quantization.limits
        values = batch.reshape(len(batch), -1).astype(np.float64)
        excess = np.maximum(low - values, values - high)
        clipped = excess > self.quantization.scale
        self.rows += len(values)
        self.rows_clipped += int(clipped.any(axis=1).sum())
        self.rows_far_out += int((excess > (high - low) / 2).any(axis=1).sum())
        self.values += values.size
        self.values_clipped += int(clipped.sum())
        self.lowest, self.highest = min(self.lowest, values.min()), max(self.highest, values.max())
        if batch.dtype == self.quantization.dtype:
            self.are_codes = True
            self.readings_differ |= bool(np.abs(self.quantization.codes(values) - values).max() > 1)

    def problems(self) -> list[str]:
        scale, zero, dtype = self.quantization
        may_be_real = (
            self.values_clipped <= _MOST_VALUES_CLIPPED * self.values
            and self.rows_far_out <= _MOST_ROWS_FAR_OUT * self.rows
        )
        found = (
            f"The file's input {self.name!r} is quantized to {dtype} for real values from "
            f"{self._range()}, and the rows run from {self.lowest:.4g} to {self.highest:.4g}"
        )
        if self.are_codes and may_be_real and self.readings_differ:
            return [
                f"{found}, so they could be real values or codes. Pass floats: the same numbers if "
                f"they are real values, or (x - {zero}) * {scale:.8g} if they are codes."
            ]
        if not self.are_codes and not may_be_real:
            return [
                f"{found}, so {self.rows_clipped:,} of {self.rows:,} would be clipped. Scale them "
                f"as in training, or pass an array of {dtype} if they are quantized already. If "
                "the device clips them too, do so yourself with `np.clip`."
            ]
        return []

    def provisos(self) -> list[str]:
        if self.are_codes or not self.rows_clipped:
            return []
        return [
            f"the .tflite file's input is clipped to its range of {self._range()}, as it was in "
            f"{self.rows_clipped:,} of {self.rows:,} rows"
        ]

    def _range(self) -> str:
        return "{:.4g} to {:.4g}".format(*self.quantization.limits)
