"""A `.tflite` file."""

import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.lazy_tensorflow import tf
from keras_pacbayes._support.storage import FilePath
from keras_pacbayes._support.text import first_cause, printable, some
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.models.artefacts.base import Artefact

Details = dict[str, Any]
"""What the interpreter says of one input or output."""


class TFLiteFile(Artefact):
    """It is run on one row at a time, so that no row can affect another."""

    kind = "file"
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

    def input_dtypes(self) -> dict[str, np.dtype]:
        """What rows should hold. Numbers are quantized here, if an input needs that."""
        return {
            name: np.dtype("float32" if _is_quantized(details) else details["dtype"])
            for name, details in self._interpreter.inputs.items()
        }

    def digests(self) -> dict[str, str]:
        return {"file": self._sha256}

    def run(self, x: Nest) -> Nest:
        inputs = self._interpreter.inputs
        if len(inputs) == 1 and len(leaves := keras.tree.flatten(x)) == 1:
            x = dict(zip(inputs, leaves, strict=True))
        if not isinstance(x, dict) or set(x) != set(inputs):
            # A file does not keep the order that its Keras model's inputs had.
            raise ValueError(f"It needs a dict or a table with the entries {some(list(inputs))}.")
        fed = {name: _as_input(x[name], details) for name, details in inputs.items()}
        count = len(next(iter(fed.values())))
        rows = [self._interpreter.run({k: v[row] for k, v in fed.items()}) for row in range(count)]
        outputs = {
            name: _as_output(np.stack([row[name] for row in rows]), details)
            for name, details in self._interpreter.outputs.items()
        }
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def assumptions(self) -> list[str]:
        found = [
            "The file is run on one row at a time. The device computes what TensorFlow's "
            "interpreter did on this CPU; a delegate or other hardware may round differently."
        ]
        tensors = (*self._interpreter.inputs.values(), *self._interpreter.outputs.values())
        if any(map(_is_quantized, tensors)):
            found.append(
                "Real-valued inputs are quantized by the file's scale and zero point, rounded to "
                "the nearest and clipped. Integers of the input's own type are fed as they are. "
                "Outputs are dequantized."
            )
        return found


class _Interpreter:
    def __init__(self, content: bytes, name: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # It advertises its successor.
                self._lite = tf.lite.Interpreter(model_content=content)
            self._lite.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} cannot be opened as a TFLite model: {first_cause(error)} Convert it "
                "again with built-in operations only, or pass a function that runs it."
            ) from error
        signatures = list(self._lite.get_signature_list())
        if len(signatures) > 1:
            raise ValueError(
                f"{name} has the signatures {some(signatures)}. Pass a function that runs the one "
                "to certify."
            )
        self._runner = self._lite.get_signature_runner(signatures[0]) if signatures else None
        if self._runner:
            self.inputs = dict(sorted(self._runner.get_input_details().items()))
            self.outputs = dict(sorted(self._runner.get_output_details().items()))
        else:
            self.inputs = {each["name"]: each for each in self._lite.get_input_details()}
            self.outputs = {each["name"]: each for each in self._lite.get_output_details()}

    def run(self, row: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # A file with a fixed batch size gets the row that many times.
        batch = {
            name: np.repeat(np.asarray(row[name])[None], details["shape"][0], axis=0)
            for name, details in self.inputs.items()
        }
        if self._runner:
            return {name: values[0] for name, values in self._runner(**batch).items()}
        for name, details in self.inputs.items():
            self._lite.set_tensor(details["index"], batch[name])
        self._lite.invoke()
        return {name: self._lite.get_tensor(d["index"])[0] for name, d in self.outputs.items()}


def _is_quantized(details: Details) -> bool:
    return bool(details["quantization"][0])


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
    if _is_quantized(details) and values.dtype != dtype:
        if not np.isfinite(values).all():
            raise ValueError("Its input is quantized, and so takes no NaN or infinity.")
        (scale, zero), limits = details["quantization"], np.iinfo(details["dtype"])
        values = np.clip(np.round(values / scale) + zero, limits.min, limits.max)
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, values):
        raise ValueError(f"Its input takes {dtype}, which cannot hold these values.")
    return cast


def _as_output(values: np.ndarray, details: Details) -> np.ndarray:
    scale, zero = details["quantization"]
    return (values.astype(np.float64) - zero) * scale if _is_quantized(details) else values
