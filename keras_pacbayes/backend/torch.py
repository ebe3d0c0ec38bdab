"""Keras's PyTorch back end. It runs eagerly, on one device."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import ops
from torch.utils._python_dispatch import TorchDispatchMode

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import keras_private
from keras_pacbayes.backend.base import Backend, Function, Team, WithBackwardPass


class Torch(Backend):
    key_dtype = stored_key_dtype = "int32"
    jit_follows_variables = True
    traces_every_branch = compiles_draws = False

    log_gamma = staticmethod(torch.lgamma)

    def split_key(self, key: Tensor, count: int) -> Tensor:
        # They stay on the host, so that reading one does not wait for the device.
        return torch.from_numpy(_generator(key).integers(2**31, size=(count, 2), dtype=np.int32))

    def normal(self, key: Tensor, shape: Sequence[Any]) -> Tensor:
        if self.has_accelerator():
            return _on_accelerator(torch.randn, key, shape)
        return torch.from_numpy(_generator(key).standard_normal(shape, np.float32))

    def uniform(self, key: Tensor, shape: Sequence[Any]) -> Tensor:
        if self.has_accelerator():
            return _on_accelerator(torch.rand, key, shape)
        return torch.from_numpy(_generator(key).random(shape, np.float32))

    def jit(self, function: Function) -> Function:
        return torch.no_grad()(function)

    def traced_once(self, function: Function) -> Function:
        return function

    def vectorized_map(self, function: Function, stacked: Nest) -> Nest:
        # It raises for whatever reads a tensor's values, as seeding a Dropout does.
        with contextlib.suppress(RuntimeError):
            return torch.vmap(function)(stacked)
        return self.loop(function, stacked)

    def loop(self, function: Function, stacked: Nest) -> Nest:
        entries = zip(*(leaf.unbind() for leaf in keras.tree.flatten(stacked)), strict=True)
        copies = ([*map(torch.clone, entry)] for entry in entries)  # A layer may change its input.
        results = [function(keras.tree.pack_sequence_as(stacked, each)) for each in copies]
        return keras.tree.map_structure(lambda *leaves: torch.stack(leaves), *results)

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.dot(first.flatten(), second.flatten())

    def most_batched_convolutions(self) -> int:
        return 0  # Keras asks for a memory layout that `vmap` lacks.

    def gradient(self, function: Function, at: Tensor) -> Tensor:
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            at = at.clone().requires_grad_()
            if not (value := function(at)).requires_grad:
                return torch.zeros_like(at)
            return torch.autograd.grad(value, at, create_graph=is_nested, materialize_grads=True)[0]

    def with_gradient(self, function: WithBackwardPass, *arguments: Tensor) -> list[Tensor]:
        return [*_WithBackwardPass.apply(function, *arguments)]

    def trace(self, function: Callable[[Nest], None], argument: Nest) -> None:
        self.jit(function)(argument)

    def used_arguments(self, function: Function, arguments: list[Tensor]) -> list[bool]:
        with _Reads() as reads:
            reads.note(self.jit(function)(arguments))
        return [id(argument) in reads.seen for argument in arguments]

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not (value.is_meta or value.is_sparse)

    def can_assign(self, value: Tensor) -> bool:
        return keras_private.in_stateless_scope() or self.is_concrete(value)

    def frozen(self, variable: keras.Variable) -> Tensor:
        value = variable.value
        return value.detach() if isinstance(value, torch.nn.Parameter) else value

    def team_of(self, model: keras.Model) -> Team:
        return Team()

    def trains_on_others_rows(self) -> bool:
        return torch.distributed.is_available() and torch.distributed.is_initialized()

    def has_accelerator(self) -> bool:
        return _device().type != "cpu"

    def placing_on(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        return keras.device(device)

    def copied_to(self, array: np.ndarray, device: Any) -> Tensor:
        return ops.convert_to_tensor(array)


def _device() -> Any:
    return torch.device(keras_private.torch_device())


def _seed(key: Tensor) -> int:
    high, low = (0, 0) if key.is_meta else key.tolist()  # Keras builds on tensors without values.
    return (high << 32 | low) % 2**64


def _generator(key: Tensor) -> np.random.Generator:
    """PyTorch's own keeps 32 bits of a seed on a CPU, so a certificate's draws could repeat."""
    return np.random.default_rng(_seed(key))


def _on_accelerator(sample: Function, key: Tensor, shape: Sequence[Any]) -> Tensor:
    device = _device()
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(_seed(key))
    return sample(math.prod(shape), generator=generator, device=device).reshape(shape)


class _WithBackwardPass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: WithBackwardPass, *arguments: Tensor) -> tuple[Tensor, ...]:
        outputs, context.backward_pass = function(*arguments)
        # Views, since the backward pass holds the outputs, and would otherwise never be freed.
        return tuple(output.view_as(output) for output in outputs)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        return (None, *context.backward_pass(*upstream))


class _Reads(TorchDispatchMode):
    """Notes the ids of the tensors that any operation takes."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def note(self, values: Nest) -> None:
        self.seen.update(map(id, keras.tree.flatten(values)))

    def __torch_dispatch__(self, call: Function, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        return call(*args, **kwargs or {})


BACKEND = Torch()
