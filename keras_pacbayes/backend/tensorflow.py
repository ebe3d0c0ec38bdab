"""Keras's TensorFlow back end, with `tf.distribute`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend.base import Backend, Function, Team, WithBackwardPass

_FEWEST_TRANSFORMED = 8192


class TensorFlow(Backend):
    key_dtype = "int32"
    stored_key_dtype = "int64"  # An int32 variable cannot be placed on a GPU.
    jit_follows_variables = True

    split_key = staticmethod(tf.random.experimental.stateless_split)
    log_gamma = staticmethod(tf.math.lgamma)
    placing_on = staticmethod(tf.device)

    def normal(self, key: Tensor, shape: Sequence[Any]) -> Tensor:
        size = math.prod(shape) if all(isinstance(length, int) for length in shape) else 0
        if size < _FEWEST_TRANSFORMED:
            return tf.random.stateless_normal(shape, key)
        # TensorFlow's own Box-Muller transform is not vectorised, and takes twice as long.
        first, second = tf.unstack(self.uniform(key, (2, (size + 1) // 2)))
        radius, angle = tf.sqrt(-2 * tf.math.log(1 - first)), 2 * math.pi * second
        values = tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], 0)
        return tf.reshape(values[:size], shape)

    def uniform(self, key: Tensor, shape: Sequence[Any]) -> Tensor:
        return tf.random.stateless_uniform(shape, key)

    def jit(self, function: Function) -> Function:
        # Wrapped, or TensorFlow would add up the traces of all functions with this code, and warn.
        return tf.function(functools.partial(function), autograph=False, reduce_retracing=True)

    def traced_once(self, function: Function) -> Function:
        return function if tf.executing_eagerly() else self.jit(function)

    def vectorized_map(self, function: Function, stacked: Nest) -> Nest:
        return tf.vectorized_map(function, stacked, warn=False)

    def gradient(self, function: Function, at: Tensor) -> Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(at)
            value = function(at)
        found = tape.gradient(value, at, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return tf.convert_to_tensor(found)

    def with_gradient(self, function: WithBackwardPass, *arguments: Tensor) -> list[Tensor]:
        return tf.custom_gradient(function)(*arguments)

    def for_tensorflow(self, function: Function, variables: Sequence[keras.Variable]) -> Function:
        return function

    def trace(self, function: Callable[[Nest], None], argument: Nest) -> None:
        tf.function(function, autograph=False).get_concrete_function(argument)

    def used_arguments(self, function: Function, arguments: list[Tensor]) -> list[bool]:
        graph = tf.function(function, autograph=False).get_concrete_function(arguments).graph
        reached, pending = set(), [output.op for output in graph.outputs]
        while pending:
            if (operation := pending.pop()) not in reached:
                reached.add(operation)
                pending += [tensor.op for tensor in operation.inputs]
        return [tensor.op in reached for tensor in graph.inputs[: len(arguments)]]

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)

    def read(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value)

    def replica_count(self) -> int:
        if tf.distribute.get_replica_context() is None:
            return 1
        return tf.distribute.get_strategy().num_replicas_in_sync

    def replica_key(self, key: Tensor) -> Tensor:
        if self.replica_count() == 1:
            return key
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return self.split_key(key, self.replica_count())[replica]

    def team_of(self, model: keras.Model) -> Team:
        in_scope = tf.distribute.has_strategy()
        strategy = tf.distribute.get_strategy() if in_scope else model.distribute_strategy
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

    def has_accelerator(self) -> bool:
        return bool(tf.config.get_visible_devices("GPU"))

    def copied_to(self, array: np.ndarray, device: Any) -> Tensor:
        return tf.identity(array)


BACKEND = TensorFlow()
