"""A `.tflite` file, which LiteRT runs, and the units of its quantized inputs."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_pacbayes._files import FilePath
from keras_pacbayes._text import first_cause, printable, some
from keras_pacbayes._types import Nest
from keras_pacbayes.certificates.evidence import FILE
from keras_pacbayes.data import nests
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.guarantees.outside import Outside
from keras_pacbayes.guarantees.predictor import Review

# A range comes from a sample, so a few values overstep it. In other units, many do, or by far.
_MOST_VALUES_CLIPPED = 0.2
_MOST_ROWS_FAR_OUT = 0.1

# Keras's `export` writes one function under both names.
_SIGNATURES_OF_EXPORT = ["serve", "serving_default"]
# A range that reaches this far was calibrated on pixels from 0 to 255.
_BRIGHT_PIXEL = 200

Details = dict[str, Any]
"""What the interpreter says of one input or output."""
Row = dict[str, np.ndarray]


class Quantization(NamedTuple):
    """An array of the input's own type holds codes. Any other holds real values."""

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

    def review(self, name: str, batches: Iterable[np.ndarray]) -> Review:
        """Whether the rows of the input `name` bear out the reading that their type gives them."""
        (scale, zero, dtype), (low, high) = self, self.limits
        counts, ends, are_codes, readings_differ = np.zeros(5, int), [], False, False
        for batch in batches:
            values = batch.reshape(len(batch), -1).astype(np.float64)
            excess = np.maximum(low - values, values - high)
            is_out, is_far = excess > scale, excess > (high - low) / 2
            by_row = len(values), is_out.any(axis=1).sum(), is_far.any(axis=1).sum()
            counts += [*by_row, values.size, is_out.sum()]
            ends += [values.min(), values.max()]
            if batch.dtype == dtype:
                are_codes = True
                readings_differ |= bool(np.abs(self.codes(values) - values).max() > 1)
        rows, clipped, far_out, size, values_clipped = counts.tolist()
        is_in_range = values_clipped <= _MOST_VALUES_CLIPPED * size
        may_be_real = is_in_range and far_out <= _MOST_ROWS_FAR_OUT * rows
        found = (
            f"The file's input {name!r} is quantized to {dtype} for real values from {low:.4g} to "
            f"{high:.4g}, and the rows run from {min(ends):.4g} to {max(ends):.4g}"
        )
        problems, provisos = [], []
        if are_codes and may_be_real and readings_differ:
            problems.append(
                f"{found}, so they could be real values or codes. Pass floats: the same numbers if "
                f"they are real values, or (x - {zero}) * {scale:.8g} if they are codes."
            )
        if not are_codes and not may_be_real:
            problems.append(
                f"{found}, so {clipped:,} of {rows:,} would be clipped. Scale them as in training, "
                f"or pass an array of {dtype} if they are quantized already. If the device clips "
                "them too, do so yourself with `np.clip`."
            )
        if not are_codes and clipped:
            provisos.append(
                f"the .tflite file's input is clipped to its range of {low:.4g} to {high:.4g}, as "
                f"it was in {clipped:,} of {rows:,} rows"
            )
        return Review(problems, provisos)


class TFLiteFile(Outside):
    """It is run on one row at a time from a fresh state, so that no row can affect another."""

    kind = FILE
    not_checked = (
        "The file's weights, its training rows, and its handling of blanks and padding could not "
        "be inspected."
    )

    def __init__(self, path: FilePath) -> None:
        from ai_edge_litert.interpreter import Interpreter  # Only such files need its start-up.

        name, content = printable(os.fspath(path)), Path(path).read_bytes()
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
        shapes = tuple(tuple(each["shape"][1:].tolist()) for each in self.inputs.values())
        super().__init__(InputForm(tuple(self.inputs) if len(shapes) > 1 else (), shapes))
        self._sha256 = hashlib.sha256(content).hexdigest()

    @classmethod
    def open(cls, model: Any, x: Any) -> Outside | None:
        is_path = isinstance(model, str | os.PathLike)
        return cls(model) if is_path and Path(model).suffix.lower() == ".tflite" else None

    def input_dtypes(self) -> dict[str, np.dtype]:
        """What rows should hold. Numbers are quantized here, if an input needs that."""
        return {
            name: np.dtype("float32" if _quantization(details) else details["dtype"])
            for name, details in self.inputs.items()
        }

    @property
    def takes_bytes(self) -> bool:
        """Whether an image's pixels are meant to be fed as they are, in uint8."""
        details = next(iter(self.inputs.values()))
        quantization = _quantization(details)
        takes_pixels_as_reals = quantization and quantization.limits[1] >= _BRIGHT_PIXEL
        return details["dtype"] == np.uint8 and not takes_pixels_as_reals

    def tried_on(self, rows: Rows) -> Review:
        """Adds whether the rows are in the units that its quantized inputs take."""
        found = super().tried_on(rows)
        problems, provisos = [*found.problems], list[str]()
        for name, details in self.inputs.items():
            if quantization := _quantization(details):
                batches = (self._by_name(chunk.x)[name] for chunk, _ in rows.chunks())
                units = quantization.review(name, batches)
                problems += units.problems
                provisos += units.provisos
        if any(map(self._keeps_state, self._rows(rows.probe.x))):
            provisos.append("the .tflite file's variables are reset before each row")
        return found._replace(problems=problems, provisos=provisos)

    def assumptions(self) -> list[str]:
        found = [
            "The file is run on one row at a time. The device computes what LiteRT's "
            "interpreter did on this CPU; a delegate or other hardware may round differently."
        ]
        tensors = (*self.inputs.values(), *self.outputs.values())
        if any(map(_quantization, tensors)):
            found.append(
                "Real-valued inputs are quantized by the file's scale and zero point, rounded to "
                "the nearest and clipped. Integers of the input's own type are fed as they are. "
                "Outputs are dequantized."
            )
        return found

    def digests(self) -> dict[str, str]:
        return {"file": self._sha256}

    def run(self, x: Nest) -> Nest:
        rows, outputs = list(map(self._run_row, self._rows(x))), {}
        for name, details in self.outputs.items():
            values, (scale, zero) = np.stack([row[name] for row in rows]), details["quantization"]
            outputs[name] = (values.astype(np.float64) - zero) * scale if scale else values
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _by_name(self, x: Nest) -> dict[str, np.ndarray]:
        inputs = self.inputs
        if len(inputs) == 1 and len(leaves := nests.flatten(x)) == 1:
            x = dict(zip(inputs, leaves, strict=True))
        if not isinstance(x, dict) or set(x) != set(inputs):
            # A file does not keep the order that its Keras model's inputs had.
            raise ValueError(f"It needs a dict or a table with the entries {some(list(inputs))}.")
        return x

    def _rows(self, x: Nest) -> list[Row]:
        fed = {name: _as_input(each, self.inputs[name]) for name, each in self._by_name(x).items()}
        return [dict(zip(fed, row, strict=True)) for row in zip(*fed.values(), strict=True)]

    def _run_row(self, row: Row) -> Row:
        self._lite.reset_all_variables()  # A fused LSTM would start from the last row's state.
        return self._invoke(row)

    def _keeps_state(self, row: Row) -> bool:
        first, second = self._run_row(row), self._invoke(row)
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
