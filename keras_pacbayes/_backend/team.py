"""The devices and processes that share a measurement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Team:
    """The replicas that share a job. The default is one, on the back end's default device.

    Attributes:
        size: the number of replicas in all processes.
        replicas: the numbers of this process's replicas.
        devices: their devices.
        concatenate: joins a uint32 vector from each process. All must call it together.
    """

    size: int = 1
    replicas: tuple[int, ...] = (0,)
    devices: tuple[Any, ...] = (None,)
    concatenate: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def spans_processes(self) -> bool:
        return len(self.replicas) < self.size

    def exchange(self, message: bytes) -> list[bytes]:
        """Every process's message."""
        if not (self.spans_processes and self.concatenate):
            return [message]
        padded = len(message).to_bytes(8, "little") + message + bytes(-len(message) % 4)
        rest = memoryview(self.concatenate(np.frombuffer(padded, "<u4")).astype("<u4").tobytes())
        messages = []
        while rest:
            length = int.from_bytes(rest[:8], "little")
            messages.append(bytes(rest[8 : 8 + length]))
            rest = rest[8 + length + -length % 4 :]
        return messages
