"""A `.tflite` file, which LiteRT runs, and the units of its quantized inputs."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._files import FilePath
from keras_pacbayes._text import first_cause, printable, some
from keras_pacbayes._types import Nest
from keras_pacbayes.certificates.scope import FILE
from keras_pacbayes.data import nests
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.outside import Outside
from keras_pacbayes.guarantees.predictor import Review, Role
from keras_pacbayes.losses.model_loss import ModelLoss

# A range comes from a sample, so a few values overstep it. In other units, many do, or by far.
_MOST_VALUES_CLIPPED = 0.2
_MOST_ROWS_FAR_OUT = 0.1

Details = dict[str, Any]
Row = dict[str, np.ndarray]
# Keras's `export` writes one function under both names.
_SIGNATURES_OF_EXPORT = ["serve", "serving_default"]
# A range that reaches this far was calibrated on pixels from 0 to 255.
_BRIGHT_PIXEL = 200


# The units of a quantized input. An array of the input's own type holds codes, as the interpreter
# takes them. Any other holds real values. `Clipping` shows whether the rows bear that reading out.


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


"""What the interpreter says of one input or output."""


class TFLiteFile(Outside):
    """It is run on one row at a time from a fresh state, so that no row can affect another."""

    kind = FILE
    not_checked = (
        "The file's weights, its training rows, and its handling of blanks and padding could not "
        "be inspected."
    )

    def __init__(self, path: FilePath) -> None:
        name, content = printable(os.fspath(path)), Path(path).read_bytes()
        interpreter = _Interpreter(content, name)
        shapes = tuple(tuple(each["shape"][1:].tolist()) for each in interpreter.inputs.values())
        super().__init__(InputForm(tuple(interpreter.inputs) if len(shapes) > 1 else (), shapes))
        self._interpreter, self._sha256 = interpreter, hashlib.sha256(content).hexdigest()

    @classmethod
    def open(cls, model: Any, x: Any) -> Outside | None:
        is_path = isinstance(model, str | os.PathLike)
        return cls(model) if is_path and Path(model).suffix.lower() == ".tflite" else None

    def input_dtypes(self) -> dict[str, np.dtype]:
        """What rows should hold. Numbers are quantized here, if an input needs that."""
        return {
            name: np.dtype("float32" if _quantization(details) else details["dtype"])
            for name, details in self._interpreter.inputs.items()
        }

    @property
    def takes_bytes(self) -> bool:
        """Whether an image's pixels are meant to be fed as they are, in uint8."""
        details = next(iter(self._interpreter.inputs.values()))
        quantization = _quantization(details)
        takes_pixels_as_reals = quantization and quantization.limits[1] >= _BRIGHT_PIXEL
        return details["dtype"] == np.uint8 and not takes_pixels_as_reals

    def review(
        self, rows: Rows | None, loss: ModelLoss | None, role: Role, has_trained_on: bool
    ) -> Review:
        """Adds whether the rows are in the units that its quantized inputs take."""
        found = super().review(rows, loss, role, has_trained_on)
        if rows is None:
            return found
        tallies = [
            Clipping(name, quantization)
            for name, details in self._interpreter.inputs.items()
            if (quantization := _quantization(details))
        ]
        for chunk, _ in rows.chunks() if tallies else ():
            for tally in tallies:
                tally.add(self._by_name(chunk.x)[tally.name])
        provisos = [proviso for tally in tallies for proviso in tally.provisos()]
        if any(map(self._interpreter.keeps_state, self._rows(rows.probe.x))):
            provisos.append("the .tflite file's variables are reset before each row")
        misread = [problem for tally in tallies for problem in tally.problems()]
        return found._replace(problems=[*found.problems, *misread], provisos=provisos)

    def digests(self) -> dict[str, str]:
        return {"file": self._sha256}

    def run(self, x: Nest) -> Nest:
        rows = list(map(self._interpreter.run, self._rows(x)))
        outputs = {
            name: _as_output(np.stack([row[name] for row in rows]), details)
            for name, details in self._interpreter.outputs.items()
        }
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _by_name(self, x: Nest) -> dict[str, np.ndarray]:
        inputs = self._interpreter.inputs
        if len(inputs) == 1 and len(leaves := nests.flatten(x)) == 1:
            x = dict(zip(inputs, leaves, strict=True))
        if not isinstance(x, dict) or set(x) != set(inputs):
            # A file does not keep the order that its Keras model's inputs had.
            raise ValueError(f"It needs a dict or a table with the entries {some(list(inputs))}.")
        return x

    def _rows(self, x: Nest) -> list[Row]:
        inputs = self._interpreter.inputs
        fed = {name: _as_input(values, inputs[name]) for name, values in self._by_name(x).items()}
        return [dict(zip(fed, row, strict=True)) for row in zip(*fed.values(), strict=True)]

    def assumptions(self) -> list[str]:
        found = [
            "The file is run on one row at a time. The device computes what LiteRT's "
            "interpreter did on this CPU; a delegate or other hardware may round differently."
        ]
        tensors = (*self._interpreter.inputs.values(), *self._interpreter.outputs.values())
        if any(map(_quantization, tensors)):
            found.append(
                "Real-valued inputs are quantized by the file's scale and zero point, rounded to "
                "the nearest and clipped. Integers of the input's own type are fed as they are. "
                "Outputs are dequantized."
            )
        return found


class _Interpreter:
    def __init__(self, content: bytes, name: str) -> None:
        from ai_edge_litert.interpreter import Interpreter  # Only such files need its start-up.

        try:
            self._lite = Interpreter(model_content=content)
            self._lite.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} cannot be opened as a TFLite model: {first_cause(error)} Convert it "
                "again with built-in operations only, or pass a function that runs it."
            ) from error
        signatures = list(self._lite.get_signature_list())
        if len(signatures) > 1 and sorted(signatures) != _SIGNATURES_OF_EXPORT:
            raise ValueError(
                f"{name} has the signatures {some(signatures)}. Pass a function that runs the one "
                "to certify."
            )
        self._signature = signatures[0] if signatures else None
        if self._signature:
            runner = self._lite.get_signature_runner(self._signature)
            self.inputs = dict(sorted(runner.get_input_details().items()))
            self.outputs = dict(sorted(runner.get_output_details().items()))
        else:
            self.inputs = {each["name"]: each for each in self._lite.get_input_details()}
            self.outputs = {each["name"]: each for each in self._lite.get_output_details()}

    def run(self, row: Row) -> Row:
        self._lite.reset_all_variables()  # A fused LSTM would start from the last row's state.
        return self._invoke(row)

    def keeps_state(self, row: Row) -> bool:
        first, second = self.run(row), self._invoke(row)
        return any(first[name].tobytes() != second[name].tobytes() for name in first)

    def _invoke(self, row: Row) -> Row:
        # A file with a fixed batch size gets the row that many times.
        batch = {
            name: np.repeat(np.asarray(row[name])[None], details["shape"][0], axis=0)
            for name, details in self.inputs.items()
        }
        if self._signature:
            # Not kept: the interpreter refuses to reset its variables while a runner is alive.
            runner = self._lite.get_signature_runner(self._signature)
            return {name: values[0] for name, values in runner(**batch).items()}
        for name, details in self.inputs.items():
            self._lite.set_tensor(details["index"], batch[name])
        self._lite.invoke()
        return {name: self._lite.get_tensor(d["index"])[0] for name, d in self.outputs.items()}


def _quantization(details: Details) -> Quantization | None:
    scale, zero = details["quantization"]
    return Quantization(scale, zero, np.dtype(details["dtype"])) if scale else None


def _as_input(values: np.ndarray, details: Details) -> np.ndarray:
    dtype, expected = np.dtype(details["dtype"]), details["shape_signature"][1:]
    if values.ndim == len(expected) and expected[-1] == 1:  # A table's column.
        values = values[..., None]
    lengths = zip(values.shape[1:], expected, strict=False)
    if values.ndim - 1 != len(expected) or any(want not in (-1, have) for have, want in lengths):
        raise ValueError(f"Its input has rows of shape {tuple(expected.tolist())}.")
    if (dtype.kind == "S") != (values.dtype.kind in "OSU"):
        raise ValueError(f"Its input takes {'text' if dtype.kind == 'S' else 'numbers'}.")
    if dtype.kind == "S":
        texts = [each if isinstance(each, bytes) else each.encode() for each in values.flat]
        return np.array(texts, dtype).reshape(values.shape)
    if (quantization := _quantization(details)) and values.dtype != dtype:
        if not np.isfinite(values).all():
            raise ValueError("Its input is quantized, and so takes no NaN or infinity.")
        values = quantization.codes(values)
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, values):
        raise ValueError(f"Its input takes {dtype}, which cannot hold these values.")
    return cast


def _as_output(values: np.ndarray, details: Details) -> np.ndarray:
    quantization = _quantization(details)
    return quantization.reals(values) if quantization else values
