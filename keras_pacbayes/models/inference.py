"""Compiled forward passes with chosen or drawn weights."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _backend
from keras_pacbayes._typing import Nest, Tensor
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.layers import dense_noise, sharding
from keras_pacbayes.models.attack import Threat, input_gradient, perturbed
from keras_pacbayes.models.frozen_part import FrozenPart
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.usage import Usage


class Outputs(NamedTuple):
    """A network's outputs, and their Keras masks by flat position, as NumPy arrays."""

    values: Nest
    masks: dict[int, np.ndarray]


class FixedWeights:
    """Runs a network with given values for some of its variables, under attack if need be."""

    def __init__(
        self,
        network: keras.Model,
        variables: Sequence[keras.Variable] = (),
        threat: Threat | None = None,
    ) -> None:
        def run(inputs: Nest, values: list[Tensor], key: Tensor) -> tuple[Nest, Nest]:
            draws = [(v, value[None]) for v, value in zip(variables, values, strict=True)]
            stacked = keras.tree.map_structure(lambda leaf: leaf[None], inputs)
            result = sharding.run_draws(network, draws, stacked, key)
            return keras.tree.map_structure(lambda leaf: leaf[0], (result.outputs, result.masks))

        self.forward, self._threat = run, threat
        self._run = _backend.compiled(run, network.variables)
        if threat:
            self.gradient = input_gradient(lambda *a: run(*a)[0], threat.rule, network.variables)

    def __call__(
        self,
        values: Sequence[Tensor],
        inputs: Nest,
        noise: np.random.Generator,
        classes: np.ndarray | None = None,
    ) -> Outputs:
        """`noise` seeds layers that stay random in inference mode. An attack needs `classes`."""
        key = ops.convert_to_tensor(_backend.new_key(noise))
        if self._threat:
            inputs = perturbed(
                self._threat.attack,
                inputs,
                lambda x: self.gradient(x, classes, [*values], key),
                noise,
            )
        return Outputs(*_backend.to_numpy(self._run(_backend.to_tensors(inputs), [*values], key)))


def slices(batch: Batch, size: int) -> Iterator[Batch]:
    return (batch.take(slice(start, start + size)) for start in range(0, batch.size, size))


def one_draw(model: StochasticModel, noise: np.random.Generator) -> list[Tensor]:
    """One posterior draw, in the order of `model.centres()`."""
    return [
        stacked[0]
        for each in model.distributions
        for stacked in each.sample(ops.convert_to_tensor(_backend.new_key(noise)), 1)[0]
    ]


def probing_draw(model: StochasticModel) -> sharding.Assignments:
    """Weights to try a network with: a branch that starts at zero hides what it does."""
    return list(zip(model.centres(), one_draw(model, np.random.default_rng(0)), strict=True))


class FreshDraws:
    """Runs groups of rows, each group with a fresh draw of the weights.

    Where a Gaussian weight meets an example once, drawing the layer's activations instead has the
    same law for each example, and is independent between examples. That must not be done under
    attack, where the weights meet an example at every step, and `whole_weights` forbids it.

    Attributes:
        shared_weights: how many weights are drawn once per group.
        per_example: whether rows share no randomness at all.
        cost: roughly, the forward passes that one call is worth.
        flops: roughly, the floating-point operations for a row.
        usage: that of the layers which a call runs.
        row_size: the number of values that `prepared` keeps for a row, beyond its inputs.
    """

    def __init__(
        self,
        model: StochasticModel,
        usage: Usage,
        prior_noise: float | None = None,
        threat: Threat | None = None,
        whole_weights: bool = False,
        frozen: FrozenPart | None = None,
    ) -> None:
        """With `prior_noise`, draws are the prior's, and their noise is multiplied by it."""
        self._model, self._threat, self._frozen = model, threat, frozen
        self._network = frozen.rest if frozen else model.network
        self.usage = usage = frozen.usage if frozen else usage
        self.row_size = frozen.row_size if frozen else 1
        self.cost = 1 + 2 * threat.attack.steps if threat else 1
        self._local = {} if threat or whole_weights else _local_layers(model, usage)
        variances = sum(2 * math.prod(layer.kernel.shape) for layer in self._local.values())
        self.flops = self.cost * usage.flops + variances
        self._shared = [each for each in model.distributions if id(each) not in self._local]
        self.shared_weights = sum(each.size for each in self._shared)
        self.per_example = not (self._shared or usage.written)
        self._stretches = {
            id(each): prior_noise * each.prior_scale / each.initial_scale
            for each in model.distributions
            if prior_noise is not None
        }
        self._run = _backend.compiled(self.forward, model.variables)
        if threat:
            self._gradient = input_gradient(
                lambda *a: self.forward(*a)[0], threat.rule, model.variables
            )

    def prepared(self, inputs: Nest) -> Nest:
        """What a call takes in place of the inputs. It can serve any number of calls."""
        return self._frozen(inputs) if self._frozen else inputs

    def __call__(
        self, rows: Batch, count: int, noise: np.random.Generator, classes: np.ndarray | None = None
    ) -> Outputs:
        """Cuts `rows` into `count` groups of equal size. An attack needs `classes`."""
        key = ops.convert_to_tensor(_backend.new_key(noise))

        def gradient(x: np.ndarray) -> np.ndarray:
            return self._gradient(Batch(x, None).grouped(count), classes, key).reshape(x.shape)

        if self._threat:
            rows = Batch(perturbed(self._threat.attack, rows.x, gradient, noise), None)
        return Outputs(*_backend.to_numpy(self._run(_backend.to_tensors(rows.grouped(count)), key)))

    def forward(self, groups: Nest, key: Tensor) -> tuple[Nest, Nest]:
        """On tensors shaped (groups, rows, ...). The outputs and masks have those axes joined."""
        model = self._model
        count, rows = keras.tree.flatten(groups)[0].shape[:2]
        keys = _backend.split_key(key, len(model.distributions) + 1)
        draws: list[tuple[keras.Variable, Tensor]] = []
        overrides = {}
        for position, each in enumerate(model.distributions):
            stretch = self._stretches.get(id(each))
            if layer := self._local.get(id(each)):
                moments = each.moments() if stretch is None else each.prior_moments(stretch)
                route = functools.partial(dense_noise.noisy_activations, layer, moments)
                overrides[layer] = (
                    route,
                    _backend.normal(keys[position], (count, rows, layer.units)),
                )
                continue
            if stretch is None:
                values = each.sample(keys[position], count)[0]
            else:
                values = each.sample_prior(keys[position], count, stretch)
            draws += zip(each.centres(), values, strict=True)
        result = sharding.run_draws(self._network, draws, groups, keys[-1], overrides=overrides)
        return keras.tree.map_structure(sharding.flattened, (result.outputs, result.masks))


def _local_layers(model: StochasticModel, usage: Usage) -> dict[int, keras.layers.Dense]:
    return {
        id(each): layer
        for each in model.distributions
        for layer in usage.single_use
        if dense_noise.has_gaussian_weights(layer, each)
    }
