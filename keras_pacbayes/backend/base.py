"""The interface that each back end implements, and the devices that share a measurement."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.tensors import to_numpy

_chosen = threading.local()

# Tracing reroutes calls on layers that all threads share.
_TRACING = threading.RLock()

Function = Callable[..., Nest]
WithBackwardPass = Callable[..., tuple[list[Tensor], Callable[..., Tensor]]]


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


class Backend(Protocol):
    """What `keras.ops` and `keras.random` lack. The latter takes no tensor as a seed.

    Each back end writes the methods that have no body here, and mypy checks that it does.
    """

    key_dtype: str
    stored_key_dtype: str
    jit_follows_variables: bool  # Or else it bakes in the values that they had.
    traces_every_branch: bool = True
    compiles_draws: bool = True  # Whether a stochastic model takes `jit_compile=True`.

    def split_key(self, key: Tensor, count: int, /) -> Tensor:
        """`count` independent keys, shaped (count, 2)."""

    def log_gamma(self, x: Tensor, /) -> Tensor: ...

    def normal(self, key: Tensor, shape: Sequence[Any]) -> Tensor: ...

    def uniform(self, key: Tensor, shape: Sequence[Any]) -> Tensor: ...

    def jit(self, function: Function, /) -> Function: ...

    def vectorized_map(self, function: Function, stacked: Nest) -> Nest: ...

    def gradient(self, function: Function, at: Tensor) -> Tensor:
        """The gradient of a scalar function, and zeros where it does not depend on its argument."""

    def with_gradient(self, function: WithBackwardPass, *arguments: Tensor) -> list[Tensor]:
        """Calls a function that returns its outputs and the backward pass to use for them."""

    def trace(self, function: Callable[[Nest], None], argument: Nest) -> None:
        """Runs `function` on symbolic tensors if there are any, and so through every branch."""

    def used_arguments(self, function: Function, arguments: list[Tensor]) -> list[bool]:
        """For each of a list of tensors, whether the function's result is computed from it."""

    def is_concrete(self, value: Any) -> bool:
        """Whether `value` is a dense tensor whose numbers can be read now."""

    def team_of(self, model: keras.Model) -> Team:
        """That of the distribution in force, or else of the one that `model` was made under."""

    def has_accelerator(self) -> bool: ...

    def placing_on(self, device: Any, /) -> contextlib.AbstractContextManager[Any]:
        """Inside the block, new tensors are made on `device`."""

    def copied_to(self, array: np.ndarray, device: Any, /) -> Tensor: ...

    def for_tensorflow(self, function: Function, variables: Sequence[keras.Variable]) -> Function:
        """Lets TensorFlow differentiate a function from float32 rows to a value for each."""

        def with_slopes(x: Tensor) -> tuple[Tensor, Tensor]:
            return function(x), self.gradient(lambda at: function(at).sum(), x)

        both = self.compiled(with_slopes, variables)

        def on_arrays(x: np.ndarray) -> Nest:
            return to_numpy(both(ops.array(x)))

        @tf.custom_gradient
        def bridged(x: Tensor) -> tuple[Tensor, Function]:
            values, slopes = tf.numpy_function(on_arrays, [x], ["float32"] * 2)
            values, slopes = tf.ensure_shape(values, x.shape[:1]), tf.ensure_shape(slopes, x.shape)
            return values, lambda upstream: upstream[:, None] * slopes

        return bridged

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        """The sum of the products of two tensors of one shape."""
        return ops.sum(first * second)

    def loop(self, function: Function, stacked: Nest) -> Nest:
        """What `vectorized_map` returns, from one entry at a time."""
        return ops.map(function, stacked)

    def frozen(self, variable: keras.Variable) -> Tensor:
        """Its value, where no gradient for the variable is wanted."""
        return variable.value

    def read(self, variable: keras.Variable) -> Tensor:
        """Its value now. Keras's own conversion can return a variable, to be read later."""
        return variable.value

    def can_assign(self, value: Tensor) -> bool:
        """Whether a variable can take this value here, without a trace leaking into it."""
        return True

    def most_batched_convolutions(self) -> int:
        """`vectorized_map` may loop for each one. Past these, one loop around all is cheaper."""
        return 4

    def replica_count(self) -> int:
        """The number of replicas that each see part of a batch, and whose gradients are summed."""
        return 1

    def replica_key(self, key: Tensor) -> Tensor:
        """Makes a key differ between those replicas, which all hold the same variables."""
        return key

    def trains_on_others_rows(self) -> bool:
        """Whether other processes may bring rows to `fit` that this one is not given."""
        return False

    def traced_once(self, function: Function) -> Function:
        """While compiling, later calls with tensors of the same shapes reuse the first trace."""
        return self.jit(function)

    def new_key(self, generator: np.random.Generator) -> Tensor:
        return ops.convert_to_tensor(generator.integers(2**31, size=2).astype(self.key_dtype))

    def compiled(self, function: Function, variables: Sequence[keras.Variable]) -> Function:
        """Compiles a function of tensors that reads `variables` and assigns to none.

        Under `on_device` it runs there, on copies of the variables that are made once.
        """

        # As arguments, the weights are not baked into the program as constants.
        def stateless(values: list[Tensor], *args: Any) -> Nest:
            with _TRACING, keras.StatelessScope(list(zip(variables, values, strict=True))):
                return function(*args)

        placed, copies = self.jit(stateless), self.resident(variables)

        def on_current_values(*args: Any) -> Nest:
            return placed([variable.value for variable in variables], *args)

        unplaced = self.jit(function) if self.jit_follows_variables else on_current_values
        return lambda *args: unplaced(*args) if _device() is None else placed(copies(), *args)

    @contextlib.contextmanager
    def on_device(self, device: Any) -> Iterator[None]:
        """Runs this thread's work on `device`, or with None on the default one."""
        before, _chosen.device = _device(), device
        try:
            with contextlib.nullcontext() if device is None else self.placing_on(device):
                yield
        finally:
            _chosen.device = before

    def resident(self, values: Sequence[Any]) -> Callable[[], list[Tensor]]:
        """Gives values that do not change, and copies them once to each device that asks."""

        @functools.cache
        def copies(device: Any) -> list[Tensor]:
            if device is None:
                return [ops.convert_to_tensor(value) for value in values]
            # By way of the host, which also frees a value from a mesh that spans processes.
            return [self.copied_to(ops.convert_to_numpy(value), device) for value in values]

        return lambda: copies(_device())


def _device() -> Any:
    return getattr(_chosen, "device", None)
