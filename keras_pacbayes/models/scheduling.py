"""Carrying out a measurement in parts, on several devices or over several runs.

A part's noise follows from its number alone, so the result does not depend on who measures it, or
when.
"""

import io
import queue
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from keras_pacbayes import _files as files
from keras_pacbayes._text import printable, progress_bar
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.base import Team
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.predictor import PendingPart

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
            files.write_atomically(path, packed({**self._unsaved, _PROBE: self._probe}))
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


@dataclass(frozen=True)
class Scheduler:
    """Where and how measurements are made.

    Attributes:
        subject: identifies the model, the loss and anything else that the values depend on.
        checkpoint: a folder for finished parts.
        trial: a few of the network's outputs, which tell apart layers with the same weights.
    """

    noise: np.random.Generator
    verbose: bool = False
    team: Team = field(default_factory=Team)
    checkpoint: Path | None = None
    subject: str = ""
    trial: tuple[float, ...] = ()

    def run(
        self, title: str, rows: Rows, layout: object, parts: Iterable[PendingPart], total: int
    ) -> list[np.ndarray]:
        """Each part's values, in order. `layout` says how `rows` were cut into parts."""
        seed = int.from_bytes(self.noise.bytes(16))
        name = files.digest([self.subject, title, repr((layout, seed)), *rows.identity()])[:32]
        self._check_sharing(rows, name)
        try:
            with progress_bar(title, total, self.verbose) as advance:
                done, count = self._run_own(parts, seed, name, advance)
        except Exception:
            self.team.exchange(b"")  # Or the other processes would wait for ever.
            raise
        if self.team.spans_processes:
            messages = self.team.exchange(packed(done))
            if not all(messages):
                raise RuntimeError("Another process failed while certifying. See its log.")
            done = {k: v for message in messages for k, v in unpacked(message).items()}
        return [done[number] for number in range(count)]

    def _check_sharing(self, rows: Rows, name: str) -> None:
        names = self.team.exchange(name.encode() if rows.census.ordered else b"")
        if (self.checkpoint or self.team.spans_processes) and not all(names):
            raise CertificationError(
                "The dataset's order changes on each pass, so its rows cannot be shared out "
                "between processes or runs. Pass it without its shuffle."
            )
        if len(set(names)) > 1:
            raise CertificationError(
                "The processes differ in their model, rows or arguments. Give each the same model "
                "and all of the rows, in the same order: `certify` shares them out itself."
            )

    def _run_own(
        self, parts: Iterable[PendingPart], seed: int, name: str, advance: Callable[[int], None]
    ) -> tuple[Parts, int]:
        """This process's parts, and the number of all parts."""
        journal = self.checkpoint and Journal(self.checkpoint, name, np.array(self.trial))
        done, count = journal.read() if journal else {}, 0

        def left_to_do() -> Iterator[tuple[int, PendingPart]]:
            nonlocal count
            for number, part in enumerate(parts):
                count += 1
                if number in done or number % self.team.size not in self.team.replicas:
                    advance(part.size)
                else:
                    yield number, part

        try:
            for number, size, values in _measured(left_to_do(), self.team.devices, seed):
                done[number] = values
                advance(size)
                if journal:
                    journal.add(number, values)
        finally:
            if journal:
                journal.save()
        return done, count


def _measured(
    parts: Iterable[tuple[int, PendingPart]], devices: tuple[Any, ...], seed: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each part's number, size and values, from whichever device is free."""
    free: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def measure(number: int, part: PendingPart) -> tuple[int, int, np.ndarray]:
        noise = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number,)))
        device = free.get()
        try:
            with backend.on_device(device):
                return number, part.size, part.measure(noise)
        finally:
            free.put(device)

    if len(devices) == 1:
        yield from (measure(*each) for each in parts)
        return
    with ThreadPoolExecutor(len(devices)) as pool:
        running = []
        for each in parts:
            running.append(pool.submit(measure, *each))
            if len(running) > len(devices):  # A waiting part holds its rows in memory.
                yield running.pop(0).result()
        yield from (task.result() for task in running)
