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


class WrapperUse:
    """How one prediction uses the network's `Stochastic` wrappers.

    Attributes:
        calls: the path of a wrapper, for each time that it was called.
    """

    def __init__(self, network: keras.Model, inputs: Nest) -> None:
        self.calls: list[str] = []
        self._shared: set[str] = set()
        self._drawing: set[str] = set()
        self._running: str | None = None
        self._owners: dict[int, list[str]] = defaultdict(list)
        routes = []
        for layer, path, _ in graph.layers_of(network):
            if isinstance(layer, Stochastic):
                routes.append((layer, functools.partial(self._call, path)))
                for centre in layer.weight_distribution.centres():
                    self._owners[id(centre)].append(path)
        with keras_private.intercept(routes):
            run_with(network, [], to_tensors(inputs), on_read=self._read)

    def problems(self) -> list[str]:
        problems = []
        if self._shared:
            problems.append(
                f"The weights of {some(sorted(self._shared))} are also used outside that layer, "
                "where `predict` would not give them what they learn. To share weights, build the "
                "model from plain Keras layers and pass it through `make_stochastic`."
            )
        if self._drawing:
            problems.append(
                f"{some(sorted(self._drawing))} is called with `training=True` in prediction, so "
                "`predict` would draw weights in place of their mean. Pass on the caller's "
                "`training`, and get draws from `sample_predictions`."
            )
        return problems

    def _call(
        self, path: str, call: Callable[..., Any], inputs: Nest, training: bool = False
    ) -> Nest:
        self.calls.append(path)
        if training:
            self._drawing.add(path)
        self._running = path  # Wrappers cannot be nested.
        outputs = call(inputs, training=training)
        self._running = None
        return outputs

    def _read(self, variable: keras.Variable) -> None:
        for owner in self._owners[id(variable)]:
            if owner != self._running:
                self._shared.add(owner)
