"""A `Runner`, compiled for inference on NumPy rows."""

import functools
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._backend.tensors import to_numpy, to_tensors
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.forward.attack import Threat, perturbed
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.guarantees.predictor import Outputs
from keras_pacbayes.network.reference import flattened
from keras_pacbayes.weights.laws import Law


class Evaluator:
    """Runs groups of rows, each with a fresh draw from `laws`, and under attack if need be.

    A call with a single group may also bring values for the `given` variables.
    """

    def __init__(
        self,
        runner: Runner,
        laws: Sequence[Law] = (),
        given: Sequence[keras.Variable] = (),
        threat: Threat | None = None,
    ) -> None:
        self._runner, self._laws, self._given, self._threat = runner, laws, given, threat
        owners = [runner.network, *runner.distributions]
        self.variables = list({id(v): v for owner in owners for v in owner.variables}.values())
        self._forward = backend.compiled(self.forward, self.variables)
        self._slope = backend.compiled(self._traced_slope, self.variables)

    def __call__(
        self, rows: Batch, noise: np.random.Generator, values: Sequence[Tensor] = (), count: int = 1
    ) -> Outputs:
        """Cuts `rows` into `count` groups of equal size."""
        key = backend.new_key(noise)
        if self._threat:
            slope = functools.partial(self.slope, self._threat.classes(rows.y), values, key, count)
            rows = rows._replace(x=perturbed(self._threat.attack, rows.x, slope, noise))
        return Outputs(*to_numpy(self._forward(to_tensors(rows.grouped(count)), [*values], key)))

    def in_batches(
        self, rows: Batch, size: int, noise: np.random.Generator, values: Sequence[Tensor]
    ) -> Outputs:
        parts = [self(part, noise, values) for part in rows.slices(size)]
        return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

    def forward(self, groups: Nest, values: Sequence[Tensor], key: Tensor) -> tuple[Nest, Nest]:
        """On tensors shaped (groups, rows, ...). The outputs and masks have those axes joined."""
        count, rows = keras.tree.flatten(groups)[0].shape[:2]
        keys = backend.split_key(key, len(self._laws) + 1) if self._laws else key[None]
        drawn = self._runner.draw(self._laws, keys, count, rows)
        given = [(v, value[None]) for v, value in zip(self._given, values, strict=True)]
        result = self._runner.run(
            drawn._replace(weights=[*drawn.weights, *given]), groups, keys[-1]
        )
        return keras.tree.map_structure(flattened, (result.outputs, result.masks))

    def slope(
        self, classes: np.ndarray, values: Sequence[Tensor], key: Tensor, count: int, x: np.ndarray
    ) -> np.ndarray:
        """The gradient in `x` along which the threat attacks."""
        groups, classes = to_tensors((Batch(x, None).grouped(count), classes))
        return np.asarray(self._slope(groups, classes, [*values], key)).reshape(x.shape)

    def _traced_slope(
        self, groups: Tensor, classes: Tensor, values: list[Tensor], key: Tensor
    ) -> Tensor:
        assert self._threat is not None
        log_odds = functools.partial(self._threat.rule.log_odds, classes)
        return backend.gradient(
            lambda x: -ops.sum(log_odds(self.forward(x, values, key)[0])), groups
        )
