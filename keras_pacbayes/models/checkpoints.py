"""The finished parts of a long measurement, kept in a folder."""

import io
import time
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable

FORMAT_VERSION = 1

_SECONDS_BETWEEN_FILES = 10.0
_PROBE = -1

Parts = dict[int, np.ndarray]


class Journal:
    """Each file holds some parts of the measurement called `name`. Any process may add one.

    A name cannot capture the layers' code, so each file also holds `probe`, some of their outputs.
    Files with another one are passed over.
    """

    def __init__(self, folder: Path, name: str, probe: np.ndarray) -> None:
        self._folder, self._name, self._probe = folder, name, probe
        self._unsaved: Parts = {}
        self._saved_at = time.monotonic()

    def read(self) -> Parts:
        found: Parts = {}
        for path in sorted(self._folder.glob(f"{self._name}.*.npz")):
            try:
                parts = unpacked(path.read_bytes())
                probe = parts.pop(_PROBE)
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                raise ValueError(
                    f"{printable(str(path))} in `checkpoint` is damaged or from a newer "
                    "keras-pacbayes. Delete that file, and its part is measured again."
                ) from error
            if probe.shape == self._probe.shape and np.allclose(
                probe, self._probe, 1e-5, 1e-6, True
            ):
                found |= parts
        return found

    def add(self, number: int, part: np.ndarray) -> None:
        self._unsaved[number] = part
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_FILES:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            path = self._folder / f"{self._name}.{uuid.uuid4().hex}.npz"
            storage.write_atomically(path, packed({**self._unsaved, _PROBE: self._probe}))
        self._unsaved, self._saved_at = {}, time.monotonic()


def packed(parts: Mapping[int, np.ndarray]) -> bytes:
    arrays: dict[str, Any] = {str(number): part for number, part in parts.items()}
    arrays["format_version"] = np.array(FORMAT_VERSION)
    # Before NumPy 2.2, `allow_pickle=` would be stored as one more array.
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def unpacked(content: bytes) -> Parts:
    with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as file:
        if file["format_version"].tolist() != FORMAT_VERSION:
            raise ValueError("unknown format")
        return {int(name): file[name] for name in file.files if name != "format_version"}
