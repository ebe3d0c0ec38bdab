"""Keras's JAX back end, with `keras.distribution`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import lax
from jax.experimental.multihost_utils import process_allgather

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import keras_private
from keras_pacbayes.backend.base import Backend, Function, Team, WithBackwardPass

# Fewer numbers than this are not worth the longer compilation.
_FEWEST_UNROLLED = 8192

# Of Threefry-2x32 with 20 rounds (Salmon et al., 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_KEY_INJECTIONS = 5

_ABOVE_MINUS_ONE = np.nextafter(np.float32(-1), np.float32(0))


class Jax(Backend):
    key_dtype = stored_key_dtype = "uint32"
    jit_follows_variables = False

    split_key = staticmethod(jax.random.split)
    jit = staticmethod(jax.jit)
    log_gamma = staticmethod(jax.lax.lgamma)
    placing_on = staticmethod(jax.default_device)
    copied_to = staticmethod(jax.device_put)

    def normal(self, key: Tensor, shape: Sequence[Any]) -> Tensor:
        if math.prod(shape) < _FEWEST_UNROLLED or self.has_accelerator():
            return jax.random.normal(key, shape, "float32")
        return _unrolled_normal(key, tuple(shape))

    def uniform(self, key: Tensor, shape: Sequence[Any]) -> Tensor:
        return jax.random.uniform(key, shape, "float32")

    def vectorized_map(self, function: Function, stacked: Nest) -> Nest:
        return jax.vmap(function)(stacked)

    def most_batched_convolutions(self) -> int:
        # They become grouped convolutions, which are slow on a CPU.
        return super().most_batched_convolutions() if self.has_accelerator() else 0

    def gradient(self, function: Function, at: Tensor) -> Tensor:
        return jax.grad(function)(at)

    def with_gradient(self, function: WithBackwardPass, *arguments: Tensor) -> list[Tensor]:
        def outputs(*inputs: Tensor) -> list[Tensor]:
            return function(*inputs)[0]

        def backward(inputs: Sequence[Tensor], upstream: list[Tensor]) -> tuple[Tensor, ...]:
            return tuple(function(*inputs)[1](*upstream))

        differentiable = jax.custom_vjp(outputs)
        differentiable.defvjp(lambda *inputs: (outputs(*inputs), inputs), backward)
        return differentiable(*arguments)

    def trace(self, function: Callable[[Nest], None], argument: Nest) -> None:
        jax.eval_shape(lambda value: function(value), argument)

    def used_arguments(self, function: Function, arguments: list[Tensor]) -> list[bool]:
        program = jax.make_jaxpr(function)(arguments).jaxpr
        needed = set(map(id, program.outvars))
        for equation in reversed(program.eqns):
            if not needed.isdisjoint(map(id, equation.outvars)):
                needed.update(map(id, equation.invars))
        return [id(variable) in needed for variable in program.invars]

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)

    def can_assign(self, value: Tensor) -> bool:
        return keras_private.in_stateless_scope() or self.is_concrete(value)

    def team_of(self, model: keras.Model) -> Team:
        if (distribution := keras.distribution.distribution()) is None:
            return Team()
        devices = list(distribution.device_mesh.backend_mesh.devices.flat)
        own = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
        return Team(len(devices), tuple(own), tuple(devices[i] for i in own), _concatenate)

    def trains_on_others_rows(self) -> bool:
        distribution = keras.distribution.distribution()
        return bool(
            distribution and jax.process_count() > 1 and not distribution.auto_shard_dataset
        )

    def has_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"


def _concatenate(words: np.ndarray) -> np.ndarray:
    lengths = process_allgather(np.array([len(words)], np.uint32)).ravel()
    rows = process_allgather(np.pad(words, (0, int(lengths.max()) - len(words))))
    return np.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)])


@functools.partial(jax.jit, static_argnames="shape")
def _unrolled_normal(key: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The numbers of `jax.random.normal`, made several times faster on a CPU.

    There JAX runs its generator, Threefry, as a loop that goes over whole arrays in every round.
    Written out, all rounds compile to one pass.
    """

    def draw() -> Tensor:
        uniform = (_bits(key, math.prod(shape)) >> 9).astype("float32") * 2.0**-23
        return math.sqrt(2) * lax.erf_inv(2 * uniform + _ABOVE_MINUS_ONE).reshape(shape)

    # A branch's result is stored. Otherwise XLA would make the numbers again for each use.
    return lax.cond(key[0] < key[1], draw, lambda: draw())


def _bits(key: Tensor, count: int) -> Tensor:
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left, right = words[0], lax.iota("uint32", count) + words[1]
    for injection in range(1, _KEY_INJECTIONS + 1):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            left = left + right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left = left + words[injection % 3]
        right = right + words[(injection + 1) % 3] + injection
    return left ^ right


BACKEND = Jax()
