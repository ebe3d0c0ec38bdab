"""The devices and processes of `tf.distribute` and `keras.distribution`."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_pacbayes._tensorflow import tf
from keras_pacbayes._typing import Tensor

ON_JAX = keras.backend.backend() == "jax"
if ON_JAX:
    import jax

_chosen = threading.local()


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


def team_of(model: keras.Model) -> Team:
    """That of the distribution in force, or else of the strategy that `model` was made under."""
    if ON_JAX:
        return _jax_team(keras.distribution.distribution())
    in_scope = tf.distribute.has_strategy()
    return _tensorflow_team(tf.distribute.get_strategy() if in_scope else model.distribute_strategy)


def trains_on_others_rows() -> bool:
    """Whether other processes may bring rows to `fit` that this one is not given."""
    distribution = keras.distribution.distribution() if ON_JAX else None
    return bool(distribution and jax.process_count() > 1 and not distribution.auto_shard_dataset)


def has_accelerator() -> bool:
    if ON_JAX:
        return jax.default_backend() != "cpu"
    return bool(tf.config.get_visible_devices("GPU"))


def chosen_device() -> Any:
    return getattr(_chosen, "device", None)


@contextlib.contextmanager
def on_device(device: Any) -> Iterator[None]:
    """Runs this thread's work on `device`, or with None on the default one."""
    before, _chosen.device = chosen_device(), device
    place = jax.default_device if ON_JAX else tf.device
    try:
        with contextlib.nullcontext() if device is None else place(device):
            yield
    finally:
        _chosen.device = before


class Resident:
    """Values that do not change, copied once to each device that asks for them."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self._copies: dict[Any, list[Tensor]] = {}

    def here(self) -> list[Tensor]:
        device = chosen_device()
        if device not in self._copies:
            self._copies[device] = [_copied(value, device) for value in self._values]
        return self._copies[device]


def _copied(value: Any, device: Any) -> Tensor:
    if device is None:
        return keras.ops.convert_to_tensor(value)
    # By way of the host, which also frees the value from a mesh that spans processes.
    array = keras.ops.convert_to_numpy(value)
    return jax.device_put(array, device) if ON_JAX else tf.identity(array)


def _tensorflow_team(strategy: Any) -> Team:
    mirrored = tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy
    if not isinstance(strategy, mirrored):
        return Team()
    distributed = strategy.experimental_distribute_values_from_function
    numbers = distributed(lambda context: tf.constant(context.replica_id_in_sync_group))
    replicas = tuple(map(int, strategy.experimental_local_results(numbers)))

    def concatenate(words: np.ndarray) -> np.ndarray:
        def part(context: Any) -> Tensor:
            # Collectives take no unsigned type and no empty tensor, hence the marker -1.
            own = words if context.replica_id_in_sync_group == replicas[0] else [-1]
            return tf.constant(np.asarray(own, np.float64))

        joined = strategy.gather(distributed(part), axis=0).numpy()
        return joined[joined >= 0].astype(np.uint32)

    devices = tuple(strategy.extended.worker_devices)
    return Team(strategy.num_replicas_in_sync, replicas, devices, concatenate)


def _jax_team(distribution: Any) -> Team:
    if distribution is None:
        return Team()
    from jax.experimental.multihost_utils import process_allgather

    def concatenate(words: np.ndarray) -> np.ndarray:
        lengths = process_allgather(np.array([len(words)], np.uint32)).ravel()
        rows = process_allgather(np.pad(words, (0, int(lengths.max()) - len(words))))
        return np.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)])

    devices = list(distribution.device_mesh.backend_mesh.devices.flat)
    own = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
    return Team(len(devices), tuple(own), tuple(devices[i] for i in own), concatenate)
