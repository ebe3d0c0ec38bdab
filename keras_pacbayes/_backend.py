"""What differs between Keras's TensorFlow and JAX back ends."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._devices import ON_JAX, Resident, chosen_device
from keras_pacbayes._tensorflow import tf
from keras_pacbayes._typing import Nest, Tensor

if keras.backend.backend() not in ("tensorflow", "jax"):
    raise ImportError(
        "keras-pacbayes runs on Keras's TensorFlow and JAX back ends, and this process uses "
        f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax before "
        "importing Keras."
    )

if ON_JAX:
    import jax

KEY_DTYPE = "uint32" if ON_JAX else "int32"

# TensorFlow cannot place an int32 variable on a GPU.
STORED_KEY_DTYPE = "uint32" if ON_JAX else "int64"

_FEWEST_TRANSFORMED = 8192

# Tracing reroutes calls on layers that all threads share.
_TRACING = threading.RLock()


def new_key(generator: np.random.Generator) -> np.ndarray:
    return generator.integers(2**31, size=2).astype(KEY_DTYPE)


def split_key(key: Tensor, count: int) -> Tensor:
    """`count` independent keys, shaped (count, 2)."""
    if ON_JAX:
        return jax.random.split(key, count)
    return tf.random.experimental.stateless_split(key, count)


# `keras.random` takes no tensor as a seed on TensorFlow.
def normal(key: Tensor, shape: Sequence[Any]) -> Tensor:
    if ON_JAX:
        return jax.random.normal(key, shape, "float32")
    size = math.prod(shape) if all(isinstance(length, int) for length in shape) else 0
    if size < _FEWEST_TRANSFORMED:
        return tf.random.stateless_normal(shape, key)
    # TensorFlow's own Box-Muller transform is not vectorised, and takes twice as long.
    first, second = tf.unstack(uniform(key, (2, (size + 1) // 2)))
    radius, angle = tf.sqrt(-2 * tf.math.log(1 - first)), 2 * math.pi * second
    return tf.reshape(tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], 0)[:size], shape)


def uniform(key: Tensor, shape: Sequence[Any]) -> Tensor:
    if ON_JAX:
        return jax.random.uniform(key, shape, "float32")
    return tf.random.stateless_uniform(shape, key)


def replica_key(key: Tensor) -> Tensor:
    """Makes a key differ between replicas, which all hold the same variables."""
    if replica_count() == 1:
        return key
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return split_key(key, replica_count())[replica]


def replica_count() -> int:
    """The number of TensorFlow replicas whose gradients are summed. JAX sees one whole batch."""
    if ON_JAX or tf.distribute.get_replica_context() is None:
        return 1
    return tf.distribute.get_strategy().num_replicas_in_sync


def map_draws(function: Callable[[Nest], Nest], stacked: Nest, vectorize: bool) -> Nest:
    """Applies `function` along the first axis: as batched operations, or as a loop in the graph."""
    if keras.tree.flatten(stacked)[0].shape[0] == 1:
        single = function(keras.tree.map_structure(lambda leaf: leaf[0], stacked))
        return keras.tree.map_structure(lambda leaf: leaf[None], single)
    if not vectorize:
        return ops.map(function, stacked)
    if ON_JAX:
        return jax.vmap(function)(stacked)
    return tf.vectorized_map(function, stacked, warn=False)


def to_tensors(arrays: Nest) -> Nest:
    """Converts a batch of inputs the way `fit` and `predict` do."""

    def convert(array: np.ndarray) -> Tensor:
        if array.dtype.kind in "OSU":
            return tf.constant(array.astype(object), tf.string)
        is_float = array.dtype.kind == "f"
        return ops.convert_to_tensor(array.astype(keras.config.floatx()) if is_float else array)

    return keras.tree.map_structure(convert, arrays)


def dense(tensors: Nest) -> Nest:
    """Rows of a sparse tensor cannot be dealt out to shards."""

    def convert(tensor: Tensor) -> Tensor:
        is_sparse = type(tensor).__name__ in ("SparseTensor", "BCOO")
        return ops.convert_to_tensor(tensor, sparse=False) if is_sparse else tensor

    return keras.tree.map_structure(convert, tensors)


def read(variable: keras.Variable) -> Tensor:
    """Its value now. Keras's own conversion can return a TensorFlow variable, to be read later."""
    return variable.value if ON_JAX else tf.convert_to_tensor(variable.value)


def to_numpy(tensors: Nest) -> Nest:
    return keras.tree.map_structure(lambda t: None if t is None else np.asarray(t), tensors)


def compiled(
    function: Callable[..., Nest], variables: Sequence[keras.Variable]
) -> Callable[..., Nest]:
    """Compiles a function of tensors that reads `variables` and assigns to none.

    Under `on_device` it runs there, on copies of the variables that are made once.
    """

    # As arguments, the weights are not baked into the program as constants.
    def stateless(values: list[Tensor], *args: Any) -> Nest:
        with _TRACING, keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*args)

    placed, direct, copies = _jit(stateless), _jit(function), Resident(variables)

    def run(*args: Any) -> Nest:
        if chosen_device() is not None:
            return placed(copies.here(), *args)
        return placed([v.value for v in variables], *args) if ON_JAX else direct(*args)

    return run


def traced_once(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """While compiling, later calls with tensors of the same shapes reuse the first trace."""
    return function if not ON_JAX and tf.executing_eagerly() else _jit(function)


def _jit(function: Callable[..., Nest]) -> Callable[..., Nest]:
    if ON_JAX:
        return jax.jit(function)
    # Wrapped, or TensorFlow would add up the traces of all functions with this code, and warn.
    return tf.function(functools.partial(function), autograph=False, reduce_retracing=True)


def gradient(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """The gradient of a scalar function, and zeros where it does not depend on its argument."""
    if ON_JAX:
        return jax.grad(function)(at)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    found = tape.gradient(value, at, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return tf.convert_to_tensor(found)


def with_gradient(
    function: Callable[..., tuple[list[Tensor], Callable[..., Tensor]]], *arguments: Tensor
) -> list[Tensor]:
    """Calls a function that returns its outputs and their backward pass. JAX derives its own."""
    return function(*arguments)[0] if ON_JAX else tf.custom_gradient(function)(*arguments)


def for_tensorflow(
    function: Callable[[Tensor], Tensor], variables: Sequence[keras.Variable]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Lets TensorFlow call and differentiate a function from float32 rows to a value for each."""
    if not ON_JAX:
        return function
    both = compiled(lambda x: (function(x), gradient(lambda at: function(at).sum(), x)), variables)

    @tf.custom_gradient
    def bridged(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        values, slopes = tf.numpy_function(lambda a: to_numpy(both(a)), [x], ["float32"] * 2)
        values, slopes = tf.ensure_shape(values, x.shape[:1]), tf.ensure_shape(slopes, x.shape)
        return values, lambda upstream: upstream[:, None] * slopes

    return bridged


def trace(function: Callable[[Nest], None], argument: Nest) -> None:
    """Runs `function` on symbolic tensors, which takes it through every branch."""
    if ON_JAX:
        jax.eval_shape(lambda value: function(value), argument)
    else:
        tf.function(function, autograph=False).get_concrete_function(argument)


def used_arguments(function: Callable[[list[Tensor]], Nest], arguments: list[Tensor]) -> list[bool]:
    """For each of a list of tensors, whether the function's result is computed from it."""
    if ON_JAX:
        program = jax.make_jaxpr(function)(arguments).jaxpr
        needed = set(map(id, program.outvars))
        for equation in reversed(program.eqns):
            if not needed.isdisjoint(map(id, equation.outvars)):
                needed.update(map(id, equation.invars))
        return [id(variable) in needed for variable in program.invars]
    graph = tf.function(function, autograph=False).get_concrete_function(arguments).graph
    reached, pending = set(), [output.op for output in graph.outputs]
    while pending:
        if (operation := pending.pop()) not in reached:
            reached.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return [tensor.op in reached for tensor in graph.inputs[: len(arguments)]]


def static_shape(tensor: Tensor) -> tuple[int | None, ...]:
    """The shape known while tracing, and () where not even the rank is."""
    shape = getattr(tensor, "shape", ())
    return () if getattr(shape, "rank", 0) is None else tuple(shape)


def is_concrete(value: Any) -> bool:
    """Whether `value` is a dense tensor whose numbers can be read now."""
    if ON_JAX:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
