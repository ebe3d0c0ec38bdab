"""Whether a plain model of `kpb.layers` predicts with the posterior mean that a bound measures.

A bound gives the weights their values across the whole network. Keras's own `predict` gives them
only inside each wrapper, and lets a wrapper draw. The two agree if no weight is used elsewhere, and
no wrapper is told to train.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support.aliases import Nest
from keras_pacbayes._support.text import some
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import run_with


def wrapper_problems(network: keras.Model, inputs: Nest) -> list[str]:
    trace, problems = _WrapperTrace(network, inputs), []
    if trace.shared:
        problems.append(
            f"The weights of {some(sorted(trace.shared))} are also used outside that layer, where "
            "`predict` would not give them what they learn. To share weights, build the model from "
            "plain Keras layers and pass it through `make_stochastic`."
        )
    if trace.drawing:
        problems.append(
            f"{some(sorted(trace.drawing))} is called with `training=True` in prediction, so "
            "`predict` would draw weights in place of their mean. Pass on the caller's `training`, "
            "and get draws from `sample_predictions`."
        )
    return problems


class _WrapperTrace:
    """One prediction, which names the wrappers that are `shared` and those that are `drawing`."""

    def __init__(self, network: keras.Model, inputs: Nest) -> None:
        self.shared: set[str] = set()
        self.drawing: set[str] = set()
        self._running: list[str] = []
        self._owners: dict[int, list[str]] = defaultdict(list)
        routes = []
        for layer, path, _ in graph.layers_of(network):
            if isinstance(layer, Stochastic):
                routes.append((layer, functools.partial(self._call, path)))
                for centre in layer.weight_distribution.centres():
                    self._owners[id(centre)].append(path)
        with keras_private.intercept(routes):
            run_with(network, [], to_tensors(inputs), on_read=self._read)

    def _call(
        self, path: str, call: Callable[..., Any], inputs: Nest, training: bool = False
    ) -> Nest:
        if training:
            self.drawing.add(path)
        self._running.append(path)
        outputs = call(inputs, training=training)
        self._running.pop()
        return outputs

    def _read(self, variable: keras.Variable) -> None:
        self.shared.update(set(self._owners[id(variable)]) - set(self._running))
